"""The ingress deployment, which picks a replica by conversation.

Ray's proxy routes by headers alone, and what identifies a conversation is in the body.
"""

from __future__ import annotations

import asyncio
import re
from contextlib import suppress
from typing import Any, cast

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle, DeploymentResponseGenerator
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from llamasrv.errors import RequestError
from llamasrv.ray._metrics import merge_scrapes
from llamasrv.ray._relay import ResponseRelay
from llamasrv.ray._response_store import SessionResponse, StoreUpdate
from llamasrv.ray._sessions import session_id
from llamasrv.server.http.admission import AdmissionLimits, Reservation
from llamasrv.server.http.auth import require_key
from llamasrv.server.http.executors import MAX_PLAIN_BYTES
from llamasrv.server.protocol.bodies import MAX_BODY_BYTES, parse_json
from llamasrv.server.settings import ServerOptions

_CONVERSATION_ROUTES = ("/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/responses/input_tokens")
_SINGLE_SERVER_ROUTES = ("/models/", "/extras/trace/")
_STORED_RESPONSE_ROUTE = re.compile(r"/v1/responses/([^/]+)")
# Only these keys of an ASGI scope are sent to a replica. The others hold objects of this process.
_PORTABLE_SCOPE_KEYS = (
    *("type", "asgi", "http_version", "method", "scheme", "server", "client"),
    *("root_path", "path", "raw_path", "query_string", "headers"),
)


class Ingress:
    """Forwards requests to replicas. It validates none, so that an invalid one gets the plain server's own error."""

    def __init__(self, options: ServerOptions, replicas: DeploymentHandle[Any], store: DeploymentHandle[Any]) -> None:
        self._options = options
        self._replicas = replicas
        self._store = store
        self._limits = AdmissionLimits(0)

    def __serve_build_asgi_app__(self) -> Starlette:
        app = Starlette()
        app.state.options = self._options
        app.router.default = self._handle
        return app

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        request, relay, reservation = Request(scope, receive), ResponseRelay(send), Reservation(self._limits)
        try:
            if request.method == "GET" and _route(scope) == "/metrics" and await _has_key(request):
                await self._scrape(scope, relay)
            else:
                await self._forward(request, relay, reservation)
        except ClientDisconnect:
            pass
        except (HTTPException, RayError, RayServeException) as error:
            await relay.fail(request, _route(scope), error)
        finally:
            reservation.release()

    async def _forward(self, request: Request, relay: ResponseRelay, reservation: Reservation) -> None:
        """Send the request to its session's replica, and relay the response and any updates to the store."""
        body, session, entry = b"", "", None
        if await _has_key(request):
            body = await _read_body(request, reservation)
            session, entry = await self._find_session(request, body)
        session = request.headers.get("x-session-id") or session
        replicas = self._replicas.options(method_name="respond", stream=True, session_id=session)
        batches = cast(DeploymentResponseGenerator[Any], replicas.remote(_portable(request.scope), body, entry))
        try:
            async for batch in batches:
                for message in batch:
                    if isinstance(message, StoreUpdate):
                        changed = message.stored and SessionResponse(**message.stored, session=session)
                        await self._store.change.remote(message.key, changed)
                    else:
                        await relay.send(message)
        except BaseException:
            batches.cancel()  # type: ignore[no-untyped-call]
            raise

    async def _find_session(self, request: Request, body: bytes) -> tuple[str, SessionResponse | None]:
        """Return the request's session id, and the stored response that it names, if any."""
        route, fields = _route(request.scope), {}
        if route.startswith(_SINGLE_SERVER_ROUTES):
            raise HTTPException(409, f"{route} would reach only one replica, so it is for a single server.")
        if route in _CONVERSATION_ROUTES:
            with suppress(RequestError, HTTPException):
                data = bytearray(body)
                fields = parse_json(data) if len(data) <= MAX_PLAIN_BYTES else await asyncio.to_thread(parse_json, data)
        response_id = fields.get("previous_response_id")
        if request.method != "POST" and (match := _STORED_RESPONSE_ROUTE.fullmatch(route)):
            response_id = match[1]
        if isinstance(response_id, str) and (entry := await self._store.get.remote((request.state.owner, response_id))):
            return entry["session"], entry
        return session_id(fields), None

    async def _scrape(self, scope: Scope, relay: ResponseRelay) -> None:
        """Answer `/metrics` from all replicas together, or each scrape would see a different one's counters."""
        results = await self._replicas.broadcast("respond_whole", _portable(scope)).results_async(
            return_exceptions=True
        )
        responses = dict(result for result in results if not isinstance(result, BaseException))
        if not responses:
            raise results[0]
        for message in merge_scrapes(responses):
            await relay.send(message)


def _route(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope["root_path"])


def _portable(scope: Scope) -> Scope:
    """Return the part of an ASGI scope that can be sent to another process."""
    return {name: scope[name] for name in _PORTABLE_SCOPE_KEYS if name in scope}


async def _has_key(request: Request) -> bool:
    try:
        await require_key(request)
    except HTTPException:
        return False
    return True


async def _read_body(request: Request, reservation: Reservation) -> bytes:
    """Read the body. If it is too large, return none and keep its length, so that the replica refuses it."""
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return b""
    body = bytearray()
    async with reservation.receiving():
        async for chunk in request.stream():
            if len(body) + len(chunk) > MAX_BODY_BYTES:
                MutableHeaders(scope=request.scope)["content-length"] = str(len(body) + len(chunk))
                return b""
            reservation.hold_body(len(chunk))
            body += chunk
    return bytes(body)
