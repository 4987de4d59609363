"""`llamasrv profile quality`: scores answers against a reference server."""

from __future__ import annotations

import argparse

from llamasrv.cli.flags import add_flags, given_options
from llamasrv.cli.profile import model_and_options, present
from llamasrv.profiling.accuracy import summary
from llamasrv.profiling.accuracy.quality import QualityOptions, quality

WITHOUT = ("rpc",)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if any kind of task is worse than on the reference beyond noise, and 2 for misuse."
    add_flags(parser, QualityOptions)


def run(arguments: argparse.Namespace) -> int:
    model, options = model_and_options(arguments)
    document = quality(model, out=arguments.out, **options, **given_options(arguments, QualityOptions))
    present(arguments, document, summary.show)
    return summary.EXIT_CODES[document["verdict"]]
