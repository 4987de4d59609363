"""Validates a parsed body against its `TypedDict`, and takes out the fields that it does not declare."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic_core import SchemaValidator, ValidationError, core_schema, to_json

from llamasrv._options import adapter, request_error
from llamasrv.errors import RequestError

# Choosing the most useful validation error builds a dictionary for each one.
_MAX_ERRORS = 50_000
# More than the response's header can list.
MAX_UNKNOWN = 512

UnknownFields = dict[str, tuple[str, ...]]
"""The path of each unknown field, such as `tools[].color`, and the names that its object does declare."""


@dataclass(frozen=True)
class _Unknown:
    """Stands for the value of an unknown field, from validation until it is removed."""

    known: tuple[str, ...]
    is_null: bool


def validate(present: dict[str, Any], kind: type, *, strict: bool) -> tuple[dict[str, Any], UnknownFields]:
    """Return the valid fields of `present`, without defaults, and the unknown ones. Those are an error if `strict`."""
    unknown: UnknownFields = {}
    try:
        # This validator goes first: a clean body needs no search, and a union keeps the branch with all its fields.
        body = _strict_validator(kind).validate_python(present)
    except ValidationError as error:
        if strict or not _may_have_unknown(error):
            raise _request_error(error, present, kind) from None
        body = None
    if body is None:
        try:
            body = _lenient_validator(kind).validate_python(present)
        except ValidationError as error:
            raise _request_error(error, present, kind) from None
        _remove_unknown(body, "", unknown)
    return {name: value for name, value in body.items() if name in present}, unknown


def _may_have_unknown(error: ValidationError) -> bool:
    if error.error_count() > _MAX_ERRORS:
        return True
    return any(problem["type"] == "extra_forbidden" for problem in error.errors(include_url=False))


def _request_error(error: ValidationError, present: dict[str, Any], kind: type) -> RequestError:
    if error.error_count() <= _MAX_ERRORS:
        return request_error(error.errors(), list(kind.__annotations__))
    largest = max(present, key=lambda name: len(to_json(present[name])))[:200]
    return RequestError(f"Thousands of values have the wrong name or type: check {largest!r}.", largest)


def _remove_unknown(value: dict[Any, Any] | list[Any], path: str, found: UnknownFields) -> None:
    """Remove each `_Unknown` in `value`, at any depth, and add it to `found` unless it was null."""
    if isinstance(value, list):
        for item in value:
            if item and isinstance(item, dict | list):
                _remove_unknown(item, f"{path}[]", found)
        return
    for name, item in list(value.items()):
        if isinstance(item, _Unknown):
            del value[name]
            if not item.is_null and len(found) < MAX_UNKNOWN:
                found[f"{path}.{name}" if path else name] = item.known
        elif item and isinstance(item, dict | list):
            # The path is cut, because the keys of a free-form object are the client's, and may be long.
            _remove_unknown(item, (f"{path}.{name}" if path else name)[:200], found)


@cache
def _strict_validator(kind: type) -> SchemaValidator:
    return SchemaValidator(_adapted(adapter(kind).core_schema, marks_unknown=False))


@cache
def _lenient_validator(kind: type) -> SchemaValidator:
    return SchemaValidator(_adapted(adapter(kind).core_schema, marks_unknown=True))


def _adapted(schema: Any, *, marks_unknown: bool) -> Any:
    """Return a copy of `schema` whose lists stop at the first invalid item, and that may mark unknown fields.

    Without the first, each branch of a union would record an error for every token of a prompt.
    """
    if isinstance(schema, list):
        return [_adapted(item, marks_unknown=marks_unknown) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {key: _adapted(value, marks_unknown=marks_unknown) for key, value in schema.items()}
    if schema.get("type") == "list":
        copy["fail_fast"] = True
    elif marks_unknown and schema.get("type") == "typed-dict" and _forbids_unknown(schema):
        marks = [_Unknown(tuple(schema["fields"]), is_null) for is_null in (False, True)]
        mark = core_schema.no_info_plain_validator_function(lambda value: marks[value is None])
        copy |= {"extra_behavior": "allow", "extras_schema": mark}
    return copy


def _forbids_unknown(schema: dict[str, Any]) -> bool:
    return bool((schema.get("extra_behavior") or schema.get("config", {}).get("extra_fields_behavior")) == "forbid")
