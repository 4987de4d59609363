"""`llamasrv profile ops`: times each ggml operation."""

from __future__ import annotations

import argparse
from typing import Any

from llamasrv._options import only
from llamasrv.api.options import LLMOptions
from llamasrv.cli.flags import add_flags
from llamasrv.cli.profile import model_and_options, present
from llamasrv.profiling.bench.ops import OpsOptions, PassOptions, ops


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(without=LLMOptions.__annotations__.keys() - OpsOptions.__annotations__.keys())
    add_flags(parser, PassOptions)


def run(arguments: argparse.Namespace) -> None:
    model, given = model_and_options(arguments)
    options: Any = {**given, **only(PassOptions, vars(arguments))}
    present(arguments, ops(model, out=arguments.out, **options))
