"""The `llamasrv` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from llamasrv import __version__
from llamasrv.errors import LlamasrvError

# Each is a module here, with `configure(parser)` and `run(arguments)`. Only the one in use is imported.
COMMANDS = {
    "serve": "Serve a model over HTTP, as OpenAI's API does.",
    "chat": "Chat with a model in the terminal.",
    "pull": "Download or convert a model, and print the path of its GGUF.",
    "profile": "Measure where time goes, and compare with native llama.cpp.",
    "doctor": "Find the usual causes of slowness, and give each one's fix.",
}
MISUSE = 2
INTERRUPTED = 130


def build_parser(commands: Sequence[str] = tuple(COMMANDS)) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("llamasrv", description="llama.cpp for Python, at native speed or better.")
    parser.add_argument("--version", action="version", version=f"llamasrv {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in commands:
            import_module(f"llamasrv.cli.{name}").configure(subparser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        arguments = build_parser(argv[:1]).parse_args(argv)
        return int(import_module(f"llamasrv.cli.{arguments.command}").run(arguments) or 0)
    except (LlamasrvError, OSError) as error:
        print(f"llamasrv: {error}", file=sys.stderr)
        return MISUSE
    except KeyboardInterrupt:
        return INTERRUPTED
