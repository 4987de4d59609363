"""The two ways to answer, whole or as server-sent events, and the one shape of an error."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from fastapi import Request, Response
from pydantic_core import to_json
from sse_starlette import EventSourceResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from llamasrv.errors import ClosedError, LlamasrvError, RequestError
from llamasrv.server.traffic import CLIENT_LEFT, exchange

T = TypeVar("T")
Json = dict[str, Any]

logger = logging.getLogger("llamasrv.server")

DONE = b"data: [DONE]\n\n"


def json_reply(document: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(document), status, headers, "application/json")


def sse(document: Any, event: str | None = None) -> bytes:
    """JSON escapes its line breaks, so a document is always one line."""
    return (f"event: {event}\n".encode() if event else b"") + b"data: " + to_json(document) + b"\n\n"


def describe(error: Exception) -> tuple[int, Json]:
    """An error's status, and its fields as OpenAI names them."""
    param = code = None
    if isinstance(error, RequestError):
        status, message, param, code = getattr(error, "status", 400), str(error), error.param, error.code
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    elif isinstance(error, ClientDisconnect):
        status, message = CLIENT_LEFT, "The client left."
    elif isinstance(error, LlamasrvError):
        status, message = 503 if isinstance(error, ClosedError) else 500, str(error)
    else:
        status, message = 500, "The server met an error of its own; its log has the cause."
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"message": message, "type": kind, "param": param, "code": code}


async def error_reply(request: Request, error: Exception) -> Response:
    status, fields = describe(error)
    return json_reply({"error": fields}, status, getattr(error, "headers", None))


async def unless_client_leaves(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, but cancel it if the client hangs up. The body must have been read."""
    task = asyncio.ensure_future(work)
    hang_up = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        hang_up.cancel()


def _openai_failure(error: Exception) -> bytes:
    return sse({"error": describe(error)[1]})


def event_stream(
    request: Request, chunks: AsyncGenerator[bytes, None], failure: Callable[[Exception], bytes] = _openai_failure
) -> Response:
    """Send `chunks`, each of whole events. The status is out by then, so an error has to be an event too."""

    async def guarded() -> AsyncGenerator[bytes, None]:
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield chunk
        except Exception as error:
            if not isinstance(error, LlamasrvError):
                logger.exception("A stream failed")
            exchange(request).status = describe(error)[0]
            yield failure(error)

    return EventSourceResponse(guarded(), ping=request.app.state.options["ping_interval"], sep="\n")
