"""Logs how far the prompts that take long have got."""

from __future__ import annotations

import logging
from collections.abc import Iterable

from llamasrv.engine.sequence import Sequence

logger = logging.getLogger("llamasrv.engine")

# A prompt is reported once it has run this long, and then no more often than this.
INTERVAL_SECONDS = 5.0
POLL_SECONDS = 1.0


class PrefillProgress:
    """A step compares its clock with `due`, and calls `report` only once that has passed."""

    def __init__(self) -> None:
        self.due = 0.0

    def report(self, running: Iterable[Sequence], now: float) -> None:
        """Log one line for each sequence that has long been at its prompt, unless it is still waiting for its turn."""
        self.due = now + POLL_SECONDS
        for sequence in running:
            stats, cached, done, total = sequence.stats, sequence.cached or 0, sequence.computed, sequence.prompt_length
            seconds = now - (stats.admitted or now)
            if cached < done < total and seconds >= INTERVAL_SECONDS:
                self.due = now + INTERVAL_SECONDS
                logger.info(
                    "Processing a prompt: %d of %d tokens (%d%%), %d cached, %.0f tokens/s",
                    done,
                    total,
                    100 * done // total,
                    cached,
                    (done - cached) / seconds,
                )
