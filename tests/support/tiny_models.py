"""GGUFs with random weights, one for each kind of memory that llama.cpp has. A forward pass takes microseconds."""

import string
from functools import cache

import gguf
import numpy as np

from llamasrv.native.devices import machine

WIDTH, HEADS, HEAD, INNER, LAYERS, EXPERTS, STATE = 64, 2, 32, 128, 4, 4, 16
WINDOW = 16
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_lowercase]
MASK = TOKENS.index("<0x01>")
TILE_TOKENS = ["\n\n", "<fake_token_around_image>", "<global-img>"]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"

SQUARE = (WIDTH, WIDTH)
ATTENTION = {"attn_q": SQUARE, "attn_k": SQUARE, "attn_v": SQUARE, "attn_output": SQUARE}
HEAD_NORMS = {"attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}
MLP = {"ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER)}
NORMS = {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
DENSE = NORMS | ATTENTION | MLP


@cache
def has_gpu():
    return bool(machine.preferred(machine.gpus()))


def moe_layer(_):
    experts = {f"{name}_exps": (EXPERTS, *shape) for name, shape in MLP.items()}
    return NORMS | ATTENTION | experts | {"ffn_gate_inp": (EXPERTS, WIDTH)}


def gemma_layer(_):
    return DENSE | HEAD_NORMS | {"post_attention_norm": (WIDTH,), "post_ffw_norm": (WIDTH,)}


def uneven_layer(index):
    narrow = dict.fromkeys(["attn_k", "attn_v"], (HEAD, WIDTH))
    return DENSE | narrow if index % 2 else DENSE


def mamba_layer(_):
    return {
        "attn_norm": (WIDTH,),
        "ssm_in": (2 * INNER, WIDTH),
        "ssm_conv1d": (INNER, 4),
        "ssm_conv1d.bias": (INNER,),
        "ssm_x": (4 + 2 * STATE, INNER),
        "ssm_dt": (INNER, 4),
        "ssm_dt.bias": (INNER,),
        "ssm_a": (INNER, STATE),
        "ssm_d": (INNER,),
        "ssm_out": (WIDTH, INNER),
    }


def lfm2_layer(index):
    convolution = {"shortconv.conv": (WIDTH, 3), "shortconv.in_proj": (3 * WIDTH, WIDTH), "shortconv.out_proj": SQUARE}
    return DENSE | HEAD_NORMS if index % 2 else NORMS | MLP | convolution


def qwen35_layer(index):
    shared = {"attn_norm": (WIDTH,), "post_attention_norm": (WIDTH,)} | MLP
    if index % 2:
        return shared | ATTENTION | HEAD_NORMS | {"attn_q": (2 * WIDTH, WIDTH)}
    return shared | {
        "attn_qkv": (3 * WIDTH, WIDTH),
        "attn_gate": SQUARE,
        "ssm_conv1d": (3 * WIDTH, 4),
        "ssm_dt.bias": (HEADS,),
        "ssm_a": (HEADS,),
        "ssm_beta": (HEADS, WIDTH),
        "ssm_alpha": (HEADS, WIDTH),
        "ssm_norm": (HEAD,),
        "ssm_out": SQUARE,
    }


def ssm(inner, state, rank):
    return {"ssm.conv_kernel": 4, "ssm.inner_size": inner, "ssm.state_size": state, "ssm.time_step_rank": rank}


SLIDING = {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2}
QWEN35 = {"ssm.group_count": HEADS, "full_attention_interval": 2, "rope.dimension_sections": [6, 5, 5, 0]}
MIXTURE = {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": INNER}
# name: architecture, further metadata, the tensors of a layer
KINDS = {
    "attention": ("llama", {}, lambda _: DENSE),
    "moe": ("llama", {"expert_count": EXPERTS, "expert_used_count": 2}, moe_layer),
    "window": ("gemma3", SLIDING, gemma_layer),
    # One head of 64, which our own attention kernel takes.
    "wide": (
        "gemma3",
        SLIDING | {"attention.head_count": 1, "attention.head_count_kv": 1},
        lambda index: gemma_layer(index) | dict.fromkeys(HEAD_NORMS, (WIDTH,)),
    ),
    "recurrent": (
        "mamba",
        {"attention.head_count": 0, "attention.head_count_kv": 0} | ssm(INNER, STATE, 4),
        mamba_layer,
    ),
    "lfm2": ("lfm2", {"shortconv.l_cache": 3, "attention.head_count_kv": [0, HEADS] * 2}, lfm2_layer),
    "qwen35": ("qwen35", QWEN35 | ssm(WIDTH, HEAD, HEADS), qwen35_layer),
    # Its numbers of heads are arrays, which llama.cpp leaves out of a model's metadata.
    "uneven": (
        "deci",
        {"attention.head_count": [HEADS] * LAYERS, "attention.head_count_kv": [HEADS, 1] * 2},
        uneven_layer,
    ),
    "tiles": ("llama", {}, lambda _: DENSE),
    "mrope": ("qwen2vl", {"rope.dimension_sections": [6, 5, 5, 0]}, lambda _: DENSE),
    "dream": ("dream", {}, lambda _: DENSE),
    "llada": ("llada", {}, lambda _: DENSE),
    "llada-moe": ("llada-moe", MIXTURE, lambda index: moe_layer(index) | HEAD_NORMS),
    "rnd1": ("rnd1", MIXTURE, lambda index: moe_layer(index) | HEAD_NORMS),
    "encoder-decoder": ("t5", {"attention.relative_buckets_count": 8}, lambda _: {}),
}


def shapes(architecture, layer):
    found = {"token_embd": (len(TOKENS), WIDTH), "output": (len(TOKENS), WIDTH)}
    if architecture == "t5":
        block = NORMS | MLP | {f"attn_{part}": SQUARE for part in "qkvo"}
        cross = {"cross_attn_norm": (WIDTH,)} | {f"cross_attn_{part}": SQUARE for part in "qkvo"}
        for side, tensors in (("enc", block), ("dec", block | cross)):
            found[f"{side}.output_norm"] = (WIDTH,)
            found |= {f"{side}.blk.{i}.{name}": shape for i in range(LAYERS) for name, shape in tensors.items()}
        return found
    found["token_embd_norm" if architecture == "lfm2" else "output_norm"] = (WIDTH,)
    return found | {f"blk.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer(i).items()}


def write_tiny_model(path, kind="attention", seed=0, metadata=None, deltas=None):
    """`deltas` are added to the weights that they name."""
    architecture, own, layer = KINDS[kind]
    # A random router often has two experts within a GPU's rounding of each other, and taking the other one moves a
    # logprob by up to 2. With every expert in use there is no such choice.
    own = own | {"expert_used_count": EXPERTS} if kind == "moe" and has_gpu() else own
    tokens = [*TOKENS[: -len(TILE_TOKENS)], *TILE_TOKENS] if kind == "tiles" else TOKENS
    weights = random_weights(shapes(architecture, layer), seed)
    weights = {name: values + (deltas or {}).get(f"{name}.weight", 0) for name, values in weights.items()}
    return write_model(path, architecture, own, weights, metadata, tokens)


def random_weights(shapes, seed):
    random, weights = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        values = np.ones(shape) if name.endswith("norm") else random.normal(0, shape[-1] ** -0.5, shape)
        # A slow decay, so that a state which is wrong stays visibly wrong.
        weights[name] = -0.1 * np.abs(values) if name.endswith("ssm_a") else values
    return weights


def write_model(path, architecture, own, weights, metadata=None, tokens=TOKENS):
    """`own` is the architecture's metadata, where it differs from that of the dense model."""
    writer = gguf.GGUFWriter(path, architecture)
    sizes = {"context_length": 2048, "embedding_length": WIDTH, "feed_forward_length": INNER, "block_count": LAYERS}
    for key, value in (sizes | {"attention.head_count": HEADS, "attention.head_count_kv": HEADS} | own).items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{architecture}.{key}", value)
    for key, value in (metadata or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(TOKENS))
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * 27)
    if architecture in ("dream", "llada", "llada-moe", "rnd1", "dflash"):
        writer.add_mask_token_id(MASK)
    if "tokenizer.chat_template" not in (metadata or {}):
        writer.add_chat_template(TEMPLATE)
    for name, values in weights.items():
        suffix = "" if name.endswith(("bias", "ssm_a", "ssm_d")) else ".weight"
        writer.add_tensor(name + suffix, values.astype(np.float32))
    return finish(writer, path)


def finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


LORA_RANK, LORA_ALPHA = 4, 2.0


def lora_pairs(model_path, seed):
    """A and B for some of a model's matrices."""
    random, pairs = np.random.default_rng(seed), {}
    for tensor in gguf.GGUFReader(model_path).tensors:
        if tensor.name.split(".")[-2] in ("attn_v", "attn_k", "ffn_up", "ssm_in"):
            inputs, outputs = map(int, tensor.shape)
            a, b = random.normal(0, inputs**-0.5, (LORA_RANK, inputs)), random.normal(0, 0.5, (outputs, LORA_RANK))
            pairs[tensor.name] = a.astype(np.float32), b.astype(np.float32)
    return pairs


def write_tiny_adapter(path, model_path, seed=0):
    writer = gguf.GGUFWriter(path, gguf.GGUFReader(model_path).get_field("general.architecture").contents())
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", LORA_ALPHA)
    for name, (a, b) in lora_pairs(model_path, seed).items():
        writer.add_tensor(f"{name}.lora_a", a)
        writer.add_tensor(f"{name}.lora_b", b)
    return finish(writer, path)


EYE, PATCH, SIDE = 32, 8, 64
PATCHES = {"v.patch_embd.weight": (EYE, 3, PATCH, PATCH)}
SIGLIP = PATCHES | {"v.position_embd.weight": ((SIDE // PATCH) ** 2, EYE)}
MERGER = {
    "mm.0.weight": (4 * EYE, 4 * EYE),
    "mm.0.bias": (4 * EYE,),
    "mm.2.weight": (WIDTH, 4 * EYE),
    "mm.2.bias": (WIDTH,),
}
# name: further metadata, further tensors
PROJECTORS = {
    # Cuts an image into tiles, with text between them.
    "idefics3": (
        {"projector.scale_factor": 2, "preproc_image_size": 2 * SIDE},
        SIGLIP | {"mm.model.fc.weight": (WIDTH, 4 * EYE)},
    ),
    # Its cells attend to later ones too.
    "gemma3": (
        {"projector.scale_factor": 2},
        SIGLIP | {"mm.input_projection.weight": (EYE, WIDTH), "mm.soft_emb_norm.weight": (EYE,)},
    ),
    # Has as many cells as the image's size asks for, and under M-RoPE fewer positions.
    "qwen2vl_merger": ({}, PATCHES | {"v.patch_embd.weight.1": (EYE, 3, PATCH, PATCH)} | MERGER),
}


def write_tiny_projector(path, kind="idefics3"):
    own, tensors = PROJECTORS[kind]
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_string("clip.projector_type", kind)
    writer.add_bool("clip.has_vision_encoder", True)
    sizes = {"embedding_length": EYE, "feed_forward_length": 2 * EYE, "block_count": 1, "projection_dim": WIDTH}
    for key, value in (sizes | {"attention.head_count": 1, "image_size": SIDE, "patch_size": PATCH} | own).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-5)
    writer.add_array("clip.vision.image_mean", [0.5] * 3)
    writer.add_array("clip.vision.image_std", [0.5] * 3)
    block = {f"attn_{part}": (EYE, EYE) for part in ("q", "k", "v", "out")}
    block |= {"ln1": (EYE,), "ln2": (EYE,), "ffn_up": (2 * EYE, EYE), "ffn_down": (EYE, 2 * EYE)}
    random = np.random.default_rng(0)
    tensors = tensors | {f"v.blk.0.{name}.weight": shape for name, shape in block.items()}
    for name, shape in (tensors | {f"v.blk.0.attn_{part}.bias": (EYE,) for part in "qkv"}).items():
        values = random.normal(0, np.prod(shape[1:] or 1) ** -0.5, shape)
        writer.add_tensor(name, values.astype(np.float16 if len(shape) == 4 else np.float32))
    return finish(writer, path)
