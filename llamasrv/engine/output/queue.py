"""Carries deltas from the engine to one reader. Unread ones merge, so a slow reader never holds the engine up."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from llamasrv.engine.logprobs import Logprob
from llamasrv.errors import ClosedError
from llamasrv.native._owner import process


@dataclass(frozen=True, slots=True)
class Outcome:
    reason: Literal["stop", "length"]
    stop_string: str | None


@dataclass(slots=True)
class Delta:
    """What one choice has produced since it was last read."""

    choice: int
    pieces: list[str] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    outcome: Outcome | None = None

    def extend(self, later: Delta) -> None:
        self.pieces += later.pieces
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.prompt_logprobs += later.prompt_logprobs
        self.outcome = later.outcome


class Mailbox:
    """One for each request, however many choices it has."""

    def __init__(self, choices: int) -> None:
        self._open = choices
        self._unread: dict[int, Delta] = {}
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        self._wake: Callable[[], object] | None = None
        self._wants_each = True
        self._process = process()

    def post(self, delta: Delta, *, wake: bool = True) -> None:
        with self._lock:
            if not self._open:
                return
            if self._unread.setdefault(delta.choice, delta) is not delta:
                self._unread[delta.choice].extend(delta)
            self._open -= delta.outcome is not None
            if wake or delta.outcome:
                self._notify()

    def close(self, error: BaseException | None = None) -> None:
        """Take no more deltas. The reader gets those unread, and then `error` if there is one."""
        with self._lock:
            if self._open:
                self._open, self._error = 0, error
                self._notify()

    def take(self, *, each: bool) -> list[Delta]:
        """Wait for news, or without `each` for the end, which saves a wake-up a token. Empty means that it is over."""
        signal = threading.Lock()
        signal.acquire()
        if self._subscribe(signal.release, each):
            signal.acquire()
        return self._drain()

    async def take_async(self, *, each: bool) -> list[Delta]:
        loop = asyncio.get_running_loop()
        future = loop.create_future()

        def wake() -> None:
            with suppress(RuntimeError):  # The reader's loop has been closed.
                loop.call_soon_threadsafe(lambda: None if future.done() else future.set_result(None))

        if self._subscribe(wake, each):
            await future
        return self._drain()

    def _has_news(self) -> bool:
        return not self._open or (self._wants_each and bool(self._unread))

    def _notify(self) -> None:
        if self._wake and self._has_news():
            wake, self._wake = self._wake, None
            wake()

    def _subscribe(self, wake: Callable[[], object], each: bool) -> bool:
        if self._process != process():
            raise ClosedError("This stream belongs to the parent process.")
        with self._lock:
            self._wants_each = each
            self._wake = None if self._has_news() else wake
            return self._wake is not None

    def _drain(self) -> list[Delta]:
        with self._lock:
            deltas, self._unread = list(self._unread.values()), {}
        if not deltas and self._error:
            raise self._error
        return deltas
