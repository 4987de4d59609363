"""The `llamasrv` command."""

from __future__ import annotations

import argparse
import codecs
import io
import sys
from collections.abc import Sequence
from contextlib import suppress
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
EXIT_USAGE = 2
EXIT_INTERRUPTED = 130


def build_parser(commands: Sequence[str] = tuple(COMMANDS)) -> argparse.ArgumentParser:
    """Return the parser. Only `commands` get their flags, as that imports their modules."""
    parser = argparse.ArgumentParser("llamasrv", description="llama.cpp for Python, at native speed or better.")
    parser.add_argument("--version", action="version", version=f"llamasrv {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in commands:
            import_module(f"llamasrv.cli.{name}").configure(subparser)
    return parser


def _configure_streams() -> None:
    """Let no character fail on standard input or output. An ASCII locale usually means none, so UTF-8 is assumed."""
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            is_utf8 = codecs.lookup(stream.encoding).name in ("ascii", "utf-8")
            # A printed path keeps its bytes, so that a script can open it.
            errors = "surrogateescape" if is_utf8 and stream is sys.stdout else "replace"
            with suppress(io.UnsupportedOperation):  # A program that calls `main` may have read from it already.
                stream.reconfigure(encoding="utf-8" if is_utf8 else None, errors=errors)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    _configure_streams()
    try:
        arguments = build_parser(argv[:1]).parse_args(argv)
        return int(import_module(f"llamasrv.cli.{arguments.command}").run(arguments) or 0)
    except (LlamasrvError, OSError) as error:
        print(f"llamasrv: {error}", file=sys.stderr)
        return EXIT_USAGE
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
