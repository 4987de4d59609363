"""Times a process's forward passes, to separate them from its own work. They hold nearly all of a machine's noise."""

from __future__ import annotations

import threading
import time
from typing import Any

from llamasrv.native import raw


class Meter:
    """Wraps `raw.llama_process` with a timer for the rest of the process's life. Make only one."""

    def __init__(self) -> None:
        self.forward = 0.0
        self._compute_thread = threading.current_thread()
        self._cpu_seconds: dict[threading.Thread, float] = {}
        raw.library.load()
        process = raw.llama_process

        def timed(context: Any, kind: int, batch: Any, /) -> int:
            self._compute_thread, start = threading.current_thread(), time.perf_counter()
            status = process(context, kind, batch)
            self.forward += time.perf_counter() - start
            return status

        raw.llama_process = timed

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
