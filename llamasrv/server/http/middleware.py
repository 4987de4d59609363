"""Gives each request its `RequestContext` and id, lists its ignored fields, and logs and counts it when it ends."""

from __future__ import annotations

import logging
from collections.abc import Awaitable
from time import perf_counter
from typing import Any
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llamasrv.server.http.admission import AdmissionLimits
from llamasrv.server.http.request_context import CLIENT_CLOSED_REQUEST, RequestContext
from llamasrv.server.metrics import Metrics
from llamasrv.server.protocol.ignored import IgnoredFields, IgnoredLog

logger = logging.getLogger("llamasrv.requests")

_POLLED_ROUTES = ("/health", "/metrics", "/page/models", "/page/markdown")


class RequestMiddleware:
    """The outermost middleware, so that it also sees what the others refuse."""

    def __init__(self, app: ASGIApp, limits: AdmissionLimits, metrics: Metrics) -> None:
        self._app = app
        self._limits = limits
        self._metrics = metrics
        self._ignored_log = IgnoredLog()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        context = scope.setdefault("state", {})["request_context"] = RequestContext(scope, self._limits)
        ignored = scope["state"]["ignored_fields"] = IgnoredFields(self._ignored_log)
        sent_status = CLIENT_CLOSED_REQUEST

        # Every chunk of a stream passes through this function, so it saves the cost of being a coroutine.
        def send_and_record(message: Message) -> Awaitable[None]:
            nonlocal sent_status
            if not message.get("more_body"):
                if message["type"] == "http.response.start":
                    sent_status = message["status"]
                    headers = [*message.get("headers", ()), (b"x-request-id", context.id.encode())]
                    message["headers"] = headers + ignored.headers(headers)
                elif context.status == CLIENT_CLOSED_REQUEST:
                    context.status = sent_status
            return send(message)

        try:
            await self._app(scope, receive, send_and_record)
        finally:
            counts = context.counts()
            context.close()
            self._report(scope, context, counts)

    def _report(self, scope: Scope, context: RequestContext, counts: dict[str, int]) -> None:
        seconds = perf_counter() - context.start
        # The label is the route's pattern. With the path, any client could create unlimited label values.
        route = getattr(scope.get("route"), "path", "other")
        is_poll = route in _POLLED_ROUTES and context.status == 200
        if not is_poll:
            self._metrics.count_request(context.model, scope["method"], route, context.status, seconds, counts)
        fields: dict[str, Any] = {
            "id": context.id,
            "client": quote((scope.get("client") or ["-"])[0], safe=":"),
            "method": scope["method"],
            "path": quote(scope["path"][:200], errors="replace"),
            "status": context.status,
            "ms": round(seconds * 1000),
            **counts,
        }
        if context.model and len(scope["app"].state.registry.names) > 1:
            fields["model"] = quote(context.model_name, safe="/:")
        if (key_index := scope["state"].get("key_index")) is not None and scope["app"].state.options["api_key"]:
            fields["key_index"] = key_index
        logger.log(logging.DEBUG if is_poll else logging.INFO, "request", extra={"fields": fields})
