"""Time forward passes of each size on llamasrv's CPU kernels and on llama.cpp's, in alternating pairs."""

from __future__ import annotations

import argparse
from itertools import islice
from typing import Any

import numpy as np

from llamasrv import native
from llamasrv.models import resolve
from llamasrv.profiling import documents
from llamasrv.profiling.bench.step import step_times
from llamasrv.profiling.stats import format_interval, paired

MAX_DRAFT_SIZE = 16


def _outputs(size: int) -> int:
    """Return how many of a pass's tokens get logits: all of a small one's, as when a draft is checked."""
    return size if size <= MAX_DRAFT_SIZE else 1


def speeds(arguments: argparse.Namespace) -> str:
    path, sizes, depth = resolve(arguments.model), arguments.sizes, arguments.depth
    options: Any = {"n_ctx": depth + max(sizes), "type_k": arguments.cache_type, "type_v": arguments.cache_type}
    # Each is loaded as its server would load it.
    with native.Model(path, repack=True, mmap=True) as repacked, native.Model(path) as plain:
        # Each size has contexts of its own, so that they can take turns and drift falls on all alike.
        timers = [
            [
                step_times(model.context(own_kernels=model is plain, n_seq=1, **options), depth, size, _outputs(size))
                for model in (repacked, plain)
            ]
            for size in sizes
        ]
        # The first pass builds the graph.
        rounds = ([[1000 * next(timer) for timer in pair] for pair in timers] for _ in range(1 + arguments.pairs))
        timed = list(islice(rounds, 1, None))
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
