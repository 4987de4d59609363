"""What the scheduler knows of a request: the tokens it has, and how many of them are computed."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from llamasrv.engine.kv.media_spans import TEXT, MediaSpans
from llamasrv.engine.kv.slot import CacheSlot
from llamasrv.engine.output.logprobs import Logprob
from llamasrv.engine.output.queue import OutputQueue
from llamasrv.engine.stats import SequenceStats

# From about this length, a prefix is worth a checkpoint, or a step's wait while another sequence computes it.
MIN_SHARED_PREFIX = 16
_ids = itertools.count(1)


class Schedulable:
    """A sequence without its sampler and its text, so that the scheduler can be tested without a model.

    There is no prefill phase and no decode phase. Each step computes some of the tokens that are known and not yet in
    the KV cache, whether they are the prompt's, sampled, forced by a grammar, or lost to a preemption.
    """

    def __init__(
        self,
        prompt: Iterable[int],
        output_queue: OutputQueue,
        *,
        spans: MediaSpans = TEXT,
        adapter: Hashable = None,
        scope: Hashable = None,
        is_seeded: bool = False,
    ) -> None:
        self.id = next(_ids)
        self.tokens = array("i", prompt)
        self.prompt_length = len(self.tokens)
        self.output_queue = output_queue
        """The choices of one request share it."""
        self.stats = SequenceStats()
        self.own_seconds = 0.0
        """The CPU time of its grammar, sampler, proposals and text in this step."""
        self.may_draft = True
        self.spans = spans
        self.has_causal_tiles = False
        """Whether its images' tiles may be cut into chunks of any size."""
        self.adapter = adapter
        self.scope = (scope, adapter) if adapter else scope
        """Sequences share cached prefixes and n-gram history only within a scope."""
        self.reuse_prefix = True
        """Whether it may start from a cached prefix."""
        self.is_seeded = is_seeded
        """On an idle engine, a seeded sequence's batches must depend on neither timing nor earlier traffic.

        Logprobs can move by up to 0.3 with the shape of the batch, so the same seed alone does not give the same text.
        It is cleared for one that runs alone on batch-invariant kernels.
        """
        self.is_repeatable = is_seeded
        """Whether it is seeded and arrived while nothing ran, so that its output is promised to repeat."""
        self.next_logprob: int | None = None
        """If it reports logprobs, the index of the first token that has none yet."""
        self.prompt_scores: list[Logprob] | None = None
        """If it reports logprobs for all of its prompt, those that it has so far."""
        self.n_alternatives = 0
        self.min_awaited = MIN_SHARED_PREFIX
        """The fewest tokens of a common prefix that are worth waiting for."""
        self.slot: CacheSlot | None = None
        self.cached: int | None = None
        """The prompt tokens found in a cache when it was first admitted."""
        self.times_overtaken = 0
        """How many later sequences were admitted while it waited."""
        self.awaited_prefix = 0
        """The length of the common prefix that it has been waiting for another sequence to compute."""
        self.last_scheduled = 0
        """The clock of `BatchGroups` when it was last in a batch."""

    @property
    def computed(self) -> int:
        """How many of its tokens are in the KV cache."""
        return self.slot.length if self.slot else 0

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_at_image(self) -> bool:
        """Whether its first uncomputed token is part of an image."""
        span = self.spans.next_span(self.computed)
        return span is not None and span.start <= self.computed

    @property
    def first_logits_position(self) -> int:
        """The first position whose logits are needed. Caches hold no logits, so a cache hit must end here."""
        return (len(self.tokens) if self.next_logprob is None else self.next_logprob) - 1

    @property
    def max_cached_length(self) -> int:
        """How many of its tokens may come from a cache. After a preemption, it always resumes where it can."""
        return self.first_logits_position if self.reuse_prefix or self.cached is not None else 0


S = TypeVar("S", bound=Schedulable)


@dataclass(slots=True)
class ScheduledChunk(Generic[S]):
    """One sequence's part of a batch: `count` of its tokens from `position`, then any draft tokens."""

    sequence: S
    slot: CacheSlot
    position: int
    count: int
    n_logits: int
    """How many of the `count`, at their end, get logits. Every draft token gets them too."""
    draft: list[int] = field(default_factory=list)
    is_image: bool = False
    batch_index: int = 0
    """Where its first token was in the batch, once that has run."""
    accepted: int = 0
    """How many of its draft tokens were accepted, once it has been sampled."""

    @property
    def size(self) -> int:
        return self.count + len(self.draft)

    @property
    def is_last(self) -> bool:
        """Whether it leaves none of the sequence's tokens uncomputed."""
        return self.position + self.count == len(self.sequence.tokens)

    @property
    def is_decoding(self) -> bool:
        """Whether it has only output tokens, and ends where the next one will be sampled."""
        return self.position >= self.sequence.prompt_length and self.is_last
