"""`llamasrv profile compare`: runs the regression gate."""

from __future__ import annotations

import argparse

from llamasrv.cli.flags import add_flags, given_options
from llamasrv.cli.profile import model_and_options, present
from llamasrv.profiling.gate import GATE_MODEL, GateOptions, compare, summary

WITHOUT = ("draft", "rpc")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits with 0 within the budget, 1 for a regression, 2 for misuse, 3 if noise leaves it open. "
        f"The default model here is {GATE_MODEL}."
    )
    add_flags(parser, GateOptions)


def run(arguments: argparse.Namespace) -> int:
    model, options = model_and_options(arguments, GATE_MODEL)
    document = compare(model, out=arguments.out, **options, **given_options(arguments, GateOptions))
    present(arguments, document, summary.show)
    return summary.EXIT_CODES[document["verdict"]]
