"""Parses, checks and formats the options that several profiling tools share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BeforeValidator

from llamasrv._options import checked, only
from llamasrv.api.options import LLMOptions
from llamasrv.errors import RequestError

T = TypeVar("T")

# No workload here names an adapter or sends an image, and none may find its prompt from an earlier run.
NEVER_USED = ("lora", "mmproj", "image_hosts", "cache_disk")


def separated_by(separator: str) -> BeforeValidator:
    """Return a validator for a list that may also be given as one value, or as the text of a flag."""

    def listed(given: Any) -> Any:
        if isinstance(given, str):
            return [item.strip() for item in given.split(separator)]
        return given if isinstance(given, list | tuple) else [given]

    return BeforeValidator(listed)


COMMAS = separated_by(",")
# A drafter's own parts are joined by commas.
SEMICOLONS = separated_by(";")


def refuse(given: Mapping[str, Any], names: Iterable[str], reason: str) -> None:
    """Raise a `RequestError` if any of the named options is set."""
    for name in names:
        if given.get(name) is not None:
            raise RequestError(f"{name} {reason}.", name)


def refuse_never_used(given: Mapping[str, Any]) -> None:
    refuse(
        given,
        NEVER_USED,
        "has no bearing on the profiler's workloads. Leave it out",
    )


def flag_text(value: Any) -> str:
    """Return the text that a flag takes to give its option this value."""
    if isinstance(value, Mapping):
        return ",".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def flags(options: Mapping[str, Any]) -> list[str]:
    """Return the command-line flags that set these options."""
    given = {name: value for name, value in options.items() if value not in (None, [], {})}
    return [f"--{name.replace('_', '-')}={flag_text(value)}" for name, value in given.items()]


def split(kind: type[T], given: Mapping[str, Any]) -> tuple[T, LLMOptions]:
    """Return a tool's own options, checked and with their defaults, and those for `LLM` that were given."""
    refuse_never_used(given)
    own = {name: value for name, value in given.items() if name in kind.__annotations__}
    rest = {name: value for name, value in given.items() if name not in own and value is not None}
    settings = {name: value for name, value in checked(LLMOptions, rest).items() if name in rest}
    return checked(kind, own), only(LLMOptions, settings)
