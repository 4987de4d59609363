"""Follows each request from its first byte to its last: its id, its place in the queue, its model, its log line."""

from __future__ import annotations

import logging
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any
from urllib.parse import quote

from fastapi import HTTPException, Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llamasrv.engine.reply import Reply
from llamasrv.engine.worker import on_submit
from llamasrv.server.hosted import Hosted
from llamasrv.server.metrics import Metrics

logger = logging.getLogger("llamasrv.requests")

CLIENT_LEFT = 499
# The bodies of all the requests that are running or queued.
MOST_HELD_BYTES = 512 * 2**20
_USABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_POLLED = ("/health", "/metrics")


class Room:
    """What the requests under way hold between them. Only the event loop touches it."""

    def __init__(self, max_queue: int, slots: Callable[[], int] = lambda: 0) -> None:
        self.max_queue = max_queue
        self.slots = slots
        """They come and go with their models."""
        self.places = 0
        self.body_bytes = 0


class Exchange:
    """One request and its answer."""

    def __init__(self, scope: Scope, room: Room) -> None:
        offered = Headers(scope=scope).get("x-request-id", "")
        self.id = offered if _USABLE_ID.fullmatch(offered) else f"req_{secrets.token_hex(12)}"
        self.start = perf_counter()
        self.status = CLIENT_LEFT
        """How it ended, which for a stream may differ from the status that was sent."""
        self.jobs: list[Reply] = []
        self.model: Hosted | None = None
        self.model_name = ""
        """An adapter's, if it asked for one."""
        self._room = room
        self._places = 0
        self._body_bytes = 0

    def take_places(self, count: int) -> None:
        """Any free place lets a request in whole, so one with more choices than there are places can run too."""
        others = self._room.places - self._places
        if others >= self._room.max_queue + self._room.slots():
            raise _busy("The queue is full. Try again shortly, or raise --max-queue.")
        self._places, self._room.places = count, others + count

    def hold(self, body_bytes: int) -> None:
        if self._room.body_bytes + body_bytes > MOST_HELD_BYTES:
            raise _busy(f"The requests under way hold {MOST_HELD_BYTES // 2**20} MiB already. Try again shortly.")
        self._body_bytes += body_bytes
        self._room.body_bytes += body_bytes

    def use(self, name: str, model: Hosted) -> None:
        """Keeps `model` from being unloaded until the last byte of the answer is out."""
        self.model_name, self.model = name, model
        model.holders += 1

    def submit(self, jobs: Sequence[Reply]) -> None:
        self.take_places(len(self.jobs) + len(jobs))
        self.jobs += jobs

    def leave(self) -> None:
        self._room.places -= self._places
        self._room.body_bytes -= self._body_bytes
        if self.model:
            self.model.release()
        # A connection's timers keep this object, and must not keep the samplers with it.
        self.jobs = []

    def counts(self) -> dict[str, int]:
        if not self.jobs:
            return {}
        # A prompt counts once, however many choices share it.
        leaders = {id(job.request.prompt): job for job in reversed(self.jobs)}.values()
        counts = {
            "prompt_tokens": sum(job.prompt_length for job in leaders),
            "cached_tokens": sum(job.cached or 0 for job in leaders),
            "completion_tokens": sum(len(job.tokens) - job.prompt_length for job in self.jobs),
        }
        with suppress(ValueError):  # No token came out.
            first_token = min(job.tally.first_token for job in self.jobs if job.tally.first_token)
            counts["first_token_ms"] = round((first_token - self.start) * 1000)
        return counts


def _busy(message: str) -> HTTPException:
    return HTTPException(429, message, {"Retry-After": "1"})


def exchange(request: Request) -> Exchange:
    found: Exchange = request.state.exchange
    return found


class Traffic:
    """The outermost middleware, so that it also sees what the others refuse."""

    def __init__(self, app: ASGIApp, room: Room, metrics: Metrics) -> None:
        self._app = app
        self._room = room
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        current = scope.setdefault("state", {})["exchange"] = Exchange(scope, self._room)
        sent_status = CLIENT_LEFT

        # Not a coroutine of its own: every chunk of a stream passes through here.
        def noting(message: Message) -> Awaitable[None]:
            nonlocal sent_status
            if not message.get("more_body"):
                if message["type"] == "http.response.start":
                    sent_status = message["status"]
                    message["headers"] = [*message.get("headers", ()), (b"x-request-id", current.id.encode())]
                elif current.status == CLIENT_LEFT:
                    current.status = sent_status
            return send(message)

        hook = on_submit.set(current.submit)
        try:
            await self._app(scope, receive, noting)
        finally:
            on_submit.reset(hook)
            counts = current.counts()
            current.leave()
            self._report(scope, current, counts)

    def _report(self, scope: Scope, ended: Exchange, counts: dict[str, int]) -> None:
        seconds = perf_counter() - ended.start
        # The route's pattern and not the path, or any client could add labels without end.
        route = getattr(scope.get("route"), "path", "other")
        is_poll = route in _POLLED and ended.status == 200
        if not is_poll:
            self._metrics.count_request(ended.model, scope["method"], route, ended.status, seconds, counts)
        fields: dict[str, Any] = {
            "id": ended.id,
            "client": quote((scope.get("client") or ["-"])[0], safe=":"),
            "method": scope["method"],
            "path": quote(scope["path"][:200], errors="replace"),
            "status": ended.status,
            "ms": round(seconds * 1000),
            **counts,
        }
        if ended.model and len(scope["app"].state.served.names) > 1:
            fields["model"] = quote(ended.model_name, safe="/:")
        if (key_index := scope["state"].get("key_index")) is not None and scope["app"].state.options["api_key"]:
            fields["key_index"] = key_index
        logger.log(logging.DEBUG if is_poll else logging.INFO, "request", extra={"fields": fields})
