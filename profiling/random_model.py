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
RECURRENT_HEAD_SIZE, CONVOLUTION_SIZE = 128, 4


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    inner_width: int
    experts: int = 0
    experts_used: int = 0
    recurrent_heads: int = 0
    """If set, it is a Qwen3.5: three layers in four are recurrent, with this many heads, and an MTP layer follows."""


# The mixtures have enough layers that a token's weights exceed a CPU's caches.
SHAPES = {
    "Qwen3-30B-A3B": Shape(8, 2048, 32, 4, 128, 768, experts=128, experts_used=8),
    "Granite-3B-A800M": Shape(8, 1536, 24, 8, 64, 512, experts=40, experts_used=8),
    "Llama-3-8B": Shape(32, 4096, 32, 8, 128, 14336),
    "Qwen3.5-2B": Shape(24, 2048, 8, 2, 256, 6144, recurrent_heads=16),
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


class _Tensors:
    """Adds random tensors to a file."""

    def __init__(self, writer: gguf.GGUFWriter) -> None:
        self._writer = writer
        self._random = np.random.default_rng(0)

    def matrix(self, name: str, kind: Type, *dimensions: int, deviation: float = 0.005) -> NDArray[np.uint8]:
        """Add a matrix, and return its bytes, which can still be changed."""
        *outer, width = dimensions
        blocks = quantized(self._random.normal(0, deviation, (DISTINCT_BLOCKS, BLOCK)).astype(np.float32), kind)
        chosen = self._random.integers(DISTINCT_BLOCKS, size=(*outer, width // BLOCK))
        data: NDArray[np.uint8] = blocks[chosen].reshape(*outer, -1)
        self._writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
        return data

    def constant(self, name: str, value: float, *dimensions: int) -> None:
        self._writer.add_tensor(name, np.full(dimensions, value, np.float32))

    def norm(self, name: str, width: int) -> None:
        self.constant(f"{name}.weight", 1, width)


def _sizes(shape: Shape) -> dict[str, int]:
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
    hybrid = {
        "block_count": shape.layers + 1,
        "nextn_predict_layers": 1,
        "rope.dimension_count": 64,
        "ssm.conv_kernel": CONVOLUTION_SIZE,
        "ssm.inner_size": shape.recurrent_heads * RECURRENT_HEAD_SIZE,
        "ssm.state_size": RECURRENT_HEAD_SIZE,
        "ssm.time_step_rank": shape.recurrent_heads,
        "ssm.group_count": shape.recurrent_heads,
    }
    return sizes | hybrid if shape.recurrent_heads else sizes


def _add_attention(add: _Tensors, block: str, shape: Shape, finer: Type) -> None:
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    # Qwen3.5 has a gate beside each query.
    add.matrix(f"{block}.attn_q", Type.Q4_K, 2 * queries if shape.recurrent_heads else queries, shape.width)
    add.matrix(f"{block}.attn_k", Type.Q4_K, keys, shape.width)
    add.matrix(f"{block}.attn_v", finer, keys, shape.width)
    add.matrix(f"{block}.attn_output", Type.Q4_K, shape.width, queries)
    for name in ("attn_q_norm", "attn_k_norm") if shape.recurrent_heads else ():
        add.norm(f"{block}.{name}", shape.head_size)


def _add_delta_net(add: _Tensors, block: str, shape: Shape) -> None:
    heads, inner = shape.recurrent_heads, shape.recurrent_heads * RECURRENT_HEAD_SIZE
    for name, rows in {"attn_qkv": 3 * inner, "attn_gate": inner, "ssm_beta": heads, "ssm_alpha": heads}.items():
        add.matrix(f"{block}.{name}", Type.Q4_K, rows, shape.width)
    add.matrix(f"{block}.ssm_out", Type.Q4_K, shape.width, inner)
    add.constant(f"{block}.ssm_conv1d.weight", 0.25, 3 * inner, CONVOLUTION_SIZE)
    add.constant(f"{block}.ssm_dt.bias", 0, heads)
    add.constant(f"{block}.ssm_a", -0.1, heads)
    add.norm(f"{block}.ssm_norm", RECURRENT_HEAD_SIZE)


def _add_layer(add: _Tensors, layer: int, shape: Shape) -> None:
    block, finer = f"blk.{layer}", Type.Q6_K if layer % 2 else Type.Q4_K
    for name in ("attn_norm", "post_attention_norm" if shape.recurrent_heads else "ffn_norm"):
        add.norm(f"{block}.{name}", shape.width)
    if shape.recurrent_heads and layer % 4 < 3 and layer < shape.layers:
        _add_delta_net(add, block, shape)
    else:
        _add_attention(add, block, shape, finer)
    suffix, experts = ("_exps", [shape.experts]) if shape.experts else ("", [])
    if shape.experts:
        add.matrix(f"{block}.ffn_gate_inp", Type.F32, shape.experts, shape.width)
    add.matrix(f"{block}.ffn_gate{suffix}", Type.Q4_K, *experts, shape.inner_width, shape.width)
    add.matrix(f"{block}.ffn_up{suffix}", Type.Q4_K, *experts, shape.inner_width, shape.width)
    add.matrix(f"{block}.ffn_down{suffix}", finer, *experts, shape.width, shape.inner_width)
    if layer == shape.layers:
        add.matrix(f"{block}.nextn.eh_proj", Type.Q4_K, shape.width, 2 * shape.width)
        add.norm(f"{block}.nextn.enorm", shape.width)
        add.norm(f"{block}.nextn.hnorm", shape.width)


def write(path: Path, shape: Shape, vocabulary: Path | None = None) -> None:
    architecture = "qwen35" if shape.recurrent_heads else "llama"
    writer, sizes = gguf.GGUFWriter(path, architecture), _sizes(shape)
    for key, size in sizes.items():
        writer.add_uint32(f"{architecture}.{key}", size)
    if shape.recurrent_heads:
        writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_layer_norm_rms_eps(1e-5)
    may_generate, add = _add_vocabulary(writer, vocabulary), _Tensors(writer)
    # Embeddings outweigh what the layers add, or all tokens would come to choose the same experts.
    add.matrix("token_embd", Type.Q4_K, len(may_generate), shape.width, deviation=1)
    add.matrix("output", Type.Q6_K, len(may_generate), shape.width, deviation=shape.width**-0.5)[~may_generate] = 0
    add.norm("output_norm", shape.width)
    for layer in range(sizes["block_count"]):
        _add_layer(add, layer, shape)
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
