"""Carries deltas from the engine to one reader. Unread ones merge, so a slow reader never holds the engine up."""

from __future__ import annotations

import asyncio
import itertools
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from llamasrv.engine.output.logprobs import Logprob
from llamasrv.engine.stats import SequenceUsage
from llamasrv.errors import ClosedError
from llamasrv.native.runtime.handles import process

_ids = itertools.count(1)


@dataclass(frozen=True, slots=True)
class Outcome:
    """Why a choice finished."""

    reason: Literal["stop", "length"]
    stop_string: str | None
    probabilities: dict[str, float] | None = None
    """If the reply is one of some choices, the probability of each."""


class Progress(NamedTuple):
    """How far a prompt has been computed, in tokens. `processed` includes those that were `cached`."""

    total: int
    cached: int
    processed: int
    seconds: float


@dataclass(slots=True)
class Delta:
    """What one choice has produced since it was last read."""

    choice: int
    pieces: list[str] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    outcome: Outcome | None = None
    progress: Progress | None = None

    def extend(self, later: Delta) -> None:
        """Merge the next delta of the same choice into this one."""
        self.pieces += later.pieces
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.prompt_logprobs += later.prompt_logprobs
        self.outcome, self.progress = later.outcome, later.progress or self.progress


class OutputQueue:
    """The unread output of one request, however many choices it has. The engine posts and one reader takes."""

    def __init__(self, choices: int) -> None:
        self.id = next(_ids)
        self.n_choices = choices
        self.usage: dict[int, SequenceUsage] = {}
        """For each choice, as of its admission or its latest delta, read or not."""
        self._unfinished = choices
        self._unread: dict[int, Delta] = {}
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        self._wake: Callable[[], object] | None = None
        self._is_streaming = True
        self._process = process()

    def post(self, delta: Delta, *, wake: bool = True) -> None:
        """Add a delta. Without `wake`, a waiting reader sleeps on unless the choice has finished."""
        with self._lock:
            if not self._unfinished:
                return
            if self._unread.setdefault(delta.choice, delta) is not delta:
                self._unread[delta.choice].extend(delta)
            if delta.outcome is not None:
                self._unfinished -= 1
            if wake or delta.outcome:
                self._notify()

    def close(self, error: BaseException | None = None) -> None:
        """Take no more deltas. The reader gets those unread, and then `error` if there is one."""
        with self._lock:
            if self._unfinished:
                self._unfinished, self._error = 0, error
                self._notify()

    def take(self, *, streaming: bool) -> list[Delta]:
        """Wait for deltas and return them. An empty list means that the request has finished.

        Without `streaming` it waits for the end, which saves a wake-up for each token.
        """
        signal = threading.Lock()
        signal.acquire()
        if self._subscribe(signal.release, streaming):
            signal.acquire()
        return self._drain()

    async def take_async(self, *, streaming: bool) -> list[Delta]:
        """As `take`, without blocking the event loop."""
        loop = asyncio.get_running_loop()
        future = loop.create_future()

        def wake() -> None:
            with suppress(RuntimeError):  # The reader's loop has been closed.
                loop.call_soon_threadsafe(lambda: None if future.done() else future.set_result(None))

        if self._subscribe(wake, streaming):
            await future
        return self._drain()

    def when_finished(self, callback: Callable[[], object]) -> None:
        """Have `callback` called once, from any thread, as soon as `take` would return all that is left."""
        if not self._subscribe(callback, streaming=False):
            callback()

    def _has_outputs(self) -> bool:
        return not self._unfinished or (self._is_streaming and bool(self._unread))

    def _notify(self) -> None:
        if self._wake and self._has_outputs():
            wake, self._wake = self._wake, None
            wake()

    def _subscribe(self, wake: Callable[[], object], streaming: bool) -> bool:
        """Have `wake` called when there is output. Returns False if there is some already."""
        if self._process != process():
            raise ClosedError("This stream belongs to the parent process.")
        with self._lock:
            self._is_streaming = streaming
            self._wake = None if self._has_outputs() else wake
            return self._wake is not None

    def _drain(self) -> list[Delta]:
        with self._lock:
            deltas, self._unread = list(self._unread.values()), {}
        if not deltas and self._error:
            raise self._error
        return deltas
