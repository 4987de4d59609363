"""What each step did and how long its phases took. Timings, the draft controller and the profiler all read these."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Work(NamedTuple):
    """One sequence's part in a step. It holds counts and no text."""

    job: int
    """The sequence's id."""
    position: int
    """Where its tokens start in the sequence, which is also how deep the KV cache was."""
    tokens: int
    """Known tokens computed: a chunk of the prompt, or the last sampled token and any that a grammar forced."""
    drafted: int
    accepted: int
    produced: int
    """Output tokens that the step added."""
    is_prefill: bool
    arrived: float
    """When the request was submitted, on the clock of `Step.start`."""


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
    launch: float = 0.0
    """The part of `decode` that it took to start the pass. It is 0 unless the pass is asynchronous."""
    overlap: float = 0.0
    """The next part of `decode`, which the host spent on other work before it waited for the pass."""

    @property
    def end(self) -> float:
        return self.start + self.admit + self.plan + self.draft + self.decode + self.sample + self.text + self.post


@dataclass(slots=True)
class SequenceStats:
    """A sequence's totals over the steps that it took part in."""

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
    """Output tokens that matched the request's predicted output."""


class SequenceUsage(NamedTuple):
    """An immutable copy of a sequence's counts and times, which other threads may read. See `SequenceStats`."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int
    passes: int
    drafted: int
    accepted: int
    arrived: float
    admitted: float | None
    first_token: float | None
    first_tokens: int
    last_token: float


class EngineLimits(NamedTuple):
    """The sizes that an engine was started with."""

    n_ctx: int
    """Tokens in the KV cache."""
    max_model_len: int
    """The most tokens in one sequence."""
    n_batch: int
    n_seq: int
    """Sequences that can run at once."""


class EngineStats(NamedTuple):
    """The load of an engine at one moment."""

    running: int
    waiting: int
    busy_slots: int
    kv_used: int
    """Cells in use, idle cached prefixes included."""
    host_cache_bytes: int
    preemptions: int
