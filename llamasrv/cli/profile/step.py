"""`llamasrv profile step`: times one decode step."""

from __future__ import annotations

import argparse

from llamasrv.cli.flags import add_flags, given_options
from llamasrv.cli.profile import model_and_options, present
from llamasrv.profiling.bench.step import UNUSED, StepOptions, show, step

WITHOUT = UNUSED


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, StepOptions)


def run(arguments: argparse.Namespace) -> None:
    model, options = model_and_options(arguments)
    document = step(model, out=arguments.out, **options, **given_options(arguments, StepOptions))
    present(arguments, document, show)
