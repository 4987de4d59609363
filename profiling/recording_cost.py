"""Prints what recording a trace costs, as a share of decode time. Usage: python profiling/recording_cost.py [MODEL]

Runs with and without it differ by far less than their noise, so this times the recorder's own code where it runs:
on the engine's thread, on the reader's and on its own. The timers' cost is included.
"""

from __future__ import annotations

import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from time import thread_time_ns
from typing import Any

from llamasrv import LLM
from llamasrv.profiling.recording import Recorder, load, record

TOKENS = 1000
spent: Counter[str] = Counter()


def timed(method: Callable[..., None]) -> Callable[..., None]:
    def call(*arguments: Any) -> None:
        start = thread_time_ns()
        method(*arguments)
        spent[method.__name__] += thread_time_ns() - start

    return call


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    for name in ("step", "read", "_flush"):
        setattr(Recorder, name, timed(getattr(Recorder, name)))
    with LLM(model, draft="none") as llm, tempfile.TemporaryDirectory() as folder:
        with record(llm, Path(folder)):
            list(llm.stream_complete("Once upon a time", max_tokens=TOKENS, ignore_eos=True))
        decode_ns = 1e9 * sum(step.decode for step in load(Path(folder)).steps[1:])
    parts = ", ".join(f"{name} {ns / TOKENS / 1000:.1f}" for name, ns in spent.items())
    print(f"{spent.total() / TOKENS / 1000:.1f} µs of CPU a token ({parts}): {spent.total() / decode_ns:.2%} of decode")


if __name__ == "__main__":
    main(*sys.argv[1:])
