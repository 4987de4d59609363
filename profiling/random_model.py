"""Write a mixture of experts with random weights, a real model's layer shapes and Q4_K_M's types, to time passes on.

Its router is random too, so tokens spread over the experts more evenly than in a trained model.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from llamasrv.native.kernels.graph import quantized

Type = gguf.GGMLQuantizationType
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
DISTINCT_ROWS = 509


class Shape(NamedTuple):
    width: int
    heads: int
    kv_heads: int
    head_size: int
    experts: int
    experts_used: int
    expert_width: int


SHAPES = {
    "Qwen3-30B-A3B": Shape(2048, 32, 4, 128, 128, 8, 768),
    "Granite-3B-A800M": Shape(1536, 24, 8, 64, 40, 8, 512),
}


def write(path: Path, shape: Shape, layers: int) -> None:
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    sizes = {
        "block_count": layers,
        "context_length": 32768,
        "embedding_length": shape.width,
        "feed_forward_length": shape.expert_width,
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
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_types([2, 3, 3] + [6] * 256)

    def add(name: str, kind: Type, *dimensions: int, deviation: float = 0.005) -> None:
        *outer, width = dimensions
        rows = random.normal(0, deviation, (min(DISTINCT_ROWS, math.prod(outer)), width)).astype(np.float32)
        data = quantized(rows, kind)[random.integers(len(rows), size=outer)]
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)

    # Embeddings outweigh what the layers add, or all tokens would come to choose the same experts.
    add("token_embd", Type.Q6_K, len(TOKENS), shape.width, deviation=1)
    for name in ("output_norm", *(f"blk.{layer}.{part}_norm" for layer in range(layers) for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}.weight", np.ones(shape.width, np.float32))
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    for layer in range(layers):
        finer = Type.Q6_K if layer % 2 else Type.Q4_K
        add(f"blk.{layer}.attn_q", Type.Q4_K, queries, shape.width)
        add(f"blk.{layer}.attn_k", Type.Q4_K, keys, shape.width)
        add(f"blk.{layer}.attn_v", finer, keys, shape.width)
        add(f"blk.{layer}.attn_output", Type.Q4_K, shape.width, queries)
        add(f"blk.{layer}.ffn_gate_inp", Type.F32, shape.experts, shape.width)
        add(f"blk.{layer}.ffn_gate_exps", Type.Q4_K, shape.experts, shape.expert_width, shape.width)
        add(f"blk.{layer}.ffn_up_exps", Type.Q4_K, shape.experts, shape.expert_width, shape.width)
        add(f"blk.{layer}.ffn_down_exps", finer, shape.experts, shape.width, shape.expert_width)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="Qwen3-30B-A3B")
    parser.add_argument("--layers", type=int, default=8, help="Enough that a token's weights exceed the CPU's caches.")
    arguments = parser.parse_args()
    write(arguments.out, SHAPES[arguments.shape], arguments.layers)


if __name__ == "__main__":
    main()
