"""Validates options. Each set is declared once, as a `TypedDict` annotated with defaults, ranges and descriptions."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, TypeVar, cast

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from llamasrv.errors import RequestError

T = TypeVar("T")

STRICT_KEYS = ConfigDict(extra="forbid", allow_inf_nan=False)
INT32_MAX = 2**31 - 1
_UNION_BRANCH_NAMES = ("str", "constrained-str", "int", "constrained-int", "float", "bool")


def split_commas(listed: Any) -> Any:
    """Split a comma-separated string into a list. Other values are returned unchanged."""
    return [item.strip() for item in listed.split(",")] if isinstance(listed, str) else listed


def from_json(given: Any) -> Any:
    """Parse a string as JSON, which is how a flag gives a list or an object. Other values are returned unchanged."""
    try:
        return json.loads(as_text(given)) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None


def as_text(given: str, errors: str = "replace") -> str:
    """Return an argument, variable or file name as text. Bytes that the locale could not decode are read as UTF-8."""
    return given.encode(errors="surrogateescape").decode(errors=errors)


CommaList = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(split_commas)]


@cache
def adapter(kind: type) -> TypeAdapter[Any]:
    """Return the cached pydantic validator for `kind`."""
    return TypeAdapter(kind)


def checked(kind: type[T], given: Mapping[str, Any]) -> T:
    """Validate `given` as the options `kind`, and fill in every default. `None` means the default."""
    try:
        present = {name: value for name, value in given.items() if value is not None}
        return cast(T, adapter(cast(type, kind)).validate_python(present))
    except ValidationError as error:
        raise request_error(error.errors(), list(kind.__annotations__)) from None


def only(kind: type[T], given: Mapping[str, Any]) -> T:
    """Return the items of `given` that `kind` declares, without validating them."""
    return cast(T, {name: value for name, value in given.items() if name in kind.__annotations__})


def request_error(problems: Sequence[Mapping[str, Any]], known: Sequence[str] = ()) -> RequestError:
    """Convert pydantic's errors to a `RequestError` about the first invalid option.

    For a union, the error of the branch that got furthest is reported. `known` names are suggested for an unknown one.
    """
    first = problems[0]["loc"][:1]
    problem = max((p for p in problems if p["loc"][:1] == first), key=lambda p: len(p["loc"]))
    # A union adds the name of each branch to the path, as in `list[str]`.
    path = [part for part in problem["loc"] if "[" not in str(part) and part not in _UNION_BRANCH_NAMES]
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")[:200]
    if problem["type"] == "extra_forbidden":
        hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(name, known, 1))
        return RequestError(f"{name!r} is not supported.{hint}", name)
    message = problem["msg"].removeprefix("Value error, ")
    return RequestError(f"{name}: {message}" if name else message, name or None)
