"""`llamasrv profile speculative`: measures the gain from speculative decoding."""

from __future__ import annotations

import argparse

from llamasrv.cli.flags import add_flags, given_options
from llamasrv.cli.profile import model_and_options, present
from llamasrv.profiling.bench.speculative import SpeculativeOptions, markdown, speculative


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, SpeculativeOptions)


def run(arguments: argparse.Namespace) -> None:
    model, options = model_and_options(arguments)
    document = speculative(model, out=arguments.out, **options, **given_options(arguments, SpeculativeOptions))
    present(arguments, document, lambda document: print(markdown(document), end=""))
