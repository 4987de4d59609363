"""A reply as it is generated. A call that does not stream is one of these, read to its end."""

from __future__ import annotations

import asyncio
import copy
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import Executor
from contextlib import aclosing, closing, contextmanager
from contextvars import copy_context
from typing import Any, Generic, Self

from llamasrv.api.output.processor import OutputProcessor
from llamasrv.api.results import Event, Result, T
from llamasrv.engine.core import Engine
from llamasrv.engine.output.queue import Delta
from llamasrv.errors import LlamasrvError

# The profiler's hook. Each is called on the reader's thread, with the deltas just read and whether they were streamed.
listeners: list[Callable[[OutputProcessor[Any], list[Delta], bool], None]] = []


def _without_traceback(error: Exception) -> Exception:
    """Copy an error, whose traceback would keep a stream and its model alive. Only ours are sure to be copyable."""
    return copy.copy(error) if isinstance(error, LlamasrvError) else error


class _BaseStream(Generic[T]):
    """What the sync and async streams share: the unread events, and cancellation.

    A stream may have several readers, such as a loop and a wait for the result. The output queue serves only one, so
    they take turns, and each reads for all.
    """

    processor: OutputProcessor[T] | None = None
    _is_over = False
    _is_iterated = False
    _error: Exception | None = None

    def __init__(self, owner: object) -> None:
        self._owner = owner  # An LLM stops its engine when it is dropped, and this may be the last reference.
        self._events: deque[Event] = deque()

    def close(self) -> None:
        """Stop generating. What was read so far stays in `result`."""
        if self.processor and not self._is_over:
            self.processor.handle.cancel()
            self.processor.handle.output_queue.close()
        self._is_over = True

    def __del__(self) -> None:
        # Calling close() could deadlock, as the collector may run on a thread that holds the output queue's lock.
        if self.processor and not self._is_over:
            self.processor.handle.cancel()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Close the stream after the block, and raise an error that another reader met meanwhile."""
        earlier_error = self._error
        with closing(self):
            yield
        if self._error and not earlier_error:
            raise _without_traceback(self._error)

    def _fail(self, error: Exception) -> None:
        self._error = _without_traceback(error)

    def _receive(self, processor: OutputProcessor[T], deltas: list[Delta], *, streamed: bool) -> None:
        self._events += processor.read(deltas, streamed=streamed)
        for listener in listeners:
            listener(processor, deltas, streamed)
        self._is_over = self._is_over or not deltas


class Stream(_BaseStream[T]):
    """Iterates as the first choice's text. Leaving the loop early, or the `with` block, cancels the rest."""

    def __init__(self, owner: object, processor: OutputProcessor[T]) -> None:
        super().__init__(owner)
        self.processor: OutputProcessor[T] = processor
        self._is_taking = False
        self._taken = threading.Condition()

    def __iter__(self) -> Iterator[str]:
        with closing(self.events()) as events:
            for event in events:
                if event.text and event.choice == 0:
                    yield event.text

    def events(self) -> Generator[Event, None, None]:
        """Yield the events of every choice: text, reasoning, tool calls, tokens and logprobs."""
        self._is_iterated = True
        with self._reading():
            while not self._is_over or self._events:
                try:
                    event = self._events.popleft()
                except IndexError:
                    event = None
                if event:
                    yield event
                else:
                    self._read(wants_events=True)

    @property
    def result(self) -> Result[T]:
        """The whole reply. Waits for whatever is still to come."""
        with self._reading():
            while not self._is_over:
                self._read(wants_events=False)
        return self.processor.result()

    def _read(self, *, wants_events: bool) -> None:
        """Receive the next deltas, or wait for the thread that is doing so."""
        with self._taken:
            if self._is_over or (wants_events and self._events):
                return
            if self._is_taking:
                self._taken.wait()
                return
            self._is_taking = True
        try:
            streamed = self._is_iterated
            deltas = self.processor.handle.output_queue.take(streaming=streamed)
            self._receive(self.processor, deltas, streamed=streamed)
        except Exception as error:
            self._fail(error)
            raise
        finally:
            with self._taken:
                self._is_taking = False
                self._taken.notify_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_BaseStream[T]):
    """As `Stream`. It starts, and raises for bad input, when it is first awaited, entered or iterated."""

    def __init__(self, owner: object, engine: Engine, prepare: Callable[[], OutputProcessor[T]]) -> None:
        super().__init__(owner)
        self._engine = engine
        self._lock = asyncio.Lock()
        self._wait_for_end: asyncio.Timeout | None = None
        self._is_submitted = False
        self._prepare = prepare

    async def __aiter__(self) -> AsyncIterator[str]:
        async with aclosing(self.events()) as events:
            async for event in events:
                if event.text and event.choice == 0:
                    yield event.text

    async def events(self) -> AsyncGenerator[Event, None]:
        """Yield the events of every choice: text, reasoning, tool calls, tokens and logprobs."""
        async with aclosing(self.bursts()) as bursts:
            async for burst in bursts:
                while burst:
                    yield burst.popleft()

    async def bursts(self) -> AsyncGenerator[deque[Event], None]:
        """Yield the events that are ready together, as a queue that the caller must empty."""
        self._is_iterated = True
        if waiting := self._wait_for_end:
            self._wait_for_end = None
            waiting.reschedule(0)
        processor = await self._start()
        with self._reading():
            while self._events or not self._is_over:
                if self._events:
                    yield self._events
                else:
                    await self._read(processor, wants_events=True)

    async def wait(self) -> Result[T]:
        """The whole reply, once it is there."""
        processor = await self._start()
        with self._reading():
            while not self._is_over:
                await self._read(processor, wants_events=False)
        return processor.result()

    async def _read(self, processor: OutputProcessor[T], *, wants_events: bool) -> None:
        """Receive the next deltas, unless another task does so first."""
        async with self._lock:
            if self._is_over or (wants_events and self._events):
                return
            try:
                if self._is_iterated:
                    self._receive(
                        processor, await processor.handle.output_queue.take_async(streaming=True), streamed=True
                    )
                else:
                    await self._read_at_end(processor)
            except Exception as error:
                self._fail(error)
                raise

    async def _read_at_end(self, processor: OutputProcessor[T]) -> None:
        """Sleep until the reply is whole, and receive it. A task that starts to iterate cuts the sleep short."""
        try:
            async with asyncio.timeout(None) as self._wait_for_end:
                deltas = await processor.handle.output_queue.take_async(streaming=False)
        except TimeoutError:
            return
        finally:
            self._wait_for_end = None
        self._receive(processor, deltas, streamed=False)

    @property
    def result(self) -> Result[T]:
        """The reply as far as it has been read; `await stream.wait()` reads the rest."""
        if self.processor is None:
            raise RuntimeError("This stream has not started: await it, enter it or iterate it first.")
        return self.processor.result()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def prepare(self, executor: Executor | None = None) -> OutputProcessor[T]:
        if self.processor is None:
            processor = await asyncio.get_running_loop().run_in_executor(executor, copy_context().run, self._prepare)
            # Another task may have been quicker, and have submitted its own.
            self.processor = self.processor or processor
        return self.processor

    async def _start(self) -> OutputProcessor[T]:
        # Submitting only after the thread is back means that a cancelled task leaves no request behind.
        processor = await self.prepare()
        if not (self._is_submitted or self._is_over):
            self._is_submitted = True
            self._engine.submit(processor.handle)
        return processor
