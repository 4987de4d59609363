"""Accounts for a recording's time twice: along the engine's clock, and along each request's."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from llamasrv.engine.records import Step, Work
from llamasrv.profiling.recording import Read, Recording

PHASES = {
    "preparing": "validating and tokenizing the first request",
    "queue": "a request has arrived, and the engine is waking",
    "scheduling": "admitting, finding cached prefixes, planning the batch",
    "drafting": "proposing drafts and filling the batch",
    "prefill": "llama.cpp, on prompts",
    "mixed": "llama.cpp, on prompts and replies in one pass",
    "decode": "llama.cpp, on replies",
    "sampling": "samplers, grammars and logprobs",
    "detokenizing": "tokens to text, and stop strings",
    "posting": "handing deltas to readers",
    "delivery": "the engine is done, and the reader is finishing",
    "remainder": "between steps: loop, observers, waiting for the GIL",
    "idle": "no request",
}
NATIVE = ("prefill", "mixed", "decode")
# What a token's latency is made of.
PARTS = ("queue", "scheduling", "drafting", "prefill", "decode", "sampling", "detokenizing", "posting", "remainder")


class Slice(NamedTuple):
    phase: str
    start: float
    seconds: float
    step: Step | None = None


class Token(NamedTuple):
    """Tokens that one step produced for one request share its time equally. Times are in seconds."""

    request: int
    position: int
    time: float
    parts: tuple[float, ...]
    """Since the request's previous token, or its arrival, in the order of `PARTS`."""
    delivery: float | None
    """From being posted until the reader had it, which overlaps the next step. None if nobody was waiting for it."""
    batch: int
    """Requests in the pass."""
    together: int
    """Tokens of this request from the pass."""


def pass_kind(step: Step) -> str:
    kinds = {part.is_prefill for part in step.work}
    return "mixed" if len(kinds) > 1 else "prefill" if True in kinds else "decode"


def _phases(step: Step, forward: str) -> tuple[tuple[str, float], ...]:
    return (
        ("scheduling", step.admit + step.plan),
        ("drafting", step.draft),
        (forward, step.decode),
        ("sampling", step.sample),
        ("detokenizing", step.text),
        ("posting", step.post),
    )


def slices(recording: Recording) -> Iterator[Slice]:
    """The engine's time from the first call to the last delivery, with no gap and no overlap."""
    reads = sorted(recording.reads, key=lambda read: read.time)
    times = [read.time for read in reads]
    previous: Step | None = None
    for step in recording.steps:
        arrived = min((part.arrived for part in step.work), default=step.start)
        if previous is None:
            # In a file that has rolled over, the first requests arrived before what it holds.
            clock = min(arrived, step.start) if pass_kind(step) == "prefill" else step.start
            if recording.called is not None:
                yield Slice("preparing", recording.called, clock - recording.called)
            yield Slice("queue", clock, step.start - clock)
        elif arrived <= previous.end:
            yield Slice("remainder", previous.end, step.start - previous.end)
        else:
            arrived = min(arrived, step.start)
            yield from _after(previous, arrived, reads, times)
            yield Slice("queue", arrived, step.start - arrived)
        clock, previous = step.start, step
        for phase, seconds in _phases(step, pass_kind(step)):
            yield Slice(phase, clock, seconds, step)
            clock += seconds
    if previous:
        yield next(_after(previous, float("inf"), reads, times))


def _after(step: Step, until: float, reads: list[Read], times: list[float]) -> Iterator[Slice]:
    """The time after a step that left the engine with nothing to do."""
    jobs = {part.job for part in step.work}
    later = reads[bisect_right(times, step.end) : bisect_right(times, until)]
    delivered = max((read.time for read in later if read.job in jobs), default=step.end)
    yield Slice("delivery", step.end, delivered - step.end)
    yield Slice("idle", delivered, until - delivered)


@dataclass
class _Request:
    clock: float
    reads: list[Read]
    last_step: int = -2
    next_position: int = -1
    owed: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))

    def take_part(self, index: int, step: Step, work: Work) -> None:
        self.owed["remainder" if index == self.last_step + 1 else "queue"] += step.start - self.clock
        for phase, seconds in _phases(step, "prefill" if work.is_prefill else "decode"):
            self.owed[phase] += seconds
        self.clock, self.last_step = step.end, index

    def produce(self, step: Step, work: Work) -> Iterator[Token]:
        parts = tuple(seconds / work.produced for seconds in self.owed.values())
        self.owed = dict.fromkeys(PARTS, 0.0)
        first = work.position + work.tokens
        # Under logprobs, tokens that a grammar forced come out only with the pass that scores them.
        first = self.next_position if work.position < self.next_position < first else first
        self.next_position = first + work.produced
        for position in range(first, self.next_position):
            delivery = self._delivery(position, step.end - step.post)
            yield Token(work.job, position, step.end, parts, delivery, len(step.work), work.produced)

    def _delivery(self, position: int, posted: float) -> float | None:
        index = bisect_right(self.reads, position, key=lambda read: read.end)
        if index == len(self.reads):
            return None
        read = self.reads[index]
        return read.time - posted if read.streamed or read.end == position + 1 else None


def tokens(recording: Recording) -> Iterator[Token]:
    """A pass counts in full for each request in it, because each of them waited for all of it."""
    reads = defaultdict(list)
    for read in recording.reads:
        reads[read.job].append(read)
    requests: dict[int, _Request] = {}
    for index, step in enumerate(recording.steps):
        for work in step.work:
            if work.job not in requests:
                since = min(work.arrived, step.start) if work.is_prefill else step.start
                requests[work.job] = _Request(since, reads[work.job])
            request = requests[work.job]
            request.take_part(index, step, work)
            if work.produced:
                yield from request.produce(step, work)
