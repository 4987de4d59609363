"""Chooses each batch: who sits it out, how many tokens it has, and whether prompts and decoding share it."""

from __future__ import annotations

from itertools import chain
from typing import Generic

from llamasrv.engine.sched.prefill_split import PrefillSplit
from llamasrv.engine.sched.schedulable import S, ScheduledChunk
from llamasrv.engine.sched.scheduler import Scheduler
from llamasrv.engine.sched.throttle import Throttle
from llamasrv.engine.sched.token_budget import TokenBudget
from llamasrv.errors import DecodeError


class BatchPlanner(Generic[S]):
    """A step calls `plan`, then `order` once the chunks have their drafts, and `review` at its end."""

    def __init__(self, scheduler: Scheduler[S], split: PrefillSplit | None, *, uploads_weights: bool = False) -> None:
        self.budget = TokenBudget(scheduler.n_batch, uploads_weights=uploads_weights)
        self.split = split
        self._scheduler = scheduler
        self._throttle = Throttle()

    def plan(self, now: float, encoding: list[S], *, has_drafts: bool) -> list[ScheduledChunk[S]]:
        """Return the chunks of the next batch. The sequences in `encoding` wait for an image's encoder."""
        scheduler = self._scheduler
        chunks = scheduler.plan(
            self.budget.tokens(scheduler.running, has_drafts=has_drafts), self._paused(encoding, now)
        )
        return self.split.select(chunks) if self.split else chunks

    def order(self, chunks: list[ScheduledChunk[S]]) -> None:
        """Sort the chunks so that llama.cpp needs the fewest micro-batches."""
        # When it keeps snapshots, llama.cpp ends a micro-batch before any chunk that is a little larger than the first.
        if self._scheduler.kv_cache.max_rollback:
            chunks.sort(key=lambda chunk: chunk.size)

    def review(self, chunks: list[ScheduledChunk[S]], now: float) -> list[tuple[S, DecodeError]]:
        """Pace the requests of a finished step, and return the sequences that are too slow to go on."""
        everyone = chain(self._scheduler.running, self._scheduler.waiting)
        return self._throttle.review([chunk.sequence for chunk in chunks], everyone, now)

    def _paused(self, encoding: list[S], now: float) -> list[S]:
        """Return the running sequences that sit out this step."""
        running = self._scheduler.running
        slow = self._throttle.paused([s for s in running if s not in encoding] if encoding else running, now)
        # Seeded requests must get the same batches on every run, so timing must not affect them.
        if (encoding or slow) and all(sequence.is_repeatable for sequence in running):
            return running if encoding else []
        return encoding + slow
