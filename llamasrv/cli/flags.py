"""Derives command-line flags and `LLAMASRV_*` environment variables from the options of a `TypedDict`."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Container
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from pydantic.fields import FieldInfo

from llamasrv._options import as_text, checked, only
from llamasrv.cli.spellings.llama_server_flags import FLAGS, Same
from llamasrv.errors import RequestError

T = TypeVar("T")

# Each of its keys is a flag of its own, where a command takes them.
_WITHOUT_FLAG = ("defaults",)
MODEL_HELP = "A GGUF file, a folder or a Hub repository, as org/repo or org/repo:Q4_K_M."
# Parsed arguments have this attribute if an option was given under llama-server's name for it.
SPELLED = "is_spelled_as_llama_server"


class _Value(argparse.Action):
    """Stores a value. Under one of llama-server's flags, that program's special values are translated first."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if option_string in _aliases(self.dest):
            setattr(namespace, SPELLED, True)
        if option_string in FLAGS and isinstance(rule := FLAGS[option_string].rule, Same):
            values = rule.special.get(values, values)
        if values is not None:
            setattr(namespace, self.dest, self.combined(getattr(namespace, self.dest, None), values))

    def combined(self, earlier: Any, value: str) -> Any:
        """Return the option's value, given what it was before this flag."""
        return value


class _Append(_Value):
    def combined(self, earlier: Any, value: str) -> Any:
        return [*(earlier or ()), value]


class _JoinWithCommas(_Value):
    def combined(self, earlier: Any, value: str) -> Any:
        return value if earlier is None else f"{earlier},{value}"


class _Switch(_Value):
    """Takes true or false, or nothing. A path or a prompt after it is a positional argument."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if "words" in namespace and re.search(r"[/\\.:\s]", values):
            namespace.words, values = [*namespace.words, values], self.const
        super().__call__(parser, namespace, values, option_string)


@cache
def _aliases(option: str) -> list[str]:
    """Return llama-server's flags for an option, but for the one that is llamasrv's too."""
    same = (spelling for spelling, (_, rule) in FLAGS.items() if isinstance(rule, Same) and rule.option == option)
    return [spelling for spelling in same if spelling != f"--{option.replace('_', '-')}"]


@cache
def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


def _action(annotation: Any) -> type[argparse.Action]:
    """Return the argparse action for an option's type. Flags for dicts and for lists of strings can be repeated."""
    if get_origin(annotation) is dict:
        return _JoinWithCommas
    return _Append if {str, list[str]} <= set(get_args(annotation)) else _Value


def add_flags(parser: argparse._ActionsContainer, kind: type, *, without: Container[str] = ()) -> None:
    """Add a flag for each option of `kind`, except those in `without`, with llama-server's flags for the same."""
    for name, hint in _hints(kind).items():
        if name in without or name in _WITHOUT_FLAG:
            continue
        field = FieldInfo.from_annotation(hint)
        default = f" Default: {field.default}." if field.default not in (None, "", [], {}) else ""
        aliases = _aliases(name)
        also = f" Also {min(aliases, key=len)}." if aliases else ""
        is_switch = bool in (field.annotation, *get_args(field.annotation))
        settings: dict[str, Any] = {"dest": name, "action": _action(field.annotation), "default": argparse.SUPPRESS}
        switch: dict[str, Any] = {"action": _Switch, "nargs": "?", "const": "true"} if is_switch else {}
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            **settings | switch,
            help=((field.description or "") + default + also).replace("%", "%%"),
            metavar="true|false" if is_switch else name.rpartition("_")[2].upper(),
        )
        for alias in aliases:
            with suppress(argparse.ArgumentError):  # The command has a flag of its own by that name.
                parser.add_argument(alias, **settings | switch, help=argparse.SUPPRESS)


def add_words(parser: argparse.ArgumentParser, usage: str = "[MODEL]", about: str = MODEL_HELP) -> None:
    """Let a command take positional arguments, as `words`. `main` adds those that come after a flag."""
    parser.usage = f"%(prog)s {usage} [options]"
    parser.add_argument("words", nargs="*", action="extend", default=[], metavar=usage, help=about)


def take_model(arguments: argparse.Namespace) -> None:
    """Treat the one positional argument, if there is one, as `--model`."""
    given = [*arguments.words, *([arguments.model] if "model" in arguments else [])]
    if len(given) > 1:
        raise RequestError(f"Give one model, not {' and '.join(given)}.", "model")
    if given:
        arguments.model, arguments.words = given[0], []


def given_options(arguments: argparse.Namespace, kind: type[T]) -> T:
    """Return the validated options that a flag, or else a variable, sets. All others are left out."""
    names = [name for name in kind.__annotations__ if name not in _WITHOUT_FLAG]
    environment = {name.upper(): value for name, value in os.environ.items()}
    variables = {name: value for name in names if (value := environment.get(f"LLAMASRV_{name.upper()}"))}
    flags: Any = only(kind, vars(arguments))
    given = variables | flags
    if "{" in (given.get("chat_template") or ""):  # Otherwise it is a path, which must stay as the system gave it.
        given["chat_template"] = as_text(given["chat_template"])
    try:
        options: Any = checked(kind, given)
    except RequestError as error:
        name = (error.param or "").partition("[")[0]
        source = f"--{name.replace('_', '-')}" if name in flags else f"LLAMASRV_{name.upper()}"
        raise RequestError(str(error).replace(name, source, 1), name) from None
    return only(kind, {name: options[name] for name in given})
