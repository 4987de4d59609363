"""Which checkpoints are kept: all slots share one budget, and each slot's are thinned by distance from its end."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Iterable, Sequence

from llamasrv.engine.kv.host_cache import Checkpoints, latest_checkpoint
from llamasrv.engine.kv.slot import CacheSlot

logger = logging.getLogger("llamasrv.engine")

# This cap holds whatever the budget. Over 100,000 tokens, it leaves gaps of about a fifth of the distance to the end.
MAX_CHECKPOINTS_PER_SLOT = 32
# This is added to each distance, so that checkpoints within a message or two of the end count as about equally near.
DISTANCE_OFFSET = 256


def total_bytes(holders: Iterable[Checkpoints]) -> int:
    """Return the size of some slots' checkpoints. One that several of them share is counted once."""
    return sum({id(state): state.nbytes for held in holders for state in held.values()}.values())


def least_useful(positions: Collection[int], candidates: Iterable[int], first_boundary: int) -> int:
    """Return the one of `candidates` that a sequence with checkpoints at `positions` loses least by dropping.

    A prompt that parts far from the end has much to compute anyway, so gaps may grow with their distance from it. The
    latest checkpoint goes last, and before it the one that serves the system prompt, which other conversations share.
    """
    ordered = sorted(positions)
    previous, latest = dict(zip(ordered, [0, *ordered], strict=False)), ordered[-1]
    shared = latest_checkpoint(positions, first_boundary) or ordered[0]
    return min(
        candidates, key=lambda at: (at == latest, at == shared, (at - previous[at]) / (latest - at + DISTANCE_OFFSET))
    )


def thinned(slot: CacheSlot, max_bytes: int) -> Checkpoints:
    """Return the most useful of a slot's checkpoints that fit in `max_bytes`."""
    kept = dict(slot.checkpoints)
    while kept and total_bytes([kept]) > max_bytes:
        del kept[least_useful(kept, kept, slot.first_boundary)]
    return kept


class CheckpointBudget:
    """Keeps the checkpoints of all slots within `capacity` bytes.

    For a sequence that runs alone, its answers depend on sizes only and not on what is held, so that a seeded
    request does the same after any traffic.
    """

    def __init__(self, slots: Sequence[CacheSlot], capacity: int, drafts_need_room: bool) -> None:
        self.capacity = capacity
        self._slots = slots
        self._drafts_need_room = drafts_need_room
        self._has_warned = False

    @property
    def size(self) -> int:
        return total_bytes(held for slot in self._slots for held in (slot.checkpoints, slot.draft_checkpoint))

    def make_room(self, slot: CacheSlot, size: int) -> bool:
        """Drop checkpoints until one of `size` bytes fits at the slot's length. Returns False if it never can.

        Call it before reading the state, so that the cap holds at every moment.
        """
        if size > self.capacity:
            self._warn_once(size)
            return False
        slot.checkpoints.pop(slot.length, None)
        while len(slot.checkpoints) >= MAX_CHECKPOINTS_PER_SLOT:
            del slot.checkpoints[least_useful([*slot.checkpoints, slot.length], slot.checkpoints, slot.first_boundary)]
        self._shrink(self._prompt_capacity(size) - size, slot)
        return True

    def has_room_for_draft(self, size: int) -> bool:
        """Return whether a draft's checkpoint fits. It evicts none, so the others always leave room for one."""
        if 2 * size > self.capacity:
            return False
        return not any(slot.draft_checkpoint for slot in self._slots) or self.size + size <= self.capacity

    def adopt(self, slot: CacheSlot) -> None:
        """Make room for the checkpoints that a slot has brought back from the host cache."""
        if slot.checkpoints:
            self._shrink(self._prompt_capacity(max(state.nbytes for state in slot.checkpoints.values())))

    def _prompt_capacity(self, size: int) -> int:
        """Return the bytes that prompts may fill with checkpoints of `size`."""
        return self.capacity - size if self._drafts_need_room and 2 * size <= self.capacity else self.capacity

    def _shrink(self, max_bytes: int, growing: CacheSlot | None = None) -> None:
        """Drop checkpoints down to `max_bytes`. The slot `growing` is about to get one at its length."""
        while self.size > max_bytes and (victim := self._victim(growing)):
            slot, candidates = victim
            positions = [*slot.checkpoints, slot.length] if slot is growing else slot.checkpoints
            at = least_useful(positions, candidates, slot.first_boundary)
            state = slot.checkpoints[at]
            for holder in self._slots:
                if holder.checkpoints.get(at) is state:
                    del holder.checkpoints[at]

    def _victim(self, growing: CacheSlot | None) -> tuple[CacheSlot, list[int]] | None:
        """Return the slot that has the most checkpoints, weighted by how long it has been idle, and their positions.

        A shared checkpoint counts for its most recent holder, so an abandoned branch of a conversation protects none.
        """
        victim, max_weight, age, seen = None, 0, 1, set[int]()
        for slot in sorted(self._slots, key=lambda slot: (not slot.busy, -slot.last_used)):
            if own := [at for at, state in slot.checkpoints.items() if id(state) not in seen]:
                seen.update(map(id, slot.checkpoints.values()))
                age += not slot.busy
                weight = age * (len(own) + (slot is growing))
                if weight >= max_weight:
                    victim, max_weight = (slot, own), weight
        return victim

    def _warn_once(self, size: int) -> None:
        if self.capacity and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A checkpoint of this model takes %.1f MiB, more than half of cache_ram, so a prompt that changes "
                "earlier text is computed again from its start. Raise cache_ram to %d or more.",
                size / 2**20,
                math.ceil(2 * size / 2**20),
            )
