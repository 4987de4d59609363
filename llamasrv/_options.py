"""Validates options. Each set is declared once, as a `TypedDict` annotated with defaults, ranges and descriptions."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from difflib import SequenceMatcher, get_close_matches
from functools import cache
from typing import Annotated, Any, TypeVar, cast

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from llamasrv.errors import RequestError

T = TypeVar("T")

STRICT_KEYS = ConfigDict(extra="forbid", allow_inf_nan=False)
INT32_MAX = 2**31 - 1
_UNION_BRANCH_NAMES = ("str", "constrained-str", "int", "constrained-int", "float", "bool")
_MIN_LIKENESS, _MIN_WORD_LIKENESS = 0.82, 0.7
# For an option of ours, what OpenAI, Transformers, vLLM, Ollama and llama.cpp call it.
_SYNONYMS = {
    "output": "response_format format json_schema schema grammar guided_json response_model",
    "max_tokens": "max_new_tokens max_completion_tokens max_output_tokens max_length n_predict num_predict",
    "temperature": "temp",
    "repeat_penalty": "repetition_penalty",
    "stop": "stop_sequences stop_strings",
    "tools": "functions",
    "system": "system_prompt system_message instructions",
    "system_prompt": "system",
    "reasoning_effort": "think thinking enable_thinking",
    "n_ctx": "ctx_size num_ctx context_length context_size",
    "n_gpu_layers": "ngl gpu_layers num_gpu",
    "n_threads": "threads num_thread",
    "n_parallel": "parallel max_num_seqs",
}


@with_config(STRICT_KEYS)
class StrictDict(TypedDict):
    """The base of a `TypedDict` that refuses unknown keys, infinity and NaN, in itself and in those nested in it."""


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


def checked(kind: type[T], given: Mapping[str, Any], also_known: Sequence[str] = ()) -> T:
    """Validate `given` as the options `kind`, and fill in every default. `None` means the default.

    `also_known` are the caller's other parameters, to be suggested for an unknown name too.
    """
    try:
        present = {name: value for name, value in given.items() if value is not None}
        return cast(T, adapter(cast(type, kind)).validate_python(present))
    except ValidationError as error:
        raise request_error(error.errors(), [*kind.__annotations__, *also_known]) from None


def checked_given(kind: type, table: Mapping[str, Any]) -> dict[str, Any]:
    """As `checked`, but return only the options that `table` gives."""
    options: dict[str, Any] = checked(kind, table)
    return {name: options[name] for name, value in table.items() if value is not None}


def only(kind: type[T], given: Mapping[str, Any]) -> T:
    """Return the items of `given` that `kind` declares, without validating them."""
    return cast(T, {name: value for name, value in given.items() if name in kind.__annotations__})


def nearest(name: str, known: Collection[str]) -> str | None:
    """Return the name in `known` that `name` is a misspelling of, or that does its job here, if there is one."""
    plain = name.lower().replace("-", "_")
    if synonyms := [ours for ours, theirs in _SYNONYMS.items() if plain in theirs.split() and ours in known]:
        return synonyms[0]
    spelled = {one.lower().replace("-", "_"): one for one in known}
    # Two swapped letters cost a short name too much of its likeness.
    swapped = (plain[:at] + plain[at + 1] + plain[at] + plain[at + 2 :] for at in range(min(len(plain), 64) - 1))
    found = [one for one in swapped if one in spelled] or [
        one for one in get_close_matches(plain, spelled, 3, _MIN_LIKENESS) if _differs_in_spelling(plain, one)
    ]
    return spelled[found[0]] if found else None


def _differs_in_spelling(first: str, second: str) -> bool:
    """Return whether two names are alike even without the words that they share, which may be most of both."""
    shared = set(first.split("_")) & set(second.split("_"))
    a, b = ("".join(word for word in name.split("_") if word not in shared) for name in (first, second))
    return not (a and b) or SequenceMatcher(None, a, b).ratio() >= _MIN_WORD_LIKENESS


def did_you_mean(name: str, known: Collection[str]) -> str:
    """Return a sentence that suggests `nearest`, after a space, or else nothing."""
    return f" Did you mean {found!r}?" if (found := nearest(name, known)) else ""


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
        return RequestError(f"{name!r} is not supported.{did_you_mean(name, known)}", name)
    message = problem["msg"].removeprefix("Value error, ")
    return RequestError(f"{name}: {message}" if name else message, name or None)
