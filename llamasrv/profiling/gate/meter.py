"""Separates a rung's own work from llama.cpp's forward passes, in which nearly all of a machine's noise lies."""

from __future__ import annotations

import threading
import time
from typing import Any

from llamasrv.native import raw


class Meter:
    """One for each process. It keeps counting for as long as that lives."""

    def __init__(self) -> None:
        self.forward = 0.0
        self._decoder = threading.current_thread()
        self._busy: dict[threading.Thread, float] = {}
        raw.library.load()
        decode = raw.llama_decode

        def timed(context: Any, batch: Any, /) -> int:
            self._decoder, start = threading.current_thread(), time.perf_counter()
            status = decode(context, batch)
            self.forward += time.perf_counter() - start
            return status

        raw.llama_decode = timed

    def read(self, *, without: threading.Thread | None = None) -> tuple[float, float]:
        """The seconds so far inside forward passes, and the CPU seconds of the Python threads that run none.

        With no core to spare, those threads take their time from the passes, where it would hide in the noise.
        """
        # macOS has no clock for another thread, and its efficiency cores are spare.
        if hasattr(time, "pthread_getcpuclockid"):
            for thread in threading.enumerate():
                if thread.ident and thread not in (self._decoder, without):
                    self._busy[thread] = time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
        return self.forward, sum(self._busy.values())
