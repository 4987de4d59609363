"""`llamasrv profile flame`: records a flame graph."""

from __future__ import annotations

import argparse
from pathlib import Path

from llamasrv._options import only
from llamasrv.cli.flags import add_flags
from llamasrv.cli.profile import add_program, present
from llamasrv.cli.profile.trace import workload
from llamasrv.profiling.documents import Document, cell_text, print_table
from llamasrv.profiling.flamegraph.flame import PySpyOptions, flame
from llamasrv.profiling.flamegraph.stacks import KINDS
from llamasrv.profiling.workload import Workload
from llamasrv.recording.provenance import describe

MAX_NAME = 70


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
    present(arguments, document, show)


def show(document: Document) -> None:
    if document["provenance"]:
        print(cell_text(describe(document["provenance"])))
    print(f"{document['samples']} samples, at {document['rate']} a second\n")
    threads = [("all work", document["shares"]), *document["threads"].items()]
    print_table(("thread", *KINDS), [(name, *(f"{shares[kind]:.1%}" for kind in KINDS)) for name, shares in threads])
    print()
    if difference := document["difference"]:
        rows = [
            (row["name"][:MAX_NAME], f"{row['before']:.1%}", f"{row['after']:.1%}", f"{row['change']:+.1%}")
            for row in difference["shares"] + difference["functions"]
        ]
        print_table(("share of", "before", "after", "change"), rows)
    else:
        functions = [(row["name"][:MAX_NAME], f"{row['share']:.1%}") for row in document["functions"]]
        print_table(("innermost function", "share"), functions)
