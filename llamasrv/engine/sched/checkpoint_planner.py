"""Decides when a sequence leaves a checkpoint, on models that cannot roll back to any length."""

from __future__ import annotations

from collections.abc import Iterable

from llamasrv.engine.kv import boundaries
from llamasrv.engine.kv.cache import KVCache
from llamasrv.engine.kv.slot import CacheSlot
from llamasrv.engine.sched.schedulable import MIN_SHARED_PREFIX, Schedulable

# Inside a long message, checkpoints are at least this far apart.
MIN_GAP_WITHIN_MESSAGE = 512


class CheckpointPlanner:
    """Fills a slot's `checkpoint_positions`, at each of which the scheduler ends a chunk."""

    def __init__(self, kv_cache: KVCache, control_tokens: Iterable[int]) -> None:
        self._kv_cache = kv_cache
        self._finder = boundaries.BoundaryFinder(control_tokens)

    def plan(self, sequence: Schedulable, slot: CacheSlot, common: int, *, is_alone: bool) -> None:
        """Plan checkpoints where a later prompt is likely to part from this one, which parted from others at `common`.

        `is_alone` is for a seeded sequence that has the KV cache to itself.
        """
        if not self._kv_cache.checkpoints.capacity:
            return
        spans, length = sequence.spans, sequence.prompt_length
        found = self._finder.find(sequence.tokens, length)
        slot.first_boundary = boundaries.first_boundary(found)
        after_images = spans[-1].end if spans else 0
        if is_alone:
            # A lone seeded sequence gets a checkpoint after each chunk anyway. No other may depend on what is cached.
            wanted = [after_images, spans.boundary(length - boundaries.GENERATION_PROMPT_TOKENS)]
            slot.checkpoint_positions = {at for at in wanted if at > slot.length and at >= MIN_SHARED_PREFIX}
            return
        latest = max(slot.checkpoints, default=0)
        last = spans.boundary(boundaries.before_generation_prompt(found, length))
        wanted = [common, after_images, last] if common > slot.length else [after_images, last]
        if slot.first_boundary >= slot.length and last - slot.first_boundary >= MIN_SHARED_PREFIX:
            wanted.append(slot.first_boundary)
        ahead = [at for at in found if at >= slot.length]
        wanted += boundaries.spaced_boundaries(ahead, max(latest, slot.first_boundary), last)
        wanted = [at for at in wanted if at >= latest + MIN_SHARED_PREFIX]
        slot.checkpoint_positions = {at for at in wanted if at >= slot.length + MIN_SHARED_PREFIX}
        # A checkpoint of the present state stands in for wanted positions that are near or behind, and cuts no chunk.
        if slot.length > latest and not slot.checkpoint_positions.issuperset(wanted):
            self._kv_cache.checkpoint(slot)

    def after_chunk(self, slot: CacheSlot) -> None:
        """Leave a checkpoint where a chunk ended anyway, if that is past halfway from the last one to the next."""
        latest = max(slot.checkpoints, default=0)
        upcoming = min(slot.checkpoint_positions, default=0)
        if slot.length < upcoming and slot.length - latest >= max(MIN_GAP_WITHIN_MESSAGE, upcoming - slot.length):
            self._kv_cache.checkpoint(slot)
