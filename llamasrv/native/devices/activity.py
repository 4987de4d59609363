"""Tells whether the machine has other work, so that optional work can stay out of its way."""

from __future__ import annotations

import time

import psutil

from llamasrv.native.runtime import threadpool

# The machine is busy when other processes use more than this many cores.
MAX_OTHER_CORES = 0.25
# The system counts CPU time in hundredths of a second, so a shorter period says little.
MIN_PERIOD_SECONDS = 0.5


class Activity:
    """Measures the CPU time of other processes, period by period."""

    def __init__(self) -> None:
        self.start()

    def start(self) -> None:
        """Begin a period."""
        self._started, self._others_at_start = time.monotonic(), _others_seconds()

    def is_busy(self) -> bool:
        """Return whether another model of this process is running, or other processes were in the period just ended."""
        if threadpool.n_working() > 1:
            return True
        if (elapsed := time.monotonic() - self._started) < MIN_PERIOD_SECONDS:
            return False
        before = self._others_at_start
        self.start()
        return self._others_at_start - before > MAX_OTHER_CORES * elapsed

    @staticmethod
    def is_on_battery() -> bool:
        battery = psutil.sensors_battery()
        return battery is not None and battery.power_plugged is False


def _others_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.system + getattr(times, "nice", 0)) - time.process_time()
