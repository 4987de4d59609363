"""The thread that runs an `Embedder`'s forward passes, which a watchdog can time and give up on."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from time import perf_counter
from typing import Any, TypeVar

from llamasrv.errors import ClosedError, LlamasrvError
from llamasrv.native.runtime import threadpool

T = TypeVar("T")


class PassThread:
    """Runs one pass at a time. Any thread may call its methods."""

    def __init__(self) -> None:
        self.busy_since: float | None = None
        """When the present pass began."""
        self.failure: LlamasrvError | None = None
        self._executor = ThreadPoolExecutor(1, "llamasrv-embedder")
        self._waiting: set[Future[Any]] = set()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Queue a pass. Unlike the executor's own future, the result can be failed while the pass runs."""
        self._waiting.add(future := Future[T]())
        future.add_done_callback(self._waiting.discard)
        if self.failure:
            self.abort(self.failure)
        try:
            self._executor.submit(self._run, work, future)
        except RuntimeError:
            future.cancel()
            raise ClosedError("This Embedder is closed.") from None
        return future

    def release_cores(self) -> None:
        """Leave the cores to other models, once the queued passes are done."""
        with suppress(RuntimeError):  # It is closed already.
            self._executor.submit(threadpool.end_work)

    def abort(self, failure: LlamasrvError) -> None:
        """End every call, now and later, with `failure`. It does not wait for the thread, which may be stuck."""
        self.failure = self.failure or failure
        for future in list(self._waiting):
            with suppress(InvalidStateError):
                future.set_exception(type(self.failure)(*self.failure.args))

    def close(self) -> None:
        self.release_cores()
        self._executor.shutdown()

    def _run(self, work: Callable[[], T], future: Future[T]) -> None:
        if future.done():
            return
        self.busy_since = perf_counter()
        # The future is done already if its call was cancelled or aborted meanwhile.
        with suppress(InvalidStateError):
            try:
                result = work()
            except Exception as error:
                self.busy_since = None
                future.set_exception(error)
            else:
                self.busy_since = None
                future.set_result(result)
