"""Admission control: limits on the queue and on the memory of request bodies, past which a request gets a 429."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from fastapi import HTTPException

# The bodies of all the requests that are arriving, queued or running.
MAX_TOTAL_BODY_BYTES = 512 * 2**20


class AdmissionLimits:
    """The totals of all requests in flight, and their limits. Only the event loop touches it."""

    def __init__(self, max_queue: int, slots: Callable[[], int] = lambda: 0) -> None:
        self.max_queue = max_queue
        self.slots = slots
        """Returns how many sequences can run at once, which changes as models load and unload."""
        self.sequences = 0
        """The sequences that are running or queued. A request that has arrived whole counts as at least one."""
        self.body_bytes = 0
        self.uploads: dict[Reservation, asyncio.Timeout] = {}
        """The requests that have sent part of a body, the longest silent first, each with the means to end it."""


class Reservation:
    """One request's share of the `AdmissionLimits`."""

    def __init__(self, limits: AdmissionLimits) -> None:
        self._limits = limits
        self._sequences = 0
        self.body_bytes = 0
        self._upload: asyncio.Timeout | None = None

    def check_queue(self) -> None:
        """Raise a 429 if other requests fill the queue."""
        limits = self._limits
        if limits.sequences - self._sequences >= limits.max_queue + limits.slots():
            raise _too_many_requests("The queue is full. Try again shortly, or raise --max-queue.")

    def reserve_sequences(self, count: int) -> None:
        """Reserve queue capacity for `count` sequences in all, or raise a 429.

        Any free capacity admits the whole request, so that one with more choices than the queue holds can run too.
        """
        if count > self._sequences:
            self.check_queue()
        self._limits.sequences += count - self._sequences
        self._sequences = count

    @asynccontextmanager
    async def receiving(self) -> AsyncIterator[None]:
        """Read the body within this block, which ends with a 429 if another request takes over its memory."""
        try:
            async with asyncio.timeout(None) as self._upload:
                yield
        except TimeoutError:
            raise _bodies_too_large() from None
        finally:
            self._upload = None
            self._limits.uploads.pop(self, None)

    def hold_body(self, size: int) -> None:
        """Count `size` more bytes of the request's body, or raise a 429. Half-sent bodies give way to it."""
        limits = self._limits
        limits.uploads.pop(self, None)
        while limits.body_bytes + size > MAX_TOTAL_BODY_BYTES:
            if not limits.uploads:
                raise _bodies_too_large()
            stalled = next(iter(limits.uploads))
            limits.uploads.pop(stalled).reschedule(0)
            stalled.release()
        self.body_bytes += size
        limits.body_bytes += size
        if self._upload and self._upload.when() is None:
            limits.uploads[self] = self._upload
        elif self._upload:
            raise _bodies_too_large()

    def release(self) -> None:
        """Give back all that is held."""
        self._limits.sequences -= self._sequences
        self._limits.body_bytes -= self.body_bytes
        self._sequences = self.body_bytes = 0


def _bodies_too_large() -> HTTPException:
    held = MAX_TOTAL_BODY_BYTES // 2**20
    return _too_many_requests(f"The requests under way hold {held} MiB already. Try again shortly.")


def _too_many_requests(message: str) -> HTTPException:
    return HTTPException(429, message, {"Retry-After": "1"})
