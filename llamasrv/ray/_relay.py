"""Relays a replica's response to the client, and ends it with an error if the replica fails."""

from __future__ import annotations

import logging
import re

from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import Message, Send

from llamasrv.errors import ClosedError
from llamasrv.server.http.encoding import sse
from llamasrv.server.http.responses import Json, describe_error, json_response
from llamasrv.server.routes.anthropic import response as anthropic

logger = logging.getLogger("ray.serve")


class ResponseRelay:
    """Forwards one response's ASGI messages, and tracks how much of it has been sent."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._start: Message | None = None
        self._is_started = self._is_complete = False
        self._last_events = b""

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            # Ray's proxy adds this header itself, with the same value.
            del MutableHeaders(scope=message)["x-request-id"]
            self._start = message
            return
        # The start waits for the first body, so that a replica that fails before it can still get an error's status.
        if self._start and not self._is_started:
            self._is_started = True
            await self._send(self._start)
        self._is_complete = not message.get("more_body")
        if message.get("body", b"").startswith(b"event:"):
            self._last_events = message["body"]
        await self._send(message)

    async def fail(self, request: Request, route: str, cause: Exception) -> None:
        """Report `cause` as an error response, or as a last event if a stream has begun."""
        error = _client_error(cause)
        status, fields = describe_error(error)
        document = anthropic.error(error)[1] if route.startswith("/v1/messages") else {"error": fields}
        if not self._is_started:
            response = json_response(document, status, getattr(error, "headers", None))
            origins = request.app.state.options["cors_origins"]
            with_cors = CORSMiddleware(response, origins, ["*"], ["*"], expose_headers=["Retry-After", "X-Request-Id"])
            await with_cors(request.scope, request.receive, self._send)
        elif not self._is_complete:
            assert self._start
            if "event-stream" not in MutableHeaders(scope=self._start)["content-type"]:
                raise cause  # Part of a large JSON document has been sent, so only a broken connection can tell.
            # Each part of a stream is whole events.
            await self._send({"type": "http.response.body", "body": self._error_event(route, document)})

    def _error_event(self, route: str, document: Json) -> bytes:
        if route == "/v1/responses":
            # This API's event has its fields at the top, but OpenAI's client raises only if it finds `error` too.
            numbers = re.findall(rb'"sequence_number":(\d+)', self._last_events) or [-1]
            document = {**document["error"], **document, "type": "error", "sequence_number": int(numbers[-1]) + 1}
        return sse(document, document.get("type"))


def _client_error(error: Exception) -> Exception:
    """Return the error to show a client. Ray's own messages hold addresses and tracebacks, so they are only logged."""
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, BackPressureError):
        return HTTPException(429, "The queue is full. Try again shortly, or raise max_queue.", {"Retry-After": "1"})
    logger.warning("A request failed: %s", error)
    if isinstance(error, DeploymentUnavailableError):
        return ClosedError("No replica is running. If one should be, Ray's log has the cause.")
    if isinstance(error, RayActorError):
        return ClosedError("The replica stopped before the reply was complete. Send the request again.")
    return error
