"""Makes flags and `LLAMASRV_*` variables of the options that a `TypedDict` declares."""

from __future__ import annotations

import argparse
from collections.abc import Container
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

from pydantic import create_model
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, SettingsConfigDict

from llamasrv.errors import RequestError
from llamasrv.native._options import checked, only

T = TypeVar("T")


class _Environment(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="LLAMASRV_", env_ignore_empty=True, protected_namespaces=())


class _Joined(argparse.Action):
    """A repeated flag says the same as one whose values are joined by commas."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, f"{getattr(namespace, self.dest)},{values}" if self.dest in namespace else values)


def _action(annotation: Any) -> type[argparse.Action] | str:
    if get_origin(annotation) is dict:
        return _Joined
    return "append" if {str, list[str]} <= set(get_args(annotation)) else "store"


def add_flags(parser: argparse._ActionsContainer, kind: type, *, without: Container[str] = ()) -> None:
    for name, hint in get_type_hints(kind, include_extras=True).items():
        if name in without:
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
    """The options that a flag or else a variable sets, checked. The others keep their defaults by being absent."""
    text: Any = Annotated[str | None, FieldInfo(default=None)]
    variables = create_model("Variables", __base__=_Environment, **dict.fromkeys(kind.__annotations__, text))
    flags: Any = only(kind, vars(arguments))
    given = variables().model_dump(exclude_none=True) | flags
    try:
        options: Any = checked(kind, given)
    except RequestError as error:
        name = (error.param or "").partition("[")[0]
        source = f"--{name.replace('_', '-')}" if name in flags else f"LLAMASRV_{name.upper()}"
        raise RequestError(str(error).replace(name, source, 1), name) from None
    return only(kind, {name: options[name] for name in given})
