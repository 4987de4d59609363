"""Time a chunk of a prompt and one token of each stream, in one forward pass and in two, beside the engine's choice."""

from __future__ import annotations

import argparse
import statistics
from time import perf_counter

from llamasrv import native
from llamasrv.engine.prefill_split import PrefillSplit
from llamasrv.models import resolve
from llamasrv.native import internals
from llamasrv.native.model import model_options
from llamasrv.profiling.documents import print_table

ROUNDS = 5
Part = tuple[int, int, int]
"""A sequence, a position and a number of tokens."""


def time_pass(context: native.Context, parts: list[Part]) -> float:
    batch = native.Batch(context)
    for seq, position, count in parts:
        batch.add([seq + 3] * count, seq=seq, position=position)
    start = perf_counter()
    context.decode(batch)
    return perf_counter() - start


def compare(context: native.Context, streams: int, depth: int, chunk: int) -> tuple[float, float]:
    """Return the median milliseconds of the mixed pass, and of the two separate ones together."""
    for seq in range(1, streams + 1):
        for position in range(context.length(seq), depth, context.n_batch):
            time_pass(context, [(seq, position, min(context.n_batch, depth - position))])
    prefill, decode = [(0, 0, chunk)], [(seq, depth, 1) for seq in range(1, streams + 1)]

    def time_passes(*batches: list[Part]) -> float:
        seconds = sum(time_pass(context, parts) for parts in batches)
        for seq, position, _ in prefill + decode:
            context.truncate(seq, position)
        return 1000 * seconds

    pairs = [(time_passes(prefill + decode), time_passes(prefill, decode)) for _ in range(ROUNDS)]
    mixed, apart = map(statistics.median, zip(*pairs, strict=True))
    return mixed, apart


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--depths", type=int, nargs="+", default=[100, 500, 4000], help="The tokens of each stream.")
    parser.add_argument("--chunk", type=int, default=2000, help="The prompt's tokens.")
    parser.add_argument("--ggml-kernels", action="store_true", help="On a CPU, leave llamasrv's own kernels off.")
    arguments = parser.parse_args()
    streams, chunk, own_kernels = arguments.streams, arguments.chunk, not arguments.ggml_kernels
    n_ctx, rows = streams * (max(arguments.depths) + 1) + chunk, []
    with native.Model(resolve(arguments.model), **model_options({"own_kernels": own_kernels})) as model:
        context = model.context(n_ctx=n_ctx, n_batch=chunk + streams, n_seq=streams + 1, own_kernels=own_kernels)
        split = PrefillSplit.of(model) if internals.has_per_sequence_attention(model, None) else None
        for depth in sorted(arguments.depths):
            is_split = split and split.pays([(0, chunk)], [(depth, 1)] * streams)
            rows.append((depth, *compare(context, streams, depth, chunk), "two" if is_split else "one"))
    print_table(("depth", "one pass, ms", "two passes, ms", "the engine runs"), rows)


if __name__ == "__main__":
    main()
