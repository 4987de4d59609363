"""What the scheduler knows of a request: the tokens it has, and how many of them are computed."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from llamasrv.engine.layout import TEXT, Layout
from llamasrv.engine.prefixes import Slot

_ids = itertools.count(1)


class Job:
    """There is no prefill phase and no decode phase, only a gap between `tokens` and `computed` to close."""

    def __init__(
        self,
        prompt: Iterable[int],
        *,
        layout: Layout = TEXT,
        adapter: Hashable = None,
        scope: Hashable = None,
        repeatable: bool = False,
    ) -> None:
        self.id = next(_ids)
        self.tokens = array("i", prompt)
        self.prompt_length = len(self.tokens)
        self.layout = layout
        self.adapter = adapter
        self.scope = (scope, adapter) if adapter else scope
        """Jobs share cached prefixes and drafts only within a scope."""
        self.repeatable = repeatable
        """On an idle engine, this job's batches must depend neither on timing nor on earlier traffic."""
        self.scored: int | None = None
        """If the job reports logprobs, the index of the first token that has none yet."""
        self.slot: Slot | None = None
        self.cached: int | None = None
        """The prompt tokens found in a cache when the job was first admitted."""
        self.passed_over = 0
        self.awaited = 0
        """The length of the common prefix that it has been waiting for another job to compute."""
        self.served_at = 0
        """When it last had a turn, if it takes turns."""

    @property
    def computed(self) -> int:
        return self.slot.length if self.slot else 0

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_at_image(self) -> bool:
        span = self.layout.ahead(self.computed)
        return span is not None and span.start <= self.computed

    @property
    def first_row(self) -> int:
        """The first position whose logits are needed. Caches hold no logits, so none can serve past here."""
        return (len(self.tokens) if self.scored is None else self.scored) - 1


J = TypeVar("J", bound=Job)


@dataclass(slots=True)
class Run(Generic[J]):
    """One job's share of a batch: `count` of its tokens from `position`, then a draft."""

    job: J
    slot: Slot
    position: int
    count: int
    rows: int
    """How many of the `count`, at their end, get logits. Every drafted token gets them too."""
    draft: list[int] = field(default_factory=list)
    is_image: bool = False

    @property
    def closes_gap(self) -> bool:
        return self.position + self.count == len(self.job.tokens)
