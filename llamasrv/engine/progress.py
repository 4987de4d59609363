"""Logs how far the prompts that take long have got."""

from __future__ import annotations

import logging
from collections.abc import Iterable

from llamasrv.engine.sequence import Sequence

logger = logging.getLogger("llamasrv.engine")

# A prompt is reported once it has run this long, and then no more often than this.
INTERVAL_SECONDS = 5.0
POLL_SECONDS = 1.0


def report_progress(running: Iterable[Sequence], now: float) -> float:
    """Log a line for each sequence that has been computing its prompt for long, and return when to look again."""
    due = now + POLL_SECONDS
    for sequence in running:
        cached, done, total = sequence.cached or 0, sequence.computed, sequence.prompt_length
        seconds = now - (sequence.stats.admitted or now)
        if cached < done < total and seconds >= INTERVAL_SECONDS:
            due = now + INTERVAL_SECONDS
            logger.info(
                "Processing a prompt: %d of %d tokens (%d%%), %d cached, %.0f tokens/s",
                done,
                total,
                100 * done // total,
                cached,
                (done - cached) / seconds,
            )
    return due
