"""Runs many chats at once, and hands over each one's result or error as it ends."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import Generic

from llamasrv._progress import progress
from llamasrv.api.input.processor import Messages, Output
from llamasrv.api.options import ChatOptions
from llamasrv.api.output.processor import OutputProcessor
from llamasrv.api.results import Result, T
from llamasrv.api.runtime import Runtime
from llamasrv.api.streams import Stream
from llamasrv.errors import DecodeError, RequestError

ItemError = RequestError | DecodeError
"""The errors that fail one item, and leave the others running."""
Finished = tuple[int, Result[T] | ItemError]

# With this many requests for each of the engine's sequences, a slot that falls free never waits for the caller.
_QUEUED_PER_SEQUENCE = 4


class BatchRun(Generic[T]):
    """One batch. It holds the state, so that the sync and async forms differ only in how they wait.

    A lazy run reads its input only as fast as the engine works. Any other checks all of it before it starts.
    """

    def __init__(
        self,
        owner: object,
        runtime: Runtime,
        conversations: Iterable[Messages],
        output: Output[T],
        options: ChatOptions,
        *,
        progress: bool,
        is_lazy: bool = False,
        raises: bool = False,
    ) -> None:
        engine, input_processor = runtime.engine, runtime.input_processor
        input_processor.check_batch(conversations, output, options)
        self._owner, self._engine, self._raises, self._shows_progress = owner, engine, raises, progress
        self._prepare_one = partial(input_processor.chat, output=output, given=options)
        self._unread: Iterator[tuple[int, Messages]] = enumerate(conversations)
        self._total = len(conversations) if isinstance(conversations, Sized) else None
        self._window = _QUEUED_PER_SEQUENCE * engine.limits.n_seq if is_lazy else None
        self._running: dict[int, Stream[T] | ItemError] = {}
        self._n_finished = 0

    def results(self) -> Generator[Finished[T], None, None]:
        """Yield each item's index and outcome, in the order in which they end."""
        ended = SimpleQueue[int]()
        with closing(self):
            self._submit(self._prepare(), ended.put)
            with self._progress() as report:
                while self._running:
                    yield self._take(ended.get(), report)
                    if self._window:
                        self._submit(self._prepare(), ended.put)

    async def results_async(self) -> AsyncGenerator[Finished[T], None]:
        """As `results`, without blocking the event loop."""
        loop, ended = asyncio.get_running_loop(), asyncio.Queue[int]()

        def on_end(index: int) -> None:
            with suppress(RuntimeError):  # The caller's loop has been closed.
                loop.call_soon_threadsafe(ended.put_nowait, index)

        with closing(self):
            self._submit(await asyncio.to_thread(self._prepare), on_end)
            with self._progress() as report:
                while self._running:
                    yield self._take(await ended.get(), report)
                    if self._window:
                        self._submit(await asyncio.to_thread(self._prepare), on_end)

    def close(self) -> None:
        """Cancel what is still running."""
        for stream in self._running.values():
            if isinstance(stream, Stream):
                stream.close()
        self._running = {}

    def _progress(self) -> AbstractContextManager[Callable[[float], None]]:
        total = self._total if self._window else len(self._running)
        return progress("Generating", total) if self._shows_progress else nullcontext(lambda done: None)

    def _prepare(self) -> dict[int, OutputProcessor[T] | ItemError]:
        """Validate, render and tokenize as many more items as the window has room for."""
        prepared: dict[int, OutputProcessor[T] | ItemError] = {}
        for index, messages in islice(self._unread, self._window and self._window - len(self._running)):
            try:
                prepared[index] = self._prepare_one(messages)
            except RequestError as error:
                prepared[index] = self._failed(index, error)
        return prepared

    def _submit(self, prepared: dict[int, OutputProcessor[T] | ItemError], on_end: Callable[[int], None]) -> None:
        handles = []
        for index, item in prepared.items():
            if isinstance(item, OutputProcessor):
                self._running[index] = Stream(self._owner, item)
                item.handle.output_queue.when_finished(partial(on_end, index))
                handles.append(item.handle)
            else:
                self._running[index] = item
                on_end(index)
        if handles:
            self._engine.submit(*handles)

    def _take(self, index: int, report: Callable[[float], None]) -> Finished[T]:
        item = self._running.pop(index)
        self._n_finished += 1
        report(self._n_finished)
        try:
            return index, item.result if isinstance(item, Stream) else item
        except (RequestError, DecodeError) as error:
            if self._engine.failure:
                raise
            return index, self._failed(index, error)

    def _failed(self, index: int, error: ItemError) -> ItemError:
        """Name the item in `error`, and then raise or return it."""
        advice = " To keep the other results, pass return_exceptions=True." if self._raises else ""
        error.args = (f"conversations[{index}]: {error}{advice}",)
        if self._raises:
            raise error
        return error.with_traceback(None)


def in_order(finished: Iterable[Finished[T]]) -> list[Result[T] | ItemError]:
    """Return the outcomes in the order of the input."""
    return [outcome for _, outcome in sorted(finished, key=lambda pair: pair[0])]
