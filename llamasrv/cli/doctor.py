"""`llamasrv doctor`: checks for the usual causes of a slow model."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Annotated

from pydantic import Field

from llamasrv.cli.flags import add_flags, add_words, given_options, take_model
from llamasrv.cli.profile import present
from llamasrv.cli.show import print_plan
from llamasrv.profiling.diagnosis import DoctorOptions, doctor
from llamasrv.profiling.documents import Document, cell_text


class _Options(DoctorOptions, total=False):
    model: Annotated[str | None, Field(default=None, description="A model, to see whether it fits.")]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Give it the flags or variables of your server. It exits with 1 if it finds a problem."
    parser.add_argument("--json", action="store_true", help="Print one JSON document instead of a list.")
    parser.add_argument("--out", type=Path, metavar="DIR", help="Write doctor.json into this folder.")
    add_words(parser)
    add_flags(parser, _Options)


def run(arguments: argparse.Namespace) -> int:
    take_model(arguments)
    document = doctor(out=arguments.out, **given_options(arguments, _Options))
    present(arguments, document, show)
    return int(document["problems"] > 0)


def show(document: Document) -> None:
    for finding in document["findings"]:
        status = finding["status"].upper() if finding["status"] == "problem" else finding["status"]
        print(f"{status:8} {finding['check']:13} {cell_text(finding['detail'])}")
        if finding["fix"]:
            print(f"{'':22} Fix: {cell_text(finding['fix'])}")
    if document["plan"]:
        print_plan(document["plan"])
