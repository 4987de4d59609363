"""Builds responses: JSON, server-sent events (SSE) and errors."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from fastapi import Request, Response
from pydantic_core import to_json
from sse_starlette.sse import AppStatus, EventSourceResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse

from llamasrv.errors import ClosedError, LlamasrvError, RequestError
from llamasrv.server.http.encoding import PIECE_BYTES, Parts, encode, json_parts, pieces, sse, yield_to_others
from llamasrv.server.http.request_context import CLIENT_CLOSED_REQUEST, request_context

T = TypeVar("T")
Json = dict[str, Any]

logger = logging.getLogger("llamasrv.server")

DONE = b"data: [DONE]\n\n"

# The library would cut every stream at SIGTERM, and the server lets them finish.
AppStatus.disable_automatic_graceful_drain()  # type: ignore[no-untyped-call]


def json_response(document: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return `document` as a JSON response."""
    return Response(to_json(document), status, headers, "application/json")


def lazy_json_response(request: Request, document: Any) -> Response:
    """Return a JSON response that has lazy lists. A large one is encoded piece by piece, as the client reads it."""
    rest = pieces(json_parts(document))
    if len(first := next(rest)) < PIECE_BYTES:
        return Response(first, media_type="application/json")

    async def body() -> AsyncGenerator[bytes, None]:
        yield first
        for piece in rest:
            yield piece
            await yield_to_others(request)

    return StreamingResponse(body(), media_type="application/json")


def describe_error(error: Exception) -> tuple[int, Json]:
    """Return an error's HTTP status, and its fields in OpenAI's format."""
    param = code = None
    if isinstance(error, RequestError):
        status, message, param, code = getattr(error, "status", 400), str(error), error.param, error.code
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    elif isinstance(error, ClientDisconnect):
        status, message = CLIENT_CLOSED_REQUEST, "The client left."
    elif isinstance(error, LlamasrvError):
        status, message = 503 if isinstance(error, ClosedError) else 500, str(error)
    else:
        status, message = 500, "The server met an error of its own; its log has the cause."
    # It may quote a file name that the locale could not decode.
    message = message.encode(errors="backslashreplace").decode()
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"message": message, "type": kind, "param": param, "code": code}


async def cancel_on_disconnect(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, but cancel it if the client disconnects. Any body that is still unread is dropped."""
    task = asyncio.ensure_future(work)
    disconnect = asyncio.ensure_future(_disconnection(request))
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()


async def _disconnection(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _openai_error_event(error: Exception) -> bytes:
    return sse({"error": describe_error(error)[1]})


def event_stream(
    request: Request,
    chunks: AsyncGenerator[bytes | Parts, None],
    encode_error: Callable[[Exception], bytes | Parts] = _openai_error_event,
    *,
    media_type: str = "text/event-stream",
    ping: Callable[[], Any] = lambda: b": ping\n\n",
) -> Response:
    """Stream `chunks`, each of which holds whole events.

    The status has been sent by the time an error occurs, so `encode_error` turns that into a last event.
    """

    async def with_error_event() -> AsyncGenerator[bytes, None]:
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield chunk if isinstance(chunk, bytes) else await encode(request, chunk)
                    if len(chunk) >= PIECE_BYTES:
                        await yield_to_others(request)
        except Exception as error:
            if not isinstance(error, LlamasrvError):
                logger.exception("A stream failed")
            request_context(request).status = describe_error(error)[0]
            last = encode_error(error)
            yield last if isinstance(last, bytes) else await encode(request, last)

    interval = request.app.state.options["ping_interval"]
    return EventSourceResponse(with_error_event(), media_type=media_type, ping=interval, ping_message_factory=ping)
