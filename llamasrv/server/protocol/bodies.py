"""Reads a request's JSON body, and validates it against the `TypedDict` that also documents it."""

from __future__ import annotations

import asyncio
import gc
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

from fastapi import HTTPException, Request
from pydantic_core import from_json

from llamasrv._options import adapter
from llamasrv.api.options import MAX_CHOICES
from llamasrv.errors import RequestError
from llamasrv.server.http.executors import MAX_PLAIN_BYTES, count_choices, kind_of
from llamasrv.server.http.request_context import request_context
from llamasrv.server.protocol.ignored import note_ignored
from llamasrv.server.protocol.spellings import respell
from llamasrv.server.protocol.validation import MAX_UNKNOWN, UnknownFields, validate

T = TypeVar("T")

MAX_BODY_BYTES = 32 * 2**20
MAX_VALUES = 1_000_000
# The nesting limit of pydantic's parser.
MAX_DEPTH = 200
# Half of a surrogate pair, as an escape or encoded like a character. The other branches skip what only looks like one.
_LONE_SURROGATE = re.compile(
    rb"\\(?:\\|u[dD][89abAB]..\\u[dD][c-fC-F]..|(?P<escape>u[dD][89a-fA-F][0-9a-fA-F]{2}))"
    rb"|\xed(?:[\xa0-\xaf].\xed[\xb0-\xbf].|(?P<encoded>[\xa0-\xbf][\x80-\xbf]))"
)

_documented: list[type] = []


async def read_body(request: Request, kind: type[T]) -> T:
    """Read and validate the body as `kind`. Unknown fields, at any depth, are reported and left out.

    Returns only the fields that the client gave, so that a model's own defaults apply to the others. Other servers'
    spellings of them are translated, as `spellings.py` says.
    """
    # A web page can send text/plain to any address without asking; JSON needs a CORS preflight.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise RequestError("Send the body as JSON, with the header 'Content-Type: application/json'.")
    data, executors = await _receive(request), request.app.state.executors
    read = partial(_validated, data, kind, strict=request.app.state.options["strict_fields"])
    if len(data) <= MAX_PLAIN_BYTES:
        body, unknown = read()
    else:
        body, unknown = await asyncio.get_running_loop().run_in_executor(executors["parsing"], _without_gc, read)
    for name, known in unknown.items():
        note_ignored(request, name, known=known)
    # Preparing thousands of choices takes the GIL from the engine, so they get their place in the queue before that.
    if 1 < (n_choices := count_choices(body)) <= MAX_CHOICES:
        request_context(request).reservation.reserve_sequences(n_choices)
    request_context(request).executor = executors[kind_of(data, body)]
    return cast(T, body)


def _without_gc(read: Callable[[], T]) -> T:
    """Return `read()`. Pydantic holds the GIL throughout, and collections would triple that time for many values."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return read()
    finally:
        if was_enabled:
            gc.enable()


def _validated(data: bytearray, kind: type, *, strict: bool) -> tuple[dict[str, Any], UnknownFields]:
    present = {name: value for name, value in parse_json(data).items() if value is not None}
    respelled = respell(present, kind.__annotations__)
    try:
        body, unknown = validate(present, kind, strict=strict)
    except RequestError as error:
        respelled.rename_param(error)
        raise
    return body, dict.fromkeys(respelled.ignored[:MAX_UNKNOWN], ()) | unknown


async def _receive(request: Request) -> bytearray:
    """Read the body within the size limits. It takes a place in the queue only once it is whole."""
    too_large = f"The body is larger than {MAX_BODY_BYTES // 2**20} MiB."
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise HTTPException(413, too_large)
    reservation, data = request_context(request).reservation, bytearray()
    reservation.check_queue()
    async with reservation.receiving():
        async for chunk in request.stream():
            if len(data) + len(chunk) > MAX_BODY_BYTES:
                raise HTTPException(413, too_large)
            reservation.hold_body(len(chunk))
            data += chunk
    reservation.reserve_sequences(1)
    return data


def parse_json(data: bytearray) -> dict[str, Any]:
    """Parse a JSON object, within the limits on its depth and number of values."""
    # Count values before parsing: one that takes two bytes in JSON takes sixty as a Python object.
    if len(data) > MAX_VALUES and sum(map(data.count, b",[{")) > MAX_VALUES:
        raise HTTPException(413, f"The body has more than {MAX_VALUES:,} commas and opening brackets. Split it.")
    try:
        given = _decode(data.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        if str(error).startswith("recursion limit"):
            raise RequestError(f"The body is nested more than {MAX_DEPTH} levels deep.") from None
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(given, dict):
        raise RequestError("The body must be a JSON object.")
    return given


def _decode(data: bytearray) -> Any:
    """Parse JSON. Half of a surrogate pair, which a client leaves when it cuts a text short, becomes U+FFFD."""
    with suppress(ValueError):
        return from_json(data, allow_inf_nan=False, cache_strings="keys")
    for found in _LONE_SURROGATE.finditer(bytes(data)):
        if found.lastgroup:
            data[found.start() : found.end()] = b"\\ufffd" if found["escape"] else "\ufffd".encode()
    return from_json(data, allow_inf_nan=False, cache_strings="keys")


def documented(kind: type) -> dict[str, Any]:
    """Register `kind` for the OpenAPI document, and return the `openapi_extra` of a route that reads it."""
    _documented.append(kind)
    schema = {"$ref": f"#/components/schemas/{kind.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def component_schemas() -> dict[str, Any]:
    """Return the JSON schemas of all the body types that were passed to `documented`."""
    schemas: dict[str, Any] = {}
    for kind in _documented:
        schema = adapter(kind).json_schema(ref_template="#/components/schemas/{model}")
        schemas |= schema.pop("$defs", {}) | {kind.__name__: schema}
    return schemas
