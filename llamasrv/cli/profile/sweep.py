"""`llamasrv profile sweep`: searches for the fastest settings."""

from __future__ import annotations

import argparse

from llamasrv.cli.flags import add_flags, given_options
from llamasrv.cli.profile import model_and_options, present
from llamasrv.profiling.bench.sweep import SweepOptions, show, sweep


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, SweepOptions)


def run(arguments: argparse.Namespace) -> None:
    model, options = model_and_options(arguments)
    document = sweep(model, out=arguments.out, **options, **given_options(arguments, SweepOptions))
    present(arguments, document, show)
