"""A reply as it is generated. A call that does not stream is one of these, read to its end."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import aclosing, closing
from typing import Any, Generic, Self

from llamasrv.api.reading import Reading
from llamasrv.api.results import Event, Result, T
from llamasrv.engine.mailbox import Delta
from llamasrv.engine.worker import Engine

# The profiler's hook. Each is told, on the reader's thread, of deltas just read and whether they were streamed.
listeners: list[Callable[[Reading[Any], list[Delta], bool], None]] = []


class _Open(Generic[T]):
    _reading: Reading[T] | None = None
    _is_over = False

    def __init__(self, owner: object) -> None:
        self._owner = owner  # An LLM stops its engine when it is dropped, and this may be the last reference.
        self._events: deque[Event] = deque()

    def close(self) -> None:
        """Stop generating. What was read so far stays in `result`."""
        if self._reading and not self._is_over:
            self._reading.ticket.cancel()
            self._reading.ticket.mailbox.close()
        self._is_over = True

    def __del__(self) -> None:
        # Not close(): the collector may run on a thread that holds the mailbox's lock.
        if self._reading and not self._is_over:
            self._reading.ticket.cancel()

    def _receive(self, reading: Reading[T], deltas: list[Delta], *, streamed: bool = False) -> None:
        self._events += reading.read(deltas, streamed=streamed)
        for listener in listeners:
            listener(reading, deltas, streamed)
        self._is_over = self._is_over or not deltas


class Stream(_Open[T]):
    """Iterates as the first choice's text. Leaving the loop early, or the `with` block, cancels the rest."""

    def __init__(self, owner: object, reading: Reading[T]) -> None:
        super().__init__(owner)
        self._reading: Reading[T] = reading

    def __iter__(self) -> Iterator[str]:
        with closing(self.events()) as events:
            for event in events:
                if event.text and event.choice == 0:
                    yield event.text

    def events(self) -> Generator[Event, None, None]:
        """Everything, of every choice: text, reasoning, tool calls, tokens and logprobs."""
        with self:
            while self._events or not self._is_over:
                if self._events:
                    yield self._events.popleft()
                else:
                    self._receive(self._reading, self._reading.ticket.mailbox.take(each=True), streamed=True)

    @property
    def result(self) -> Result[T]:
        """The whole reply. Waits for whatever is still to come."""
        with self:
            while not self._is_over:
                self._receive(self._reading, self._reading.ticket.mailbox.take(each=False))
        return self._reading.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_Open[T]):
    """As `Stream`. It starts, and raises for bad input, when it is first awaited, entered or iterated."""

    def __init__(self, owner: object, engine: Engine, call: Callable[[], Reading[T]] | Reading[T]) -> None:
        super().__init__(owner)
        self._engine = engine
        if isinstance(call, Reading):
            self._reading = call
        else:
            self._prepare = call

    async def __aiter__(self) -> AsyncIterator[str]:
        async with aclosing(self.events()) as events:
            async for event in events:
                if event.text and event.choice == 0:
                    yield event.text

    async def events(self) -> AsyncGenerator[Event, None]:
        """Everything, of every choice: text, reasoning, tool calls, tokens and logprobs."""
        async with aclosing(self._bursts()) as bursts:
            async for burst in bursts:
                while burst:
                    yield burst.popleft()

    async def _bursts(self) -> AsyncGenerator[deque[Event], None]:
        """The events that are ready together. The caller empties each burst."""
        reading = await self._start()
        with closing(self):
            while self._events or not self._is_over:
                if self._events:
                    yield self._events
                else:
                    self._receive(reading, await reading.ticket.mailbox.take_async(each=True), streamed=True)

    async def wait(self) -> Result[T]:
        """The whole reply, once it is there."""
        reading = await self._start()
        with closing(self):
            while not self._is_over:
                self._receive(reading, await reading.ticket.mailbox.take_async(each=False))
        return reading.result()

    @property
    def result(self) -> Result[T]:
        """The reply as far as it has been read; `await stream.wait()` reads the rest."""
        if self._reading is None:
            raise RuntimeError("This stream has not started: await it, enter it or iterate it first.")
        return self._reading.result()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def _start(self) -> Reading[T]:
        if self._reading is None:
            # Submitting only after the thread is back means that a cancelled task leaves no job behind.
            self._reading = await asyncio.to_thread(self._prepare)
            if not self._is_over:
                self._engine.submit(self._reading.ticket)
        return self._reading
