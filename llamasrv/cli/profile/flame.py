"""`llamasrv profile flame`: records a flame graph."""

from __future__ import annotations

import argparse
from pathlib import Path

from llamasrv._options import only
from llamasrv.cli.flags import add_flags
from llamasrv.cli.profile import add_program, present
from llamasrv.cli.profile.trace import workload
from llamasrv.profiling.flamegraph.flame import PySpyOptions, flame
from llamasrv.profiling.workload import Workload


def configure(parser: argparse.ArgumentParser) -> None:
    add_program(parser)
    add_flags(parser, PySpyOptions)
    parser.add_argument("--recording", type=Path, metavar="DIR", help="Read an earlier --out instead of sampling.")
    parser.add_argument("--against", type=Path, metavar="DIR", help="Show the difference from this earlier --out.")
    add_flags(parser.add_argument_group("workload"), Workload)


def run(arguments: argparse.Namespace) -> None:
    options = workload(arguments, is_run=not (arguments.recording or arguments.program or "pid" in arguments))
    options.update(only(PySpyOptions, vars(arguments)))
    document = flame(
        command=arguments.program or None,
        recording=arguments.recording,
        against=arguments.against,
        out=arguments.out,
        **options,
    )
    present(arguments, document)
