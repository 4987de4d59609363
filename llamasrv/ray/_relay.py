"""Passes a replica's answer on to the client, and ends it with an error if the replica cannot."""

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
from llamasrv.server.messages import reply as anthropic
from llamasrv.server.replies import Json, describe, json_reply, sse

logger = logging.getLogger("ray.serve")


class Answer:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._start: Message | None = None
        self._is_started = self._is_complete = False
        self._last_events = b""

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            # Ray's proxy adds the same one.
            del MutableHeaders(scope=message)["x-request-id"]
            self._start = message
            return
        # Held back until now, so that a reply which never comes can still have an error's status.
        if self._start and not self._is_started:
            self._is_started = True
            await self._send(self._start)
        self._is_complete = not message.get("more_body")
        if message.get("body", b"").startswith(b"event:"):
            self._last_events = message["body"]
        await self._send(message)

    async def fail(self, request: Request, route: str, cause: Exception) -> None:
        error = _explained(cause)
        status, fields = describe(error)
        document = anthropic.error(error)[1] if route.startswith("/v1/messages") else {"error": fields}
        if not self._is_started:
            reply = json_reply(document, status, getattr(error, "headers", None))
            origins = request.app.state.options["cors_origins"]
            readable = CORSMiddleware(reply, origins, ["*"], ["*"], expose_headers=["Retry-After", "X-Request-Id"])
            await readable(request.scope, request.receive, self._send)
        elif not self._is_complete:
            # Only streams come in parts, and each part is whole events.
            await self._send({"type": "http.response.body", "body": self._event(route, document)})

    def _event(self, route: str, document: Json) -> bytes:
        if route == "/v1/responses":
            # This API's event has its fields at the top, but OpenAI's client raises only if it finds `error` too.
            numbers = re.findall(rb'"sequence_number":(\d+)', self._last_events) or [-1]
            document = {**document["error"], **document, "type": "error", "sequence_number": int(numbers[-1]) + 1}
        return sse(document, document.get("type"))


def _explained(error: Exception) -> Exception:
    """Ray's own messages hold addresses and tracebacks, which are for the log and not for clients."""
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
