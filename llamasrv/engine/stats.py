"""What each step did and how long its phases took. Timings, the draft controller and the profiler all read these."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Work(NamedTuple):
    """One job's part in a step. It holds counts and no text."""

    job: int
    position: int
    """Where its tokens start in the sequence, which is also how deep the KV cache was."""
    tokens: int
    """Known tokens computed: a chunk of the prompt, or the last drawn token and any that a grammar forced."""
    drafted: int
    accepted: int
    produced: int
    """Tokens of the reply that came out."""
    is_prefill: bool
    arrived: float
    """When the job was submitted, on the clock of `Step.start`."""


class Step(NamedTuple):
    """`start` is a `time.perf_counter` reading. The phases follow it back to back, in this order, in seconds."""

    start: float
    admit: float
    plan: float
    draft: float
    decode: float
    sample: float
    text: float
    post: float
    work: tuple[Work, ...]
    waiting: int
    kv_used: int

    @property
    def end(self) -> float:
        return self.start + self.admit + self.plan + self.draft + self.decode + self.sample + self.text + self.post


@dataclass(slots=True)
class Tally:
    """A job's sum over the steps that it took part in."""

    arrived: float = 0.0
    admitted: float | None = None
    first_token: float | None = None
    first_tokens: int = 0
    """How many tokens were out by `first_token`: more than one after a draft or under a grammar."""
    last_token: float = 0.0
    passes: int = 0
    drafted: int = 0
    accepted: int = 0
    predicted: int = 0
    """Tokens of the reply that the caller's prediction foresaw."""
