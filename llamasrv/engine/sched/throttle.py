"""Keeps a request whose own work is slow, such as its grammar's or its sampler's, from stalling the others."""

from __future__ import annotations

from collections import abc, defaultdict
from weakref import WeakKeyDictionary

from llamasrv.engine.output.queue import OutputQueue
from llamasrv.engine.sched.schedulable import S
from llamasrv.errors import DecodeError

# A request whose choices together take longer than this in a step sits out this many times as long, while others run.
SLOW_SECONDS = 0.1
PAUSE_FACTOR = 4
# Beside other requests, a step takes as many of one's choices as fit in this time, and at first only this many.
MAX_STEP_SECONDS = 0.25
FIRST_CHOICES = 2
# A choice that takes longer than this for one step is ended: beside other requests, and alone.
MAX_SECONDS = 1.0
MAX_SECONDS_ALONE = 10.0


class Throttle:
    """Judges each step's `Schedulable.own_seconds`. Those are CPU time, so a busy machine makes no request look slow.

    A request is known by its output queue, which its choices share.
    """

    def __init__(self) -> None:
        self._resume_at: dict[OutputQueue, float] = {}
        """When each paused request may run again, on the clock of `Step.start`."""
        self._max_choices = WeakKeyDictionary[OutputQueue, int]()

    def paused(self, ready: abc.Sequence[S], now: float) -> list[S]:
        """Return those of `ready` that should sit out this step. It is never all of them."""
        if self._resume_at:
            self._resume_at = {request: at for request, at in self._resume_at.items() if at > now}
        if len(ready) < 2 or not (self._resume_at or any(s.output_queue.n_choices > 1 for s in ready)):
            return []
        requests = _by_request(ready)
        if len(requests) == 1:
            return []
        is_any_awake = not requests.keys() <= self._resume_at.keys()
        paused = []
        for request, choices in requests.items():
            if is_any_awake and request in self._resume_at:
                paused += choices
            elif len(choices) > (most := self._max_choices.get(request, FIRST_CHOICES)):
                paused += sorted(choices, key=lambda choice: choice.stats.passes)[most:]
        return paused

    def review(self, sequences: abc.Sequence[S], everyone: abc.Iterable[S], now: float) -> list[tuple[S, DecodeError]]:
        """Pace the requests of a step by the time that they took. Return the sequences to end, each with the reason."""
        total, has_choices = 0.0, False
        for sequence in sequences:
            total += sequence.own_seconds
            has_choices = has_choices or sequence.output_queue.n_choices > 1
        if has_choices or total > SLOW_SECONDS:
            for request, choices in _by_request(sequences).items():
                self._pace(request, choices, now)
        too_slow = _too_slow(sequences, everyone) if total > SLOW_SECONDS else []
        for sequence in sequences:
            sequence.own_seconds = 0.0
        return too_slow

    def _pace(self, request: OutputQueue, choices: list[S], now: float) -> None:
        seconds = sum(choice.own_seconds for choice in choices)
        if seconds > SLOW_SECONDS:
            self._resume_at[request] = now + PAUSE_FACTOR * seconds
        # Choices that are still in their prompts have not shown what they cost.
        n_sampled = sum(choice.stats.first_token is not None for choice in choices)
        if n_sampled and request.n_choices > 1:
            self._max_choices[request] = max(1, int(n_sampled * MAX_STEP_SECONDS / max(seconds, 1e-6)))


def _by_request(sequences: abc.Iterable[S]) -> dict[OutputQueue, list[S]]:
    requests = defaultdict[OutputQueue, list[S]](list)
    for sequence in sequences:
        requests[sequence.output_queue].append(sequence)
    return requests


def _too_slow(sequences: abc.Sequence[S], everyone: abc.Iterable[S]) -> list[tuple[S, DecodeError]]:
    """Take drafts from the slow sequences, and return those that are too slow to go on."""
    is_alone = len({sequence.output_queue for sequence in (*sequences, *everyone)}) == 1
    limit, too_slow = MAX_SECONDS_ALONE if is_alone else MAX_SECONDS, []
    for sequence in sequences:
        seconds = sequence.own_seconds
        # Drafts are dropped first, since each makes the grammar check up to a few dozen tokens.
        if seconds > SLOW_SECONDS and not (is_alone and sequence.is_repeatable):
            sequence.may_draft = False
        # Prompts are exempt: scoring one handles many tokens in a step, and the first token pays for set-up.
        if seconds > limit and sequence.computed > sequence.prompt_length:
            problem = f"This request's grammar, sampler and stop strings took {seconds:.1f} s for one step"
            too_slow.append((sequence, DecodeError(f"{problem}, and may take {limit:g} s. Simplify them.")))
    return too_slow
