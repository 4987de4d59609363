"""Options are declared once, as a `TypedDict` whose annotations hold each default, range and description."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, TypeVar, cast

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from llamasrv.errors import RequestError

T = TypeVar("T")

STRICT_KEYS = ConfigDict(extra="forbid", allow_inf_nan=False)
INT32_MAX = 2**31 - 1
_BRANCHES = ("str", "constrained-str", "int", "constrained-int", "float", "bool")


def split_commas(listed: Any) -> Any:
    return [item.strip() for item in listed.split(",")] if isinstance(listed, str) else listed


CommaList = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(split_commas)]


@cache
def adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def checked(kind: type[T], given: Mapping[str, Any]) -> T:
    """`given`, validated and with every default filled in. `None` means the default."""
    try:
        present = {name: value for name, value in given.items() if value is not None}
        return cast(T, adapter(cast(type, kind)).validate_python(present))
    except ValidationError as error:
        raise request_error(error.errors(), list(kind.__annotations__)) from None


def only(kind: type[T], given: Mapping[str, Any]) -> T:
    """The part of `given` that `kind` declares."""
    return cast(T, {name: value for name, value in given.items() if name in kind.__annotations__})


def request_error(problems: Sequence[Mapping[str, Any]], known: Sequence[str] = ()) -> RequestError:
    """The most telling of pydantic's complaints: for a union, the one from the branch that got furthest."""
    first = problems[0]["loc"][:1]
    problem = max((p for p in problems if p["loc"][:1] == first), key=lambda p: len(p["loc"]))
    # A union adds the name of each branch to the path, as in `list[str]`.
    path = [part for part in problem["loc"] if "[" not in str(part) and part not in _BRANCHES]
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")[:200]
    if problem["type"] == "extra_forbidden":
        hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(name, known, 1))
        return RequestError(f"{name!r} is not supported.{hint}", name)
    message = problem["msg"].removeprefix("Value error, ")
    return RequestError(f"{name}: {message}" if name else message, name or None)
