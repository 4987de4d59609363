"""The `llamasrv` command."""

from __future__ import annotations

import argparse
import codecs
import gc
import io
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from itertools import zip_longest
from types import ModuleType

from llamasrv import __version__
from llamasrv.cli.spellings.llama_server_flags import FLAGS
from llamasrv.errors import LlamasrvError

# Each is a module here, with `configure(parser)` and `run(arguments)`. Only the one in use is imported.
COMMANDS = {
    "serve": "Serve a model over HTTP, as OpenAI's API does.",
    "chat": "Chat with a model in the terminal, or answer one prompt.",
    "pull": "Download, convert or update a model, and print the path of its GGUF.",
    "list": "List the models on this machine, with their sizes and where they fit.",
    "show": "Describe a model.",
    "rm": "Delete a downloaded model.",
    "cache": "Show or clear the prompts that are kept on disk.",
    "ps": "List the models that a running server has loaded.",
    "batch": "Answer a file of requests in OpenAI's batch format.",
    "profile": "Measure where time goes, and compare with native llama.cpp.",
    "doctor": "Find the usual causes of slowness, and give each one's fix.",
    "install-backend": "Install the build of llama.cpp that suits this machine's GPU.",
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
        subparser.set_defaults(parser=subparser)
        if name in commands:
            _module(name).configure(subparser)
    return parser


def _module(command: str) -> ModuleType:
    # A module named list would hide the built-in in this package.
    name = "list_models" if command == "list" else command.replace("-", "_")
    return import_module(f"llamasrv.cli.{name}")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse a command line. Positional arguments may stand anywhere, and `profile` takes a program after `--`."""
    end = argv.index("--") if "--" in argv else len(argv)
    # This imports the command. Collections would find no garbage there, and take an eighth of the time.
    gc.disable()
    try:
        parser = build_parser(argv[:1])
    finally:
        gc.enable()
    words = list(_respelled(parser, argv[:end]))
    arguments, unknown = parser.parse_known_args(words)
    # A value may be joined to its flag, so -mg would pass for the model "g".
    unknown += [word for word in words if word in FLAGS and not _knows(arguments.parser, word)]
    rest = list(argv[end + 1 :])
    if "program" in arguments:
        arguments.program, rest = rest, []
    flags = [word for word in unknown if re.fullmatch(r"--?[^\W\d][\w-]*(=.*)?", word)]
    if flags or ((unknown or rest) and "words" not in arguments):
        from llamasrv._options import nearest

        name = [*flags, *unknown, *rest][0].partition("=")[0]
        known = [flag.lstrip("-").replace("-", "_") for flag in _flags(arguments.parser)]
        hint = f" Did you mean --{found.replace('_', '-')}?" if (found := nearest(name.lstrip("-"), known)) else ""
        arguments.parser.error(f"unrecognized argument: {name}.{hint}")
    if "words" in arguments:
        arguments.words = [*arguments.words, *unknown, *rest]
    return arguments


def _respelled(parser: argparse.ArgumentParser, words: Sequence[str]) -> Iterator[str]:
    """Yield `words`, with two of llama-server's habits undone: underscores in flags, and `--draft` with a length."""
    for word, following in zip_longest(words, words[1:], fillvalue=""):
        spelling = "--draft-max" if word == "--draft" and following.isdecimal() else word.replace("_", "-")
        is_ours = spelling != "--draft-max" and _knows(parser, word)
        yield spelling if spelling in FLAGS and not is_ours and _knows(parser, spelling) else word


def _knows(parser: argparse.ArgumentParser, flag: str) -> bool:
    """Return whether the parser, or one of its commands, has exactly this flag."""
    return any(
        flag in action.option_strings
        or (isinstance(action.choices, dict) and any(_knows(command, flag) for command in action.choices.values()))
        for action in parser._actions  # noqa: SLF001 - argparse has no public list of its flags
    )


def _flags(parser: argparse.ArgumentParser) -> list[str]:
    return re.findall(r"(?m)^ +(--[\w-]+)", parser.format_help())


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
        arguments = parse(argv)
        return int(_module(arguments.command).run(arguments) or 0)
    except (LlamasrvError, OSError) as error:
        print(f"llamasrv: {error}", file=sys.stderr)
        return EXIT_USAGE
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
