"""`llamasrv profile ops`: times each ggml operation."""

from __future__ import annotations

import argparse
from typing import Any

from llamasrv._options import only
from llamasrv.api.options import LLMOptions
from llamasrv.cli.flags import add_flags
from llamasrv.cli.profile import model_and_options, present
from llamasrv.profiling.bench.ops import OpsOptions, PassOptions, ops
from llamasrv.profiling.documents import Document, cell_text, print_table
from llamasrv.recording.provenance import describe

MAX_ROWS = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(without=LLMOptions.__annotations__.keys() - OpsOptions.__annotations__.keys())
    add_flags(parser, PassOptions)


def run(arguments: argparse.Namespace) -> None:
    model, given = model_and_options(arguments)
    options: Any = {**given, **only(PassOptions, vars(arguments))}
    present(arguments, ops(model, out=arguments.out, **options), show)


def show(document: Document) -> None:
    print(cell_text(describe(document["provenance"])))
    keys = "op_name", "m", "n", "k", "quant_type", "kernel_source", "calls"
    for cost in document["observing"]:
        slowest = [row for row in document["summary"] if row["phase"] == cost["phase"]][:MAX_ROWS]
        rows = [(*(row[key] for key in keys), f"{row['ms']:.3f}", f"{row['share']:.1%}") for row in slowest]
        print()
        print_table((cost["phase"], "m", "n", "k", "type", "kernel", "calls", "ms", "share"), rows)
        print(
            f"Observing changes the pass by {cost['cost']:+.0%}, from {cost['plain_ms']:.2f} to "
            f"{cost['observed_ms']:.2f} ms. The operations add up to {cost['operations_ms']:.2f} ms."
        )
