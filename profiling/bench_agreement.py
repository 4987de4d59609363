"""Check the gate's native loop and `profile step` against llama-bench, in paired rounds.

python profiling/bench_agreement.py "$(python vendor/build_baseline.py)/llama-bench"
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import subprocess
import time
from collections.abc import Callable
from itertools import islice

from llamasrv import native
from llamasrv.models import resolve
from llamasrv.native._loop import PROGRAM, Loop
from llamasrv.profiling import documents
from llamasrv.profiling.gate.rungs import SPIN_DOWN
from llamasrv.profiling.intervals import paired, spelled
from llamasrv.profiling.steps import step_times

DEPTH = 33
STEPS = 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    # Mapped, as llama-bench has it.
    with native.Model(resolve(arguments.model), mmap=True) as model:
        context = model.context(n_ctx=256, n_seq=1, own_kernels=False)
        loop, sampler = Loop(PROGRAM.compiled(), context), native.Sampler(model.vocab, temperature=0)

        def bench(tokens: int, repeats: int) -> float:
            sizes = f"-p 0 -n {tokens} -d {DEPTH} -r {repeats} -t {context.n_threads} -o json".split()
            run = subprocess.run([arguments.llama_bench, "-m", model.path, *sizes], check=True, capture_output=True)
            return float(statistics.median(json.loads(run.stdout)[0]["samples_ns"])) / tokens / 1e9

        def native_loop() -> float:
            _, seconds = loop.generate(range(DEPTH), STEPS + 1, sampler, 0, 0)
            return (seconds[-1] - seconds[0]) / STEPS

        entrants: dict[str, Callable[[], float]] = {
            "native loop": native_loop,
            f"llama-bench -n {STEPS}": lambda: bench(STEPS, 1),
            "profile step": lambda: statistics.median(islice(step_times(context, DEPTH, 1), STEPS)),
            "llama-bench -n 1": lambda: bench(1, STEPS),
        }
        times: dict[str, list[float]] = {name: [] for name in entrants}
        for _ in range(arguments.rounds):
            for name in random.sample([*entrants], len(entrants)):
                times[name].append(entrants[name]())
                time.sleep(SPIN_DOWN)
    names, rows = list(times), []
    for ours, theirs in zip(names[::2], names[1::2], strict=True):
        ratio = paired(times[ours], times[theirs]).fields()
        own_ms, their_ms = (1000 * statistics.median(times[name]) for name in (ours, theirs))
        rows.append([ours, own_ms, theirs, their_ms, ratio["ratio"], spelled(ratio["low"], ratio["high"])])
    print(documents.markdown_table(["ours", "ms", "against", "ms", "ratio", "interval"], rows), end="")


if __name__ == "__main__":
    main()
