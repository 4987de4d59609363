"""Reads a request's JSON body against the `TypedDict` that also documents it."""

from __future__ import annotations

from functools import cache
from typing import Any, TypeVar, cast

from fastapi import HTTPException, Request
from pydantic_core import SchemaValidator, ValidationError, from_json, to_json

from llamasrv.errors import RequestError
from llamasrv.native._options import adapter, request_error
from llamasrv.server.traffic import exchange

T = TypeVar("T")

MOST_BODY_BYTES = 32 * 2**20
MOST_VALUES = 1_000_000
# The limit of pydantic's parser.
MOST_DEPTH = 200
# Choosing the most telling problem takes a dictionary for each.
_MOST_PROBLEMS = 50_000

_documented: list[type] = []


async def read_body(request: Request, kind: type[T]) -> T:
    """Only the fields that the client gave, so that a model's own defaults can stand in for the others."""
    # A web page can send text/plain to any address without asking; JSON needs the server's consent.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise RequestError("Send the body as JSON, with the header 'Content-Type: application/json'.")
    given = _parse(await _receive(request))
    present = {name: value for name, value in given.items() if value is not None}
    try:
        body = _validator(cast(type, kind)).validate_python(present)
    except ValidationError as error:
        if error.error_count() <= _MOST_PROBLEMS:
            raise request_error(error.errors(), list(kind.__annotations__)) from None
        largest = max(present, key=lambda name: len(to_json(present[name])))[:200]
        raise RequestError(f"Thousands of values have the wrong name or type: check {largest!r}.", largest) from None
    return cast(T, {name: value for name, value in body.items() if name in present})


@cache
def _validator(kind: type) -> SchemaValidator:
    return SchemaValidator(_failing_fast(adapter(kind).core_schema))


def _failing_fast(schema: Any) -> Any:
    """A copy whose lists stop at the first wrong item. Else each branch of a union notes a problem for every token."""
    if isinstance(schema, list):
        return list(map(_failing_fast, schema))
    if not isinstance(schema, dict):
        return schema
    copy = {key: _failing_fast(value) for key, value in schema.items()}
    return copy | {"fail_fast": True} if schema.get("type") == "list" else copy


async def _receive(request: Request) -> bytearray:
    """A request joins the queue here, so that one which has to be refused is not read first."""
    too_large = f"The body is larger than {MOST_BODY_BYTES // 2**20} MiB."
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise HTTPException(413, too_large)
    current, data = exchange(request), bytearray()
    current.take_places(1)
    async for chunk in request.stream():
        if len(data) + len(chunk) > MOST_BODY_BYTES:
            raise HTTPException(413, too_large)
        current.hold(len(chunk))
        data += chunk
    return data


def _parse(data: bytearray) -> dict[str, Any]:
    # Parsed, a value of two bytes takes sixty, and it is too late to count them then.
    if len(data) > MOST_VALUES and sum(map(data.count, b",[{")) > MOST_VALUES:
        raise HTTPException(413, f"The body has more than {MOST_VALUES:,} commas and opening brackets. Split it.")
    try:
        given = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        if str(error).startswith("recursion limit"):
            raise RequestError(f"The body is nested more than {MOST_DEPTH} levels deep.") from None
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(given, dict):
        raise RequestError("The body must be a JSON object.")
    return given


def documented(kind: type) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads `kind`."""
    _documented.append(kind)
    schema = {"$ref": f"#/components/schemas/{kind.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def component_schemas() -> dict[str, Any]:
    schemas: dict[str, Any] = {}
    for kind in _documented:
        schema = adapter(kind).json_schema(ref_template="#/components/schemas/{model}")
        schemas |= schema.pop("$defs", {}) | {kind.__name__: schema}
    return schemas
