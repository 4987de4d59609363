"""GGUFs with the shapes of large models. Their weights are a hole in the file, so they take no time and no disk."""

import math
import os

import gguf
import numpy as np

from tests.support.tiny_models import TOKENS

Q4_K = gguf.GGMLQuantizationType.Q4_K


def write(path, architecture, sizes, tensors, n_vocab):
    """Matrices are Q4_K, and all else is F32."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in sizes.items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*TOKENS, *map(str, range(len(TOKENS), n_vocab))])
    total = 0
    for name, shape in tensors.items():
        is_matrix = len(shape) > 1 and shape[-1] % 256 == 0
        size = math.prod(shape) // 256 * 144 if is_matrix else math.prod(shape) * 4
        suffix = "" if name.endswith(("bias", "ssm_a")) else ".weight"
        writer.add_tensor_info(name + suffix, shape, np.dtype(np.float32), size, Q4_K if is_matrix else None)
        total += size + 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + total)
    return path


def _model(width, n_vocab, layers):
    ends = {"token_embd": (n_vocab, width), "output": (n_vocab, width), "output_norm": (width,)}
    return ends | {f"blk.{index}.{name}": shape for index, layer in enumerate(layers) for name, shape in layer.items()}


def _sizes(n_layer, width, inner, heads, kv_heads, head, n_ctx):
    sizes = {"block_count": n_layer, "embedding_length": width, "feed_forward_length": inner, "context_length": n_ctx}
    attention = {"head_count": heads, "head_count_kv": kv_heads, "key_length": head, "value_length": head}
    return sizes | {f"attention.{name}": size for name, size in attention.items()}


def _attention(width, queries, keys):
    return {
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
    }


def _mlp(width, inner, *experts):
    shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    return {f"ffn_{name}{'_exps' * len(experts)}": (*experts, *shape) for name, shape in shapes.items()}


def llama(path, n_layer=32, width=4096, inner=14336, kv_heads=8, n_ctx=131072, experts=0, n_vocab=32768, own=None):
    """By default it has Llama 3 8B's layers."""
    layer = {"attn_norm": (width,), "ffn_norm": (width,)} | _attention(width, width, kv_heads * 128)
    layer |= _mlp(width, inner, experts) | {"ffn_gate_inp": (experts, width)} if experts else _mlp(width, inner)
    sizes = _sizes(n_layer, width, inner, width // 128, kv_heads, 128, n_ctx) | (own or {})
    sizes |= {"expert_count": experts, "expert_used_count": 8} if experts else {}
    return write(path, "llama", sizes, _model(width, n_vocab, [layer] * n_layer), n_vocab)


def mixture(path):
    """As Qwen3-30B-A3B."""
    return llama(path, 48, 2048, 768, kv_heads=4, n_ctx=262144, experts=128)


def qwen35_27b(path):
    width, inner, n_vocab, values, keys = 5120, 17408, 32768, 48 * 128, 16 * 128
    shared = {"attn_norm": (width,), "post_attention_norm": (width,)} | _mlp(width, inner)
    attention = shared | _attention(width, 6144, 1024) | {"attn_q": (2 * 6144, width)}
    attention |= {"attn_q_norm": (256,), "attn_k_norm": (256,)}
    recurrent = shared | {"attn_qkv": (2 * keys + values, width), "attn_gate": (values, width)}
    recurrent |= {"ssm_conv1d": (2 * keys + values, 4), "ssm_dt.bias": (48,), "ssm_a": (48,), "ssm_norm": (128,)}
    recurrent |= {"ssm_beta": (48, width), "ssm_alpha": (48, width), "ssm_out": (width, values)}
    mtp = attention | {"nextn.eh_proj": (width, 2 * width), "nextn.enorm": (width,), "nextn.hnorm": (width,)}
    ssm = {"conv_kernel": 4, "inner_size": values, "state_size": 128, "time_step_rank": 48, "group_count": 16}
    sizes = _sizes(65, width, inner, 24, 4, 256, 262144) | {f"ssm.{name}": size for name, size in ssm.items()}
    sizes |= {"nextn_predict_layers": 1, "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    return write(
        path,
        "qwen35",
        sizes,
        _model(width, n_vocab, [*[recurrent, recurrent, recurrent, attention] * 16, mtp]),
        n_vocab,
    )


def with_lazy_table(path):
    """A small Gemma 4, but for 9 GiB of embeddings for each layer."""
    width, per_layer, n_layer, n_vocab = 256, 131072, 4, 32768
    norms = ("attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm", "post_norm")
    layer = dict.fromkeys(norms, (width,)) | _attention(width, width, width) | _mlp(width, width)
    layer |= {"attn_q_norm": (128,), "attn_k_norm": (128,), "inp_gate": (per_layer, width), "proj": (width, per_layer)}
    tensors = _model(width, n_vocab, [layer] * n_layer) | {"rope_freqs": (64,), "per_layer_proj_norm": (per_layer,)}
    tensors |= {
        "per_layer_token_embd": (n_vocab, per_layer * n_layer),
        "per_layer_model_proj": (per_layer * n_layer, width),
    }
    sizes = _sizes(n_layer, width, width, 2, 2, 128, 8192) | {"embedding_length_per_layer_input": per_layer}
    window = {
        "sliding_window": 16,
        "sliding_window_pattern": [True, False] * 2,
        "key_length_swa": 128,
        "value_length_swa": 128,
    }
    return write(path, "gemma4", sizes | {f"attention.{name}": size for name, size in window.items()}, tensors, n_vocab)
