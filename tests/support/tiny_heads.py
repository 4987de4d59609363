"""Tiny random models with draft heads.

Their output matrices choose among four letters only, so a head's guess is right about one time in four with no
training. Which ones are right depends on every hidden state and position that the head has been given.
"""

import numpy as np

from tests.support.tiny_models import (
    DENSE,
    HEAD,
    HEAD_NORMS,
    KINDS,
    LAYERS,
    MLP,
    NORMS,
    TOKENS,
    WIDTH,
    gemma_layer,
    qwen35_layer,
    random_weights,
    shapes,
    write_model,
)

HEADS = ("mtp", "mtp in its own file", "gemma4-assistant", "eagle3", "eagle3 on a hybrid", "dflash")
VECTOR = (WIDTH,)


def block(index, tensors):
    return {f"blk.{index}.{name}": shape for name, shape in tensors.items()}


def four_letters(matrix):
    kept = np.zeros_like(matrix)
    kept[-4:] = [*matrix[:2], *-matrix[:2]]
    return kept


def write(path, architecture, own, tensors, seed, output="output"):
    weights = random_weights(tensors, seed)
    if output in weights:
        weights[output] = four_letters(weights[output])
    return write_model(path, architecture, own, weights)


def write_target(path, kind):
    architecture, own, layer = KINDS[kind]
    return write(path, architecture, own, shapes(architecture, layer), seed=1)


def write_mtp(path, *, trunk=True, head=True):
    architecture, own, layer = KINDS["qwen35"]
    nextn = {"nextn.eh_proj": (WIDTH, 2 * WIDTH), "nextn.enorm": VECTOR, "nextn.hnorm": VECTOR}
    tensors = {name: shape for name, shape in shapes(architecture, layer).items() if trunk or "blk" not in name}
    tensors |= block(LAYERS, qwen35_layer(1) | nextn) if head else {}
    return write(path, architecture, own | {"block_count": LAYERS + 1, "nextn_predict_layers": 1}, tensors, seed=1)


def write_eagle3(path, layers=(1, 2, 3), width=WIDTH):
    layer = DENSE | dict.fromkeys(["attn_q", "attn_k", "attn_v"], (WIDTH, 2 * WIDTH)) | {"attn_norm_2": VECTOR}
    tensors = {"fc": (WIDTH, 3 * width), "output_norm": VECTOR} | block(0, layer)
    own = {"block_count": 1, "target_layers": list(layers), "target_hidden_size": width}
    return write(path, "eagle3", own, tensors, seed=2)


def write_dflash(path):
    tensors = {"fc": (WIDTH, 2 * WIDTH), "enc.output_norm": VECTOR, "output_norm": VECTOR}
    tensors |= block(0, DENSE | HEAD_NORMS) | block(1, DENSE | HEAD_NORMS)
    return write(path, "dflash", {"block_count": 2, "target_layers": [1, 3], "block_size": 8}, tensors, seed=3)


def write_gemma4(target, assistant):
    own = {"attention.sliding_window": 16, "attention.key_length_swa": HEAD, "attention.value_length_swa": HEAD}
    trunk = {"attention.sliding_window_pattern": [True, False] * 2, "embedding_length_per_layer_input": 0}
    rope = {"rope_freqs": (HEAD // 2,)}
    weights = random_weights(shapes("gemma4", gemma_layer) | rope, seed=1)
    weights |= {"output": four_letters(weights["output"]), "rope_freqs": np.ones(HEAD // 2)}
    write_model(target, "gemma4", own | trunk, weights)
    narrow = WIDTH // 2
    layer = dict.fromkeys([*NORMS, "post_attention_norm", "post_ffw_norm"], (narrow,))
    layer |= {"attn_q": (WIDTH, narrow), "attn_output": (narrow, WIDTH), "attn_q_norm": (HEAD,)}
    layer |= {name: tuple(narrow if size == WIDTH else size for size in shape) for name, shape in MLP.items()}
    tensors = {"token_embd": (len(TOKENS), narrow), "output_norm": (narrow,)} | block(0, layer) | block(1, layer)
    weights = random_weights(
        tensors | {"nextn.pre_projection": (narrow, 2 * WIDTH), "nextn.post_projection": (WIDTH, narrow)}, 4
    )
    weights |= {"token_embd": four_letters(weights["token_embd"]), "rope_freqs": np.ones(HEAD // 2)}
    weights |= {f"blk.{index}.layer_output_scale": np.ones(1) for index in range(2)}
    own |= {"block_count": 2, "nextn_predict_layers": 2, "attention.sliding_window_pattern": [True, False]}
    own |= {
        "embedding_length": narrow,
        "embedding_length_out": WIDTH,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
    }
    return target, write_model(assistant, "gemma4-assistant", own, weights)


def write_with_head(folder, head):
    """Return a target, the file of its head or None, and llama-server's name for the head's type."""
    target, drafter = folder / "target.gguf", folder / "head.gguf"
    match head:
        case "mtp":
            return write_mtp(target), None, "draft-mtp"
        case "mtp in its own file":
            return write_mtp(target, head=False), write_mtp(drafter, trunk=False), "draft-mtp"
        case "gemma4-assistant":
            return *write_gemma4(target, drafter), "draft-mtp"
        case "dflash":
            return write_target(target, "attention"), write_dflash(drafter), "draft-dflash"
    return write_target(target, "qwen35" if "hybrid" in head else "attention"), write_eagle3(drafter), "draft-eagle3"
