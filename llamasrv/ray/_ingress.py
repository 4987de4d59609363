"""The deployment behind Ray's proxy. That routes by headers alone, and a conversation's name is in the body."""

from __future__ import annotations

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
from llamasrv.ray._answer import Answer
from llamasrv.ray._metrics import merged
from llamasrv.ray._sessions import session_of
from llamasrv.ray._stored import Change, Entry
from llamasrv.server.access import require_key
from llamasrv.server.bodies import MOST_BODY_BYTES, _parse
from llamasrv.server.settings import ServerOptions
from llamasrv.server.traffic import Exchange, Room

_CONVERSATIONS = ("/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/responses/input_tokens")
_ONE_RESPONSE = re.compile(r"/v1/responses/([^/]+)")
# The rest of a scope belongs to this process.
_SCOPE = (
    *("type", "asgi", "http_version", "method", "scheme", "server", "client"),
    *("root_path", "path", "raw_path", "query_string", "headers"),
)


class Front:
    """It judges no request: whatever is to be refused goes on to a replica, whose answer is the plain server's."""

    def __init__(self, options: ServerOptions, replicas: DeploymentHandle[Any], store: DeploymentHandle[Any]) -> None:
        self._options = options
        self._replicas = replicas
        self._store = store
        self._room = Room(0)

    def __serve_build_asgi_app__(self) -> Starlette:
        app = Starlette()
        app.state.options = self._options
        app.router.default = self._handle
        return app

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        request, answer, held = Request(scope, receive), Answer(send), Exchange(scope, self._room)
        try:
            if request.method == "GET" and _route(scope) == "/metrics" and await _has_key(request):
                await self._scrape(scope, answer)
            else:
                await self._relay(request, answer, held)
        except ClientDisconnect:
            pass
        except (HTTPException, RayError, RayServeException) as error:
            await answer.fail(request, _route(scope), error)
        finally:
            held.leave()

    async def _relay(self, request: Request, answer: Answer, held: Exchange) -> None:
        body, session, entry = b"", "", None
        if await _has_key(request):
            body = await _read(request, held)
            session, entry = await self._find(request, body)
        session = request.headers.get("x-session-id") or session
        replicas = self._replicas.options(method_name="respond", stream=True, session_id=session)
        batches = cast(DeploymentResponseGenerator[Any], replicas.remote(_portable(request.scope), body, entry))
        try:
            async for batch in batches:
                for message in batch:
                    if isinstance(message, Change):
                        changed = message.stored and Entry(**message.stored, session=session)
                        await self._store.change.remote(message.key, changed)
                    else:
                        await answer.send(message)
        except BaseException:
            batches.cancel()  # type: ignore[no-untyped-call]
            raise

    async def _find(self, request: Request, body: bytes) -> tuple[str, Entry | None]:
        """The request's conversation, and the stored response that it names."""
        route, fields = _route(request.scope), {}
        if route in _CONVERSATIONS:
            with suppress(RequestError, HTTPException):
                fields = _parse(bytearray(body))
        named = fields.get("previous_response_id")
        if request.method != "POST" and (match := _ONE_RESPONSE.fullmatch(route)):
            named = match[1]
        if isinstance(named, str) and (entry := await self._store.get.remote((request.state.key_index, named))):
            return entry["session"], entry
        return session_of(fields), None

    async def _scrape(self, scope: Scope, answer: Answer) -> None:
        """From every replica, or each scrape would see another one's counters."""
        results = await self._replicas.broadcast("respond_whole", _portable(scope)).results_async(
            return_exceptions=True
        )
        answers = dict(result for result in results if not isinstance(result, BaseException))
        if not answers:
            raise results[0]
        for message in merged(answers):
            await answer.send(message)


def _route(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope["root_path"])


def _portable(scope: Scope) -> Scope:
    return {name: scope[name] for name in _SCOPE if name in scope}


async def _has_key(request: Request) -> bool:
    try:
        await require_key(request)
    except HTTPException:
        return False
    return True


async def _read(request: Request, held: Exchange) -> bytes:
    """Of a body that is too large only the length goes on, which is all that a replica needs to refuse it."""
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        return b""
    body = bytearray()
    async for chunk in request.stream():
        if len(body) + len(chunk) > MOST_BODY_BYTES:
            MutableHeaders(scope=request.scope)["content-length"] = str(len(body) + len(chunk))
            return b""
        held.hold(len(chunk))
        body += chunk
    return bytes(body)
