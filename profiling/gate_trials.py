"""Put the regression gate to the test: run it on llamasrv as it is, and with a slowdown injected, and count.

Other flags go to `llamasrv profile compare`. Trials already in the log count, so a broken-off experiment resumes.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from llamasrv.profiling import documents

# Python imports this at the start of every process, so the product needs no switch for it.
SLOWDOWN = """
from time import perf_counter

from llamasrv.engine.worker import Engine

start_engine = Engine.__init__


def dawdle(step):
    until = perf_counter() + {share} * (step.end - step.start)
    while perf_counter() < until:
        pass


def start_slow_engine(engine, *arguments, **keywords):
    start_engine(engine, *arguments, **keywords)
    engine._observers = [*engine._observers, dawdle]


Engine.__init__ = start_slow_engine
"""


def trial(slowdown: float, flags: list[str]) -> dict[str, Any]:
    """One run of the command, with every step of the engine made `slowdown` percent longer."""
    with tempfile.TemporaryDirectory() as folder:
        if slowdown:
            Path(folder, "sitecustomize.py").write_text(SLOWDOWN.format(share=slowdown / 100))
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-m", "llamasrv", "profile", "compare", "--json", *flags]
        start = time.monotonic()
        run = subprocess.run(command, stdout=subprocess.PIPE, env={**os.environ, "PYTHONPATH": path}, check=False)
        seconds = time.monotonic() - start
    if not run.stdout:
        sys.exit(f"The gate failed with status {run.returncode}.")
    result = json.loads(run.stdout)
    facts = {name: result[name] for name in ("verdict", "rows", "provenance")}
    return documents.new("gate-trial", slowdown=slowdown, flags=flags, status=run.returncode, seconds=seconds, **facts)


def counts(trials: list[dict[str, Any]]) -> str:
    rows = []
    for slowdown in sorted({one["slowdown"] for one in trials}):
        group = [one for one in trials if one["slowdown"] == slowdown]
        verdicts, seconds = Counter(one["verdict"] for one in group), [one["seconds"] for one in group]
        tally = [verdicts[name] for name in ("pass", "regression", "undecided")]
        rows.append([f"{slowdown:g}%", len(group), *tally, round(statistics.median(seconds)), round(max(seconds))])
    return documents.markdown_table(
        ["slowdown", "runs", "pass", "regression", "undecided", "median s", "longest s"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--runs", type=int, default=20, help="Of each kind. Default: %(default)s.")
    parser.add_argument("--slowdown", type=float, default=10, help="In percent. Default: %(default)s.")
    parser.add_argument("--log", type=Path, default=Path("out/gate-trials.jsonl"), help="Default: %(default)s.")
    arguments, flags = parser.parse_known_args()
    log = arguments.log
    log.parent.mkdir(parents=True, exist_ok=True)
    lines = log.read_bytes().splitlines() if log.exists() else []
    logged = [documents.parse(line, f"A line of {log}", "gate-trial") for line in lines if line.strip()]
    trials = [one for one in logged if one["flags"] == flags]
    for number in range(1, arguments.runs + 1):
        for slowdown in (0, arguments.slowdown):
            if sum(one["slowdown"] == slowdown for one in trials) < number:
                trials.append(one := trial(slowdown, flags))
                with log.open("a") as file:
                    print(json.dumps(one), file=file)
                print(f"{number}: {slowdown:g}% slower: {one['verdict']} in {one['seconds']:.0f} s", file=sys.stderr)
    print(counts(trials), end="")


if __name__ == "__main__":
    main()
