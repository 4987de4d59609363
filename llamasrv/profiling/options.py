"""What the options of several tools have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BeforeValidator

from llamasrv.api.options import LLMOptions
from llamasrv.native._options import checked, only

T = TypeVar("T")


def separated_by(separator: str) -> BeforeValidator:
    """For a list that may also be given as one value, or as the text of a flag."""

    def listed(given: Any) -> Any:
        if isinstance(given, str):
            return [item.strip() for item in given.split(separator)]
        return given if isinstance(given, list | tuple) else [given]

    return BeforeValidator(listed)


COMMAS = separated_by(",")
# A drafter's own parts are joined by commas.
SEMICOLONS = separated_by(";")


def split(kind: type[T], given: Mapping[str, Any]) -> tuple[T, LLMOptions]:
    """A tool's own options, checked and with their defaults, and those for `LLM` as they were given."""
    own = {name: value for name, value in given.items() if name in kind.__annotations__}
    rest = {name: value for name, value in given.items() if name not in own and value is not None}
    settings = {name: value for name, value in checked(LLMOptions, rest).items() if name in rest}
    return checked(kind, own), only(LLMOptions, settings)
