"""What a recording notes beside the steps: how each prompt is like earlier ones, and who else used the cores."""

from __future__ import annotations

import time
from collections import deque
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from llamasrv.engine.request import Request

REMEMBERED_PROMPTS = 32
# Text counts as repeated where this many tokens in a row were in the earlier prompt.
RUN = 16
_HASH_WEIGHTS = 1_000_003 ** np.arange(RUN, dtype=np.int64)


class Obstacle(IntEnum):
    """What in a request may keep it from the cache."""

    NONE = 0
    SCOPE = 1
    CACHE_PROMPT = 2
    SEED = 3


class Likeness(NamedTuple):
    """How a sequence's prompt is like the nearest earlier one. It holds counts and no text."""

    job: int
    shared: int
    """The tokens at the start of both."""
    repeated: int
    """The tokens after those that the earlier prompt has too."""
    obstacle: Obstacle


class Cores(NamedTuple):
    """The CPUs that this process may use, and how many of them other processes kept busy."""

    usable: int
    others: float


class PromptHistory:
    """The latest prompts."""

    def __init__(self) -> None:
        self._earlier: deque[tuple[NDArray[np.int64], object]] = deque(maxlen=REMEMBERED_PROMPTS)

    def compare(self, job: int, request: Request) -> Likeness:
        """Return how the request's prompt is like the nearest earlier one, and remember it."""
        tokens, scope = np.array(request.prompt.tokens, np.int64), (request.scope, request.adapter)
        ranked = [(_shared(tokens, other), its == scope, at) for at, (other, its) in enumerate(self._earlier)]
        shared, is_in_scope, nearest = max(ranked, default=(0, True, 0))
        rest = self._earlier[nearest][0][shared:] if ranked else tokens[:0]
        repeated = int(np.isin(_runs(tokens[shared:]), _runs(rest)).sum())
        self._earlier.append((tokens, scope))
        obstacles = {
            Obstacle.SCOPE: not is_in_scope,
            Obstacle.CACHE_PROMPT: not request.reuse_prefix,
            Obstacle.SEED: request.seed is not None,
        }
        return Likeness(job, shared, repeated, next(filter(obstacles.get, obstacles), Obstacle.NONE))


def _shared(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    return int(np.argmax(np.append(first[:length] != second[:length], True)))


def _runs(tokens: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return a hash of each `RUN` tokens in a row."""
    return np.convolve(tokens, _HASH_WEIGHTS, "valid") if len(tokens) >= RUN else tokens[:0]


class CoreWatch:
    """Follows the load that other processes put on this one's CPUs. Those that are `nice` do not count."""

    def __init__(self) -> None:
        process = psutil.Process()
        self._cpus = set(process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(psutil.cpu_count() or 1))
        self._last = self._clocks()

    def read(self) -> Cores:
        """Return the mean since the last reading."""
        before, self._last = self._last, self._clocks()
        elapsed, others = (now - then for now, then in zip(self._last, before, strict=True))
        return Cores(len(self._cpus), round(max(0, others / elapsed), 2) if elapsed > 0.1 else 0)

    def _clocks(self) -> tuple[float, float]:
        times = [cpu for index, cpu in enumerate(psutil.cpu_times(percpu=True)) if index in self._cpus]
        return time.monotonic(), sum(cpu.user + cpu.system for cpu in times) - time.process_time()
