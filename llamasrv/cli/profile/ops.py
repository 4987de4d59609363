"""`llamasrv profile ops`."""

from __future__ import annotations

import argparse
from typing import Any

from llamasrv.api.options import LLMOptions
from llamasrv.cli.flags import add_flags
from llamasrv.cli.profile import model_and_options, present
from llamasrv.native._options import only
from llamasrv.profiling.documents import Document, cell_text, print_table
from llamasrv.profiling.operations import OpsOptions, Passes, ops
from llamasrv.profiling.provenance import describe

WITHOUT = LLMOptions.__annotations__.keys() - OpsOptions.__annotations__.keys()
MOST_ROWS = 10


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Passes)


def run(arguments: argparse.Namespace) -> None:
    model, given = model_and_options(arguments)
    options: Any = {**given, **only(Passes, vars(arguments))}
    present(arguments, ops(model, out=arguments.out, **options), show)


def show(document: Document) -> None:
    print(cell_text(describe(document["provenance"])))
    keys = "op_name", "m", "n", "k", "quant_type", "kernel_source", "calls"
    for cost in document["observing"]:
        dearest = [row for row in document["summary"] if row["phase"] == cost["phase"]][:MOST_ROWS]
        rows = [(*(row[key] for key in keys), f"{row['ms']:.3f}", f"{row['share']:.1%}") for row in dearest]
        print()
        print_table((cost["phase"], "m", "n", "k", "type", "kernel", "calls", "ms", "share"), rows)
        print(
            f"Observing changes the pass by {cost['cost']:+.0%}, from {cost['plain_ms']:.2f} to "
            f"{cost['observed_ms']:.2f} ms. The operations add up to {cost['operations_ms']:.2f} ms."
        )
