"""Time a hybrid model's drafted steps, with rollback and with checkpoints, against plain passes of the same size.

Every draft is wrong, so each step takes all of its draft back. The three take turns, in one process.
"""

from __future__ import annotations

import argparse
import statistics
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter

from llamasrv import LLM, native
from llamasrv.api.llm import engine_of
from llamasrv.engine.sequence import Sequence
from llamasrv.engine.spec.controller import SpeculationController
from llamasrv.engine.spec.proposers.base import Proposal, Proposer
from llamasrv.engine.stats import Step
from llamasrv.native.runtime import threadpool

SIZES = (1, 2, 4, 8)
PROMPT = list(range(1000, 1016))
STEPS = 6


class WrongDrafts(Proposer):
    """Claims to be sure of its tokens."""

    length = 0

    def propose(self, sequence: Sequence, max_tokens: int, min_prob: float) -> Proposal | None:
        return Proposal([0] * self.length, [1.0] * self.length).first(max_tokens)


def drafted_steps(llm: LLM, size: int) -> list[float]:
    """Return the seconds of the steps that had `size` tokens."""
    proposer, steps = WrongDrafts(), list[Step]()
    proposer.length = size - 1
    with engine_of(llm).speculating_with(SpeculationController([proposer])), engine_of(llm).observed(steps.append):
        llm.complete(PROMPT, temperature=0, max_tokens=STEPS + size, ignore_eos=True)
    return [step.end - step.start for step in steps if step.work[0].tokens == 1 and step.work[0].drafted == size - 1]


def plain_passes(context: native.Context, size: int) -> list[float]:
    batch, seconds = native.Batch(context), []
    context.clear()
    for index in range(STEPS):
        batch.clear()
        batch.add(PROMPT[:size], seq=0, position=index * size, outputs=size)
        start = perf_counter()
        context.decode(batch)
        seconds.append(perf_counter() - start)
    return seconds[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="Such as that of `random_model.py --shape Qwen3.5-2B`.")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    ratios = defaultdict[tuple[str, int], list[float]](list)
    with ExitStack() as stack:
        llms = {
            name: stack.enter_context(LLM(arguments.model, n_ctx=1024, n_parallel=4, draft="ngram", max_rollback=count))
            for name, count in {"rollback": max(SIZES) - 1, "checkpoints": 0}.items()
        }
        context = llms["rollback"].model.context(n_ctx=1024)
        for _ in range(arguments.rounds):
            for size in SIZES:
                plain = statistics.median(plain_passes(context, size))
                threadpool.end_work()  # An idle OpenMP team would slow the engines' own.
                for name, llm in llms.items():
                    ratios[name, size] += [seconds / plain for seconds in drafted_steps(llm, size)]
    print("| Tokens in the step |", " | ".join(map(str, SIZES)), "|\n|---|" + "---|" * len(SIZES))
    for name in llms:
        cells = (f"{statistics.median(ratios[name, size]):.2f}" if ratios[name, size] else "" for size in SIZES)
        print(f"| With {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
