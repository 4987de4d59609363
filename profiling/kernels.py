"""llamasrv's CPU kernels against llama.cpp's: the time of a pass of each size, and how far the logits differ."""

from __future__ import annotations

import argparse
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from llamasrv import native
from llamasrv.models import resolve
from llamasrv.profiling import documents, tasks
from llamasrv.profiling.intervals import paired, spelled

DEPTH = 200
SIZES = (1, 2, 4, 8, 16, 64, 256)
LARGEST_DRAFT = 16


def pass_ms(context: native.Context, tokens: list[int]) -> float:
    """Small passes give every token's logits, as when a draft is checked."""
    batch = native.Batch(context)
    batch.add(tokens, seq=0, position=DEPTH, outputs=len(tokens) if len(tokens) <= LARGEST_DRAFT else 1)
    for _ in range(2):  # The first builds the graph.
        start = perf_counter()
        context.decode(batch)
        seconds = perf_counter() - start
        context.truncate(0, DEPTH)
    return 1000 * seconds


def speeds(model: native.Model, tokens: list[int], pairs: int) -> str:
    contexts = [model.context(n_ctx=1024, own_kernels=own) for own in (False, True)]
    for context in contexts:
        batch = native.Batch(context)
        batch.add(tokens[:DEPTH], seq=0, position=0, outputs=1)
        context.decode(batch)
    # Sizes take turns too, so that drift in the machine's speed falls on all alike.
    timed = np.array([[[pass_ms(one, tokens[:size]) for one in contexts] for size in SIZES] for _ in range(pairs)])
    rows = []
    for size, (theirs, ours) in zip(SIZES, timed.transpose(1, 2, 0), strict=True):
        ratio, low, high = paired(theirs, ours)
        rows.append([size, float(np.median(theirs)), float(np.median(ours)), ratio, spelled(low, high)])
    return documents.markdown_table(["Tokens", "llama.cpp, ms", "llamasrv, ms", "Times as fast", "Interval"], rows)


def logprobs(model: native.Model, tokens: list[int], size: int, own: bool) -> NDArray[np.float32]:
    rows: list[NDArray[np.float32]] = []
    with model.context(n_ctx=len(tokens), own_kernels=own) as context:
        for start in range(0, len(tokens), size):
            batch, part = native.Batch(context), tokens[start : start + size]
            indices = batch.add(part, seq=0, position=start, outputs=len(part))
            context.decode(batch)
            rows += map(context.logits, indices)
    found = np.stack(rows)
    found -= np.logaddexp.reduce(found, axis=1, keepdims=True)
    return found


def differences(model: native.Model, tokens: list[int]) -> str:
    runs = {(size, own): logprobs(model, tokens, size, own) for size, own in [(1, False), (64, False), (1, True)]}
    rows, reference = [], runs[1, False]
    for (size, own), found in runs.items():
        divergence = (np.exp(reference) * (reference - found)).sum(axis=1).mean()
        agreement = (found.argmax(axis=1) == reference.argmax(axis=1)).mean()
        perplexity = np.exp(-found[range(len(tokens) - 1), tokens[1:]].mean())
        name = "llamasrv" if own else "llama.cpp"
        rows.append([name, size, f"{divergence:.4f}", f"{agreement:.1%}", f"{perplexity:.2f}"])
    return documents.markdown_table(["Kernels", "Tokens a pass", "KL divergence", "Same best", "Perplexity"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=30, help="Of passes of each size.")
    arguments = parser.parse_args()
    with native.Model(resolve(arguments.model)) as model:
        tokens = model.vocab.encode("\n\n".join(prompt for task in tasks.load() for prompt in task.prompts))
        print(speeds(model, tokens, arguments.pairs))
        print(f"{differences(model, tokens)}\nOver {len(tokens)} tokens, against the first row.")


if __name__ == "__main__":
    main()
