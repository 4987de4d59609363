"""Splits a recording's time into phases, once on the engine's timeline and once on each request's."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from llamasrv.engine.stats import Step, Work
from llamasrv.profiling.tracing.recording import Recording
from llamasrv.recording.recorder import Read

PHASES = {
    "preparing": "validating and tokenizing the first request",
    "queue": "a request has arrived, and the engine is waking",
    "scheduling": "admitting, finding cached prefixes, planning the batch",
    "drafting": "proposing drafts and filling the batch",
    "prefill": "llama.cpp, on prompts",
    "mixed": "llama.cpp, on prefill and decode in one pass",
    "decode": "llama.cpp, on generated tokens",
    "sampling": "samplers, grammars and logprobs",
    "detokenizing": "tokens to text, and stop strings",
    "posting": "handing outputs to callers",
    "delivery": "the engine is done, and the caller is finishing",
    "remainder": "between steps: loop, observers, waiting for the GIL",
    "idle": "no request",
}
NATIVE = ("prefill", "mixed", "decode")
# What a token's latency is made of.
PARTS = ("queue", "scheduling", "drafting", "prefill", "decode", "sampling", "detokenizing", "posting", "remainder")


class Slice(NamedTuple):
    """A stretch of the engine's time in one phase."""

    phase: str
    start: float
    seconds: float
    step: Step | None = None


class Token(NamedTuple):
    """The latency of one token, in seconds. Tokens that one step produced for one request share its time equally."""

    request: int
    position: int
    time: float
    parts: tuple[float, ...]
    """Since the request's previous token, or its arrival, in the order of `PARTS`."""
    delivery: float | None
    """From being posted until the caller had it, which overlaps the next step. None if nobody was waiting for it."""
    batch: int
    """Requests in the pass."""
    tokens_from_pass: int
    """Tokens of this request from the pass."""


def pass_kind(step: Step) -> str:
    """Return whether a step's forward pass was prefill, decode or mixed."""
    kinds = {part.is_prefill for part in step.work}
    if len(kinds) > 1:
        return "mixed"
    return "prefill" if True in kinds else "decode"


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
    """Yield the engine's time from the first call to the last delivery, with no gap and no overlap."""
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
            yield from _delivery_and_idle(previous, arrived, reads, times)
            yield Slice("queue", arrived, step.start - arrived)
        clock, previous = step.start, step
        for phase, seconds in _phases(step, pass_kind(step)):
            yield Slice(phase, clock, seconds, step)
            clock += seconds
    if previous:
        yield next(_delivery_and_idle(previous, float("inf"), reads, times))


def _delivery_and_idle(step: Step, until: float, reads: list[Read], times: list[float]) -> Iterator[Slice]:
    """Yield the two slices after a step that left the engine with nothing to do."""
    sequence_ids = {part.job for part in step.work}
    later = reads[bisect_right(times, step.end) : bisect_right(times, until)]
    delivered = max((read.time for read in later if read.job in sequence_ids), default=step.end)
    yield Slice("delivery", step.end, delivered - step.end)
    yield Slice("idle", delivered, until - delivered)


@dataclass
class _RequestClock:
    """Accumulates the time that one request has spent in each part since its last token."""

    clock: float
    reads: list[Read]
    last_step: int = -2
    next_position: int = -1
    prompt_end: int = -1
    pending: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))

    def add_step(self, index: int, step: Step, work: Work) -> None:
        self.pending["remainder" if index == self.last_step + 1 else "queue"] += step.start - self.clock
        for phase, seconds in _phases(step, "prefill" if work.is_prefill else "decode"):
            self.pending[phase] += seconds
        self.clock, self.last_step = step.end, index
        if work.is_prefill:
            self.prompt_end = work.position + work.tokens

    def emit_tokens(self, step: Step, work: Work) -> Iterator[Token]:
        parts = tuple(seconds / work.produced for seconds in self.pending.values())
        self.pending = dict.fromkeys(PARTS, 0.0)
        first = work.position + work.tokens
        # Under logprobs, tokens that a grammar forced come out only with the pass that scores them.
        first = self.next_position if work.position < self.next_position < first else first
        # A pass that scores a branch of some choices gives tokens in the branch's place.
        first = work.position if work.position == max(self.next_position, self.prompt_end) else first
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
    """Yield every token's latency. A pass counts in full for each request in it, as each waited for all of it."""
    reads = defaultdict(list)
    for read in recording.reads:
        reads[read.job].append(read)
    requests: dict[int, _RequestClock] = {}
    for index, step in enumerate(recording.steps):
        for work in step.work:
            if work.job not in requests:
                since = min(work.arrived, step.start) if work.is_prefill else step.start
                requests[work.job] = _RequestClock(since, reads[work.job])
            request = requests[work.job]
            request.add_step(index, step, work)
            if work.produced:
                yield from request.emit_tokens(step, work)
