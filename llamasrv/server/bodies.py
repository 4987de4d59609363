"""Reads a request's JSON body against the `TypedDict` that also documents it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar, cast

from fastapi import HTTPException, Request
from pydantic_core import from_json

from llamasrv.errors import RequestError
from llamasrv.native._options import adapter, checked

T = TypeVar("T")

MOST_BODY_BYTES = 32 * 2**20

_documented: list[type] = []


async def read_body(request: Request, kind: type[T]) -> T:
    """Only the fields that the client gave, so that a model's own defaults can stand in for the others."""
    # A web page can send text/plain to any address without asking; JSON needs the server's consent.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise RequestError("Send the body as JSON, with the header 'Content-Type: application/json'.")
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MOST_BODY_BYTES:
            raise HTTPException(413, f"The body is larger than {MOST_BODY_BYTES // 2**20} MiB.")
    try:
        given = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(given, dict):
        raise RequestError("The body must be a JSON object.")
    body = cast(Mapping[str, Any], checked(kind, given))
    return cast(T, {name: value for name, value in body.items() if given.get(name) is not None})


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
