"""Times a process's forward passes, to separate them from its own work. They hold nearly all of a machine's noise."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from llamasrv.native import raw

T = TypeVar("T")


class Meter:
    """Wraps `llama_process` and `llama_synchronize` with a timer for the rest of the process's life. Make only one."""

    def __init__(self) -> None:
        self.forward = 0.0
        self._compute_thread = threading.current_thread()
        self._cpu_seconds: dict[threading.Thread, float] = {}
        raw.library.load()
        raw.llama_process = self._timed(raw.llama_process)
        # On a GPU, most of a pass is spent waiting for it.
        raw.llama_synchronize = self._timed(raw.llama_synchronize)

    def _timed(self, function: Callable[..., T]) -> Callable[..., T]:
        def timed(*arguments: Any) -> T:
            self._compute_thread, start = threading.current_thread(), time.perf_counter()
            result = function(*arguments)
            self.forward += time.perf_counter() - start
            return result

        return timed

    def read(self, *, without: threading.Thread | None = None) -> tuple[float, float]:
        """Return the seconds so far inside forward passes, and the CPU seconds of the Python threads that run none.

        With no core to spare, those threads take their time from the passes, where it would hide in the noise.
        """
        # macOS has no clock for another thread, and its efficiency cores are spare.
        if hasattr(time, "pthread_getcpuclockid"):
            for thread in threading.enumerate():
                if thread.ident and thread not in (self._compute_thread, without):
                    self._cpu_seconds[thread] = time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
        return self.forward, sum(self._cpu_seconds.values())
