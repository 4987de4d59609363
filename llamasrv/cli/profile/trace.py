"""`llamasrv profile trace`: shows where each token's time goes."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from llamasrv._options import only
from llamasrv.cli.flags import add_flags
from llamasrv.cli.profile import model_and_options, present
from llamasrv.profiling.documents import Document, cell_text, print_table
from llamasrv.profiling.provenance import describe
from llamasrv.profiling.tracing.trace import trace
from llamasrv.profiling.workload import Workload, WorkloadOptions


def configure(parser: argparse.ArgumentParser) -> None:
    about = "Report on what `llamasrv serve --trace DIR` recorded, instead of running a workload."
    parser.add_argument("--recording", type=Path, metavar="DIR", help=about)
    add_flags(parser.add_argument_group("workload"), Workload)


def workload(arguments: argparse.Namespace, *, is_run: bool) -> dict[str, Any]:
    """Return the model and the options.

    Without `is_run`, environment variables are ignored, and flags are passed on so that the tool refuses them.
    """
    flags: Any = only(WorkloadOptions, vars(arguments))
    if not is_run:
        return {"model": getattr(arguments, "model", None), **flags}
    model, options = model_and_options(arguments)
    return {"model": model, **flags, **options}


def run(arguments: argparse.Namespace) -> None:
    options = workload(arguments, is_run=not arguments.recording)
    present(arguments, trace(recording=arguments.recording, out=arguments.out, **options), show)


def show(document: Document) -> None:
    print(cell_text(describe(document["provenance"])))
    print(f"{document['tokens']} tokens from {document['passes']} passes, for {document['requests']} request(s)\n")
    phases = [(row["phase"], row["ms"], f"{row['share']:.2%}") for row in document["phases"] if row["ms"]]
    idle = [("idle", document["idle_ms"], None)] if document["idle_ms"] else []
    print_table(("phase", "ms", "share"), [*phases, *idle, ("wall time", document["wall_ms"], None)])
    print()
    spreads = [(name, *spread.values()) for name, spread in document["latency_ms"].items() if spread]
    print_table(("latency, ms", "median", "p99", "max"), spreads)
    if ranges := document["by_position"]:
        print()
        columns = "position", "tokens", "per pass", "llama.cpp ms/token", "Python ms/token", "Python median"
        print_table(columns, map(_range, ranges))
    print(f"\n{document['growth']['summary']}")
    if device := document["device"]:
        print(cell_text(device["summary"]))
    if document["lost_steps"]:
        print(f"{document['lost_steps']} steps were lost to a slow disk. Their time is in the remainder or idle.")


def _range(row: Document) -> tuple[object, ...]:
    python = f"{row['python_ms']:.3f}", f"{row['python_median_ms']:.3f}"
    return f"{row['first']}-{row['last']}", row["tokens"], row["tokens_per_pass"], row["native_ms"], *python
