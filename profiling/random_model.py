"""Write a model with random weights, a real model's layer shapes and Q4_K_M's types, to time passes and servers on.

Its text is noise, so drafts gain nothing. A mixture's router is random too, so tokens spread over the experts more
evenly than in a trained model.
"""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from llamasrv.native.kernels.graph import quantized

Type = gguf.GGMLQuantizationType
BYTE_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
# Quantizing is slow, so each tensor is put together from this many distinct blocks.
DISTINCT_BLOCKS = 4096
BLOCK = 256


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    inner_width: int
    experts: int = 0
    experts_used: int = 0


# The mixtures have enough layers that a token's weights exceed a CPU's caches.
SHAPES = {
    "Qwen3-30B-A3B": Shape(8, 2048, 32, 4, 128, 768, experts=128, experts_used=8),
    "Granite-3B-A800M": Shape(8, 1536, 24, 8, 64, 512, experts=40, experts_used=8),
    "Llama-3-8B": Shape(32, 4096, 32, 8, 128, 14336),
    "thin": Shape(1, 256, 2, 1, 128, 256),
}


def _add_vocabulary(writer: gguf.GGUFWriter, source: Path | None) -> NDArray[np.bool_]:
    """Copy the tokenizer of a GGUF, or write one of bytes. Return which tokens the model may generate."""
    if source is None:
        writer.add_tokenizer_model("llama")
        writer.add_token_list(BYTE_TOKENS)
        writer.add_token_types([2, 3, 3] + [6] * 256)
        return np.ones(len(BYTE_TOKENS), np.bool_)
    fields = gguf.GGUFReader(source).fields
    for key, field in fields.items():
        if key.startswith("tokenizer.ggml."):
            writer.add_key_value(key, field.contents(), *field.types)
    writer.add_chat_template(TEMPLATE)
    # Other tokens can make invalid UTF-8, which servers treat differently. Ġ stands for a space.
    return np.array([bool(re.fullmatch("Ġ[a-z]{2,}", token)) for token in fields["tokenizer.ggml.tokens"].contents()])


def write(path: Path, shape: Shape, vocabulary: Path | None = None) -> None:
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    sizes = {
        "block_count": shape.layers,
        "context_length": 32768 if shape.experts else 131072,
        "embedding_length": shape.width,
        "feed_forward_length": shape.inner_width,
        "expert_count": shape.experts,
        "expert_used_count": shape.experts_used,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    may_generate = _add_vocabulary(writer, vocabulary)

    def add(name: str, kind: Type, *dimensions: int, deviation: float = 0.005) -> None:
        *outer, width = dimensions
        blocks = quantized(random.normal(0, deviation, (DISTINCT_BLOCKS, BLOCK)).astype(np.float32), kind)
        data = blocks[random.integers(DISTINCT_BLOCKS, size=(*outer, width // BLOCK))].reshape(*outer, -1)
        if name == "output":
            data[~may_generate] = 0
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)

    # Embeddings outweigh what the layers add, or all tokens would come to choose the same experts.
    add("token_embd", Type.Q4_K, len(may_generate), shape.width, deviation=1)
    add("output", Type.Q6_K, len(may_generate), shape.width, deviation=shape.width**-0.5)
    layers = range(shape.layers)
    for name in ("output_norm", *(f"blk.{layer}.{part}_norm" for layer in layers for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}.weight", np.ones(shape.width, np.float32))
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    suffix, experts = ("_exps", [shape.experts]) if shape.experts else ("", [])
    for layer in layers:
        finer = Type.Q6_K if layer % 2 else Type.Q4_K
        add(f"blk.{layer}.attn_q", Type.Q4_K, queries, shape.width)
        add(f"blk.{layer}.attn_k", Type.Q4_K, keys, shape.width)
        add(f"blk.{layer}.attn_v", finer, keys, shape.width)
        add(f"blk.{layer}.attn_output", Type.Q4_K, shape.width, queries)
        if shape.experts:
            add(f"blk.{layer}.ffn_gate_inp", Type.F32, shape.experts, shape.width)
        add(f"blk.{layer}.ffn_gate{suffix}", Type.Q4_K, *experts, shape.inner_width, shape.width)
        add(f"blk.{layer}.ffn_up{suffix}", Type.Q4_K, *experts, shape.inner_width, shape.width)
        add(f"blk.{layer}.ffn_down{suffix}", finer, *experts, shape.width, shape.inner_width)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="Qwen3-30B-A3B")
    parser.add_argument("--layers", type=int, help="Instead of the shape's own.")
    parser.add_argument("--vocabulary", type=Path, help="A GGUF with a byte-level BPE tokenizer to copy, for chats.")
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    write(arguments.out, shape._replace(layers=arguments.layers or shape.layers), arguments.vocabulary)


if __name__ == "__main__":
    main()
