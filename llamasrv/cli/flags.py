"""Derives command-line flags and `LLAMASRV_*` environment variables from the options of a `TypedDict`."""

from __future__ import annotations

import argparse
from collections.abc import Container
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

from pydantic import create_model
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, SettingsConfigDict

from llamasrv._options import as_text, checked, only
from llamasrv.errors import RequestError

T = TypeVar("T")

# Each of its keys is a flag of its own, where a command takes them.
_WITHOUT_FLAG = ("defaults",)


class _Environment(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="LLAMASRV_", env_ignore_empty=True, protected_namespaces=())


class _JoinWithCommas(argparse.Action):
    """Joins the values of a repeated flag with commas."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, f"{getattr(namespace, self.dest)},{values}" if self.dest in namespace else values)


def _action(annotation: Any) -> type[argparse.Action] | str:
    """Return the argparse action for an option's type. Flags for dicts and for lists of strings can be repeated."""
    if get_origin(annotation) is dict:
        return _JoinWithCommas
    return "append" if {str, list[str]} <= set(get_args(annotation)) else "store"


def add_flags(parser: argparse._ActionsContainer, kind: type, *, without: Container[str] = ()) -> None:
    """Add a flag for each option of `kind`, except those in `without`."""
    for name, hint in get_type_hints(kind, include_extras=True).items():
        if name in without or name in _WITHOUT_FLAG:
            continue
        field = FieldInfo.from_annotation(hint)
        default = f" Default: {field.default}." if field.default not in (None, "", [], {}) else ""
        is_switch = bool in (field.annotation, *get_args(field.annotation))
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            action=_action(field.annotation),
            default=argparse.SUPPRESS,
            help=((field.description or "") + default).replace("%", "%%"),
            nargs="?" if is_switch else None,
            const="true" if is_switch else None,
            metavar="true|false" if is_switch else name.rpartition("_")[2].upper(),
        )


def given_options(arguments: argparse.Namespace, kind: type[T]) -> T:
    """Return the validated options that a flag, or else a variable, sets. All others are left out."""
    text: Any = Annotated[str | None, FieldInfo(default=None)]
    names = [name for name in kind.__annotations__ if name not in _WITHOUT_FLAG]
    variables = create_model("Variables", __base__=_Environment, **dict.fromkeys(names, text))
    flags: Any = only(kind, vars(arguments))
    given = variables().model_dump(exclude_none=True) | flags
    if "{" in (given.get("chat_template") or ""):  # Otherwise it is a path, which must stay as the system gave it.
        given["chat_template"] = as_text(given["chat_template"])
    try:
        options: Any = checked(kind, given)
    except RequestError as error:
        name = (error.param or "").partition("[")[0]
        source = f"--{name.replace('_', '-')}" if name in flags else f"LLAMASRV_{name.upper()}"
        raise RequestError(str(error).replace(name, source, 1), name) from None
    return only(kind, {name: options[name] for name in given})
