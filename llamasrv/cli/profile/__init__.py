"""`llamasrv profile`: the profiling and benchmarking commands.

A tool is a row in `benchmarks.py`, or a module here with `configure(parser)` and `run(arguments)`. `configure` may set
the default `without` to the options of `LLM` that the tool has no use for, or has a flag of its own for.
"""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from llamasrv._options import only
from llamasrv.api.options import LLMOptions, NamedModel
from llamasrv.cli.flags import add_flags, add_words, given_options, take_model
from llamasrv.models import DEFAULT_MODEL
from llamasrv.profiling import documents
from llamasrv.profiling.documents import Document
from llamasrv.profiling.options import NEVER_USED
from llamasrv.profiling.report import section_of

TOOLS = {
    "trace": "Say where each token's time goes.",
    "compare": "Compare with native llama.cpp, and fail on a regression.",
    "quality": "Score answers against llama-server's, and fail if they are worse.",
    "flame": "Record a flamegraph with Python and native frames.",
    "step": "Time one decode step at fixed KV depths and batch sizes.",
    "ops": "Time each ggml operation.",
    "sweep": "Search a grid of settings for the fastest.",
    "speculative": "Measure what each drafter gains on each task.",
}


def _module(tool: str) -> ModuleType:
    return import_module(f"{__name__}.{tool if tool in ('trace', 'flame', 'ops') else 'benchmarks'}")


class _ToolParser(argparse.ArgumentParser):
    """Imports its tool only when that is the one asked for."""

    def parse_known_args(self, *arguments: Any, **keywords: Any) -> Any:
        add_words(self)
        _module(self.get_default("tool")).configure(self)
        self.add_argument("--json", action="store_true", help="Print one JSON document instead of tables.")
        self.add_argument("--out", type=Path, metavar="DIR", help="Write the result's files into this folder.")
        add_flags(self.add_argument_group("model"), NamedModel, without=(*NEVER_USED, *self.get_default("without")))
        return super().parse_known_args(*arguments, **keywords)


def configure(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="tool", required=True, metavar="TOOL", parser_class=_ToolParser)
    for name, summary in TOOLS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(parser=subparser, tool=name, without=())


def run(arguments: argparse.Namespace) -> int:
    take_model(arguments)
    is_own_folder = arguments.out is None and not arguments.json
    if is_own_folder:
        arguments.out = Path(tempfile.mkdtemp(prefix=f"llamasrv-{arguments.tool}-"))
    try:
        status = int(_module(arguments.tool).run(arguments) or 0)
    except BaseException:
        if is_own_folder:
            shutil.rmtree(arguments.out)
        raise
    if arguments.out:
        _print_where(arguments.out.absolute(), arguments.tool)
    return status


def _print_where(folder: Path, tool: str) -> None:
    print(f"\nReport: {folder / 'report.html'}", file=sys.stderr)
    if tool == "flame":
        print(f"To zoom and search: {folder / 'flame.html'}", file=sys.stderr)


def add_program(parser: argparse.ArgumentParser) -> None:
    """Let a tool take a program to run, after `--`, as `program`."""
    parser.usage = "%(prog)s [MODEL] [options]\n       %(prog)s [options] -- python app.py"
    parser.set_defaults(program=[])


def model_and_options(arguments: argparse.Namespace, default: str = DEFAULT_MODEL) -> tuple[str, LLMOptions]:
    """Return the model, and those options of `LLM` that a flag or an environment variable sets."""
    given = given_options(arguments, NamedModel)
    without = {*NEVER_USED, *arguments.without}
    options = only(LLMOptions, {name: value for name, value in given.items() if name not in without})
    return given.get("model", default), options


def present(arguments: argparse.Namespace, document: Document, show: Callable[[Document], None] | None = None) -> None:
    """Print the document under `--json`, and otherwise its section, or what `show` prints."""
    if arguments.json:
        print(documents.dumps(document))
    elif show:
        show(document)
    else:
        section_of(document).show()
