"""Time forward passes of each size on llamasrv's CPU kernels and on llama.cpp's, in alternating pairs."""

from __future__ import annotations

import argparse
from time import perf_counter
from typing import Any

import numpy as np

from llamasrv import native
from llamasrv.models import resolve
from llamasrv.native.memory import SequenceMemory
from llamasrv.profiling import documents
from llamasrv.profiling.stats import format_interval, paired

MAX_DRAFT_SIZE = 16


def fill(context: native.Context, tokens: list[int]) -> None:
    for start in range(0, len(tokens), context.n_batch):
        batch = native.Batch(context)
        batch.add(tokens[start : start + context.n_batch], seq=0, position=start, outputs=1)
        context.decode(batch)


def pass_ms(context: native.Context, tokens: list[int]) -> float:
    """Small passes give every token's logits, as when a draft is checked."""
    batch, depth, is_small = native.Batch(context), context.length(0), len(tokens) <= MAX_DRAFT_SIZE
    batch.add(tokens, seq=0, position=depth, outputs=len(tokens) if is_small else 1)
    for _ in range(1 + is_small):  # The first builds the graph, which only a small pass would notice.
        start = perf_counter()
        context.decode(batch)
        seconds = perf_counter() - start
        context.truncate(0, depth)
    return 1000 * seconds


def speeds(arguments: argparse.Namespace) -> str:
    path, sizes, depth = resolve(arguments.model), arguments.sizes, arguments.depth
    options: Any = {"n_ctx": depth + max(sizes), "type_k": arguments.cache_type, "type_v": arguments.cache_type}
    # Each is loaded as its server would load it.
    with native.Model(path, repack=True, mmap=True) as repacked, native.Model(path) as plain:
        theirs, ours = repacked.context(own_kernels=False, **options), plain.context(**options)
        tokens = np.random.default_rng(0).integers(plain.vocab.size, size=depth + max(sizes)).tolist()
        fill(ours, tokens[:depth])
        if not SequenceMemory(theirs).write_state(0, SequenceMemory(ours).read_state(0)):
            raise SystemExit("llama.cpp did not take the KV cache.")
        # Sizes take turns too, so that drift in the machine's speed falls on all alike.
        timed = [
            [[pass_ms(context, tokens[depth : depth + size]) for context in (theirs, ours)] for size in sizes]
            for _ in range(arguments.pairs)
        ]
    rows = []
    for size, (their_ms, our_ms) in zip(sizes, np.transpose(timed, (1, 2, 0)), strict=True):
        ratio, low, high = paired(their_ms, our_ms)
        rows.append([size, float(np.median(their_ms)), float(np.median(our_ms)), ratio, format_interval(low, high)])
    return documents.markdown_table(["Tokens", "llama.cpp, ms", "llamasrv, ms", "Times as fast", "Interval"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M", help="A name or a GGUF.")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 4, 16, 256], help="Tokens in a pass.")
    parser.add_argument("--depth", type=int, default=200, help="Tokens in the KV cache before each pass.")
    parser.add_argument("--cache-type", default="f16", help="Of the keys and values.")
    parser.add_argument("--pairs", type=int, default=8, help="Of passes of each size.")
    print(speeds(parser.parse_args()))


if __name__ == "__main__":
    main()
