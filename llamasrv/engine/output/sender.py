"""Sends the sequences' output to their readers: when it is detokenized, when a reader is woken, and errors."""

from __future__ import annotations

import logging
from collections import abc
from collections.abc import Callable
from time import perf_counter, thread_time

from llamasrv.engine.output.queue import Delta
from llamasrv.engine.sequence import Sequence
from llamasrv.errors import DecodeError

logger = logging.getLogger("llamasrv.engine")

Output = tuple[Sequence, Delta, bool]
"""A sequence, its delta, and whether to wake its reader."""


class Sender:
    """Wakes a reader at most once in `interval` seconds, and at once for its first and last tokens.

    Readers run beside the next forward pass, and with no core to spare they take their time from it.
    """

    def __init__(self, remove: Callable[[Sequence], None], interval: float = 0) -> None:
        """`remove` is called for each sequence that has ended or failed."""
        self._remove = remove
        self._interval = interval
        self._deferred: list[Sequence] = []
        """The sequences whose output is due, and is to be sent during the next forward pass."""

    def send(self, sequence: Sequence) -> None:
        """Send whatever a sequence has ready, at once."""
        if delta := sequence.detokenize():
            self.post([(sequence, delta, True)])

    def collect(self, sequences: abc.Iterable[Sequence], next_step_end: float, *, can_defer: bool) -> list[Output]:
        """Return the output that is needed now. A stream is due if its interval would expire during the next step.

        Text that could end a sequence decides the next batch, and a first token is awaited. With `can_defer`, other
        text waits for `send_deferred`.
        """
        chosen, due_if_before = [], next_step_end - self._interval
        for sequence in sequences:
            is_due = sequence.flushed_at <= due_if_before
            if sequence.finish_reason or sequence.request.stop:
                chosen.append((sequence, is_due))
            elif is_due and can_defer and sequence.stats.first_token is not None:
                self._deferred.append(sequence)
            elif is_due:
                chosen.append((sequence, True))
        return self._detokenize(chosen)

    def send_deferred(self) -> None:
        deferred, self._deferred = self._deferred, []
        self.post(self._detokenize([(sequence, True) for sequence in deferred]))

    def post(self, outputs: list[Output]) -> None:
        for sequence, delta, wake in outputs:
            if delta.outcome:
                self._remove(sequence)
            try:
                # The usage goes first, so that a reader who has the last delta has the final usage too.
                sequence.report_usage()
                sequence.output_queue.post(delta, wake=wake)
            except Exception as error:
                self.fail(sequence, error)

    def fail(self, sequence: Sequence, error: Exception) -> None:
        """End one sequence's request with an error."""
        if not isinstance(error, DecodeError):
            logger.error("A reply failed", exc_info=error)
        # The sequence may be in the forward pass that is under way, whose sampling then skips it.
        sequence.error = error
        self._remove(sequence)
        sequence.output_queue.close(DecodeError(str(error) or type(error).__name__))

    def _detokenize(self, chosen: list[tuple[Sequence, bool]]) -> list[Output]:
        outputs, now = [], perf_counter()
        for sequence, is_due in chosen:
            if not sequence.slot:
                continue
            # Detokenizing is timed only with stop strings, since nothing else can make it slow.
            start = thread_time() if sequence.request.stop else None
            try:
                if delta := sequence.detokenize():
                    outputs.append((sequence, delta, is_due))
                    if is_due:
                        sequence.flushed_at = now
            except Exception as error:
                self.fail(sequence, error)
            if start is not None:
                sequence.own_seconds += thread_time() - start
        return outputs
