"""KV cache accounting and prefix caching: which slot holds which tokens, which cells are shared, what to evict.

A cell holds one token's keys and values. All slots draw on the cells of llama.cpp's unified KV cache.
"""

from __future__ import annotations

import itertools
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from llamasrv.engine.kv.checkpoints import CheckpointBudget, thinned, total_bytes
from llamasrv.engine.kv.host_cache import MIN_OFFLOAD_TOKENS, HostPrefix, HostPrefixCache, latest_checkpoint
from llamasrv.engine.kv.media_spans import MediaSpans
from llamasrv.engine.kv.owners import of_largest_owner, owner_of
from llamasrv.engine.kv.prefix_index import PrefixIndex, common_prefix
from llamasrv.engine.kv.slot import CacheSlot, Follower
from llamasrv.native.memory import SequenceMemory

# A cache hit takes over an idle slot, instead of sharing its cells, if that discards at most this many tokens. A
# chat's next prompt often tokenizes the end of the last answer differently.
MAX_DISCARDED_TAIL = 8
# Computing one token costs about as much as copying this many cells to RAM and back. A copy has the shared cells too.
COMPUTE_TO_COPY_RATIO = 6
# One prefix's checkpoints take at most this share of the host cache, so that they leave room for other prefixes.
MAX_HOST_CHECKPOINT_SHARE = 0.25


class Match(NamedTuple):
    """The result of a prefix cache lookup: `source` can supply the first `length` tokens."""

    length: int
    source: CacheSlot | HostPrefix | None
    common: int = 0
    """The longest prefix of equal tokens, which memory that cannot roll back may be unable to serve."""
    pending: int = 0
    """The longest prefix that a running sequence, in the slot `pending_slot`, has not computed yet but will."""
    pending_slot: CacheSlot | None = None


class KVCache:
    """The slots of a context. Busy ones are pinned; idle ones keep their prefix until evicted, the oldest first."""

    def __init__(self, memory: SequenceMemory, cache_bytes: int, followers: Sequence[Follower] = ()) -> None:
        """Memory that cannot always roll back, recurrent or windowed, spends half of `cache_bytes` on checkpoints."""
        self.capacity = memory.n_ctx
        self.used = 0
        self.slots = [CacheSlot(seq) for seq in range(memory.n_seq)]
        self.kind = memory.kind
        self.host_cache = HostPrefixCache(cache_bytes if self.kind.can_roll_back_anywhere else cache_bytes // 2)
        self.max_rollback = memory.max_rollback
        self.drafts_need_checkpoints = not (self.kind.can_roll_back_a_batch or self.max_rollback)
        checkpoint_bytes = cache_bytes - self.host_cache.capacity
        self.checkpoints = CheckpointBudget(self.slots, checkpoint_bytes, self.drafts_need_checkpoints)
        self._followers = followers
        self._has_owners = False
        self._memory = memory
        self._clock = itertools.count(1)
        self._index = PrefixIndex[CacheSlot]()
        """An idle slot by the tokens that it holds, and a busy one by those that it was claimed for."""

    def pinned(self) -> int:
        """Return the number of cells in busy slots, which eviction cannot free."""
        cells, counted = 0, set[CacheSlot]()
        for slot in self.slots:
            if slot.busy:
                cells += slot.length - max((n for other, n in slot.shared.items() if other in counted), default=0)
                counted.add(slot)
        return cells

    def can_pin(self, cells: int) -> bool:
        """Return whether `cells` more fit beside the pinned ones."""
        room = self.capacity - cells
        # Counting shared cells once takes time for each pair of slots, so two upper bounds come first.
        return self.used <= room or sum(s.length for s in self.slots if s.busy) <= room or self.pinned() <= room

    def match(
        self, tokens: array[int], spans: MediaSpans, limit: int, scope: Hashable, *, use_host_cache: bool = True
    ) -> Match:
        """Find the longest usable prefix of `tokens[:limit]`, in a slot or in the host cache."""
        length = longest = pending = 0
        source: CacheSlot | HostPrefix | None = None
        pending_slot = None
        wanted = tokens[:limit]
        for common, slot in self._index.nearest(scope, wanted):
            if common <= length:
                break
            if slot.busy and slot.length > common:  # The index has only its prompt, and its output may agree too.
                common = common_prefix(slot.tokens, wanted, limit)
            elif slot.length <= length and common <= pending:
                continue
            common = spans.boundary(common)
            if slot.busy and common > max(slot.length, pending):
                pending, pending_slot = common, slot
            common = spans.boundary(min(common, slot.length))
            longest = max(longest, common)
            if common > length and (usable := self._rollback_length(slot, common)) > length:
                length, source = usable, slot
        for common, saved in self.host_cache.index.nearest(scope, wanted) if use_host_cache else ():
            if common < length + MIN_OFFLOAD_TOKENS:
                break
            common = spans.boundary(common)
            needs_checkpoint = not self.kind.can_roll_back_anywhere and common < len(saved.tokens)
            usable = latest_checkpoint(saved.checkpoints, common) if needs_checkpoint else common
            if usable >= length + MIN_OFFLOAD_TOKENS:
                length, source = usable, saved
        return Match(length, source, longest, pending, pending_slot)

    def nearest_idle(self, scope: Hashable, tokens: array[int], count: int) -> Iterator[tuple[int, array[int]]]:
        """Yield the common prefix and the tokens of the nearest `count` idle slots, and of as many prefixes in RAM."""
        slots = ((common, slot.tokens) for common, slot in self._index.nearest(scope, tokens) if not slot.busy)
        yield from itertools.islice(slots, count)
        for common, saved in itertools.islice(self.host_cache.index.nearest(scope, tokens), count):
            yield common, saved.tokens

    def match_exact(self, tokens: array[int], limit: int, scope: Hashable, chunk: int) -> Match:
        """Find the longest prefix of whole chunks that equals an uncached run bit for bit. No slot may be busy."""
        best = Match(0, None)
        sources: list[CacheSlot | HostPrefix] = [*self.slots, *self.host_cache.in_scope(scope)]
        for source in sources:
            if source.scope == scope and source.exact > best.length:
                length = common_prefix(source.tokens, tokens, min(limit, source.exact)) // chunk * chunk
                if not self.kind.can_roll_back_anywhere:
                    length = max((at for at in source.checkpoints if at <= length and not at % chunk), default=0)
                best = Match(length, source) if length > best.length else best
        return best

    def can_empty_for(self, scope: Hashable) -> bool:
        """Return whether the host cache has room for the other owners' prefixes, which `claim_alone` evicts."""
        owner = owner_of(scope)
        others = [slot for slot in self.slots if slot.length >= MIN_OFFLOAD_TOKENS and owner_of(slot.scope) != owner]
        if not others:
            return True
        needed = sum(self._memory.state_size(slot.seq) for slot in self.slots if slot.length)
        return self.host_cache.has_room(
            needed + total_bytes([slot.checkpoints for slot in self.slots]), len(self.slots)
        )

    def claim_alone(self, tokens: array[int], spans: MediaSpans, scope: Hashable, match: Match) -> CacheSlot:
        """As `claim` with a result of `match_exact`, but move every other prefix to the host cache.

        Attention sums cells in the order of their places, so identical logits need an otherwise empty KV cache.
        """
        self._evict_all(exclude=match.source)
        slot = self.claim(tokens, spans, scope, match)
        self._evict_all()
        if not self.kind.can_roll_back_anywhere:
            # A sliding window's cells are a ring, which earlier traffic has left at any place.
            state = self._memory.read_state(slot.seq) if slot.length else None
            self._memory.clear()
            if state is not None and not (self._memory.write_state(slot.seq, state) and self._reload_checkpoint(slot)):
                self.trim(slot, 0)
                self._memory.clear()
        return slot

    def mark_exact(self, slot: CacheSlot) -> None:
        """Record that all of a slot is as an uncached run computes it, if a later sequence could resume from there."""
        if not self.kind.can_roll_back_anywhere:
            if not self.checkpoint(slot):
                return
            # Reloading puts the cells where a later request that resumes from this checkpoint will have them.
            if not self._reload_checkpoint(slot):
                self.trim(slot, 0)
        slot.exact = slot.length

    def claim(self, tokens: array[int], spans: MediaSpans, scope: Hashable, match: Match) -> CacheSlot:
        """Pin a slot for `tokens`, holding as much of `match` as can be had. Some slot must be idle."""
        source = match.source
        if isinstance(source, CacheSlot) and not source.busy and source.length - match.length <= MAX_DISCARDED_TAIL:
            slot = source
        else:
            slot = self._free_slot(exclude=source)
            if isinstance(source, CacheSlot) and slot is not source:
                self._share(source, slot)
            elif isinstance(source, HostPrefix):
                self._restore(source, slot)
        slot.spans = spans  # The source has the same spans up to the match, so `trim` can use these.
        self.trim(slot, match.length)
        slot.tokens, slot.scope = tokens, scope
        slot.busy = True
        self._has_owners = self._has_owners or bool(owner_of(scope))
        self._index.put(slot, scope, tokens[:])
        slot.checkpoint_positions = set()
        if isinstance(source, HostPrefix):
            self.checkpoints.adopt(slot)
        return slot

    def grow(self, slot: CacheSlot, count: int) -> None:
        """Account for `count` tokens that were appended to a slot."""
        slot.length += count
        self.used += count

    def trim(self, slot: CacheSlot, length: int) -> None:
        """Keep the first `length` tokens, or as many as this kind of memory can roll back to."""
        if length >= slot.length:
            return
        usable = max(self._rollback_length(slot, length), latest_checkpoint(slot.draft_checkpoint, length))
        position = slot.spans.position(usable)
        if usable and not self._memory.can_truncate(slot.seq, position):
            state = (slot.checkpoints | slot.draft_checkpoint)[usable]
            is_kept = self._memory.write_state(slot.seq, state, rewind_to=position)
        else:
            is_kept = self._memory.truncate(slot.seq, position) > 0
        self._shorten(slot, usable if is_kept else 0)

    def drop_draft(self, slot: CacheSlot, length: int) -> None:
        """As `trim`, for the rejected draft tokens of the last forward pass."""
        if self.max_rollback and length < slot.length and self._memory.roll_back(slot.seq, slot.spans.position(length)):
            self._shorten(slot, length)
        else:
            self.trim(slot, length)
        slot.draft_checkpoint.clear()

    def _shorten(self, slot: CacheSlot, length: int) -> None:
        """Account for a slot that llama.cpp has cut to `length`."""
        for follower in self._followers:
            follower.trim(slot, length)
        slot.checkpoints = {at: state for at, state in slot.checkpoints.items() if at <= length}
        slot.draft_checkpoint.clear()
        self.used -= min(slot.unshared_cells, slot.length - length)
        slot.length, slot.exact = length, min(slot.exact, length)
        slot.saved, slot.saved_checkpoint = (
            min(slot.saved, length),
            slot.saved_checkpoint * (slot.saved_checkpoint <= length),
        )
        for other, cells in list(slot.shared.items()):
            if not length:
                del slot.shared[other], other.shared[slot]
            elif cells > length:
                slot.shared[other] = other.shared[slot] = length
        if not (length or slot.busy):
            self._index.discard(slot)

    def checkpoint(self, slot: CacheSlot) -> bool:
        """Save what is needed to roll back to the slot's present length. Returns False if it exceeds the cap."""
        if fits := self.checkpoints.make_room(slot, self._memory.state_size(slot.seq, partial=True)):
            slot.checkpoints[slot.length] = self._memory.read_state(slot.seq, partial=True)
        return fits

    def checkpoint_for_draft(self, slot: CacheSlot) -> bool:
        """Save what is needed to undo a draft, if that evicts no other checkpoint. Returns whether it did."""
        slot.draft_checkpoint.clear()
        if fits := self.checkpoints.has_room_for_draft(self._memory.state_size(slot.seq, partial=True)):
            slot.draft_checkpoint[slot.length] = self._memory.read_state(slot.seq, partial=True)
        return fits

    def discard(self, slot: CacheSlot) -> None:
        """Empty a slot after a failed forward pass, which may have left it more cells than are accounted for."""
        self.trim(slot, 0)
        self._memory.truncate(slot.seq, 0)

    def release(self, slot: CacheSlot) -> None:
        """Unpin a slot. Its prefix stays until its cells are needed."""
        slot.busy, slot.last_used = False, next(self._clock)
        slot.draft_checkpoint.clear()
        self._index.put(slot, slot.scope, slot.tokens[: slot.length])

    def reserve(self, cells: int) -> bool:
        """Evict idle prefixes until `cells` are free. Evicts nothing if that cannot be enough."""
        if self.used + cells <= self.capacity:
            return True
        if not self.can_pin(cells):
            return False
        while self.used + cells > self.capacity:
            self.evict_oldest()
        return True

    def evict_oldest(self, exclude: object = None) -> bool:
        """Move the least recently used idle prefix to the host cache, and return whether there was one."""
        if oldest := self._least_recently_used(exclude):
            self.offload(oldest)
            self.trim(oldest, 0)
        return bool(oldest)

    def offload_ahead(self) -> None:
        """Copy the next prefix to be evicted to the host cache, if the KV cache has overflowed before.

        The engine calls this when idle, which cuts the next admission from 6 to 13 ms to about 2.
        """
        if self.host_cache.size and 2 * self.used > self.capacity and (oldest := self._least_recently_used()):
            self.offload(oldest)

    def offload(self, slot: CacheSlot) -> None:
        """Copy a prefix to the host cache, if evicting it would lose enough."""
        # Cells that other slots share survive the eviction, but count only as far as those slots can roll back.
        kept = max((self._rollback_length(other, cells) for other, cells in slot.shared.items()), default=0)
        if slot.length - kept >= max(MIN_OFFLOAD_TOKENS, slot.length // COMPUTE_TO_COPY_RATIO):
            self._copy_to_host(slot)

    def _evict_all(self, exclude: object = None) -> None:
        """Move every idle prefix to the host cache, even where `offload` would find the loss too small to copy."""
        while slot := self._least_recently_used(exclude):
            # Evicting a slot drops its checkpoints, and without one even the cells that others share cannot be reused.
            at_stake = slot.unshared_cells if self.kind.can_roll_back_anywhere else slot.length
            if at_stake >= MIN_OFFLOAD_TOKENS:
                self._copy_to_host(slot)
            self.trim(slot, 0)

    def _reload_checkpoint(self, slot: CacheSlot) -> bool:
        """Load the checkpoint at a slot's own length, which packs a sliding window into the first cells."""
        position = slot.spans.position(slot.length)
        return self._memory.write_state(slot.seq, slot.checkpoints[slot.length], rewind_to=position)

    def _copy_to_host(self, slot: CacheSlot) -> None:
        if self.host_cache.capacity:
            tokens = slot.tokens[: slot.length]
            size, capacity = self._memory.state_size(slot.seq), self.host_cache.capacity
            follower_bytes = sum(follower.saved_size(slot) for follower in self._followers)
            fixed = size + follower_bytes
            largest = max((state.nbytes for state in slot.checkpoints.values()), default=0)
            checkpoints = thinned(slot, min(capacity - fixed, max(largest, int(capacity * MAX_HOST_CHECKPOINT_SHARE))))
            if self.host_cache.make_room(tokens, slot.scope, slot.exact, fixed + total_bytes([checkpoints]), self.kind):
                state = self._memory.read_state(slot.seq, size=size)
                saved = tuple(follower.save(slot) for follower in self._followers)
                entry = HostPrefix(tokens, slot.scope, slot.exact, state, checkpoints, saved, follower_bytes)
                self.host_cache.add(entry)

    def _least_recently_used(self, exclude: object = None) -> CacheSlot | None:
        idle = [slot for slot in self.slots if slot.length and not slot.busy and slot is not exclude]
        idle.sort(key=lambda slot: slot.last_used)
        if idle and self._has_owners:
            # Owners are compared by what has run out: by their slots if none is free, and otherwise by their cells.
            is_short_of_slots = all(slot.length or slot.busy for slot in self.slots)
            size: Callable[[CacheSlot], int] = (lambda _: 1) if is_short_of_slots else (lambda slot: slot.length)
            held = Counter[str]()
            for slot in self.slots:
                held[owner_of(slot.scope)] += size(slot) if slot.busy else 0
            idle = of_largest_owner(idle, size, held)
        return idle[0] if idle else None

    def _rollback_length(self, slot: CacheSlot, length: int) -> int:
        """Return the greatest length, up to `length`, that the slot can roll back to."""
        if self.kind.can_roll_back_anywhere or self._memory.can_truncate(slot.seq, slot.spans.position(length)):
            return length
        return latest_checkpoint(slot.checkpoints, length)

    def _free_slot(self, exclude: object) -> CacheSlot:
        """Return a free slot, evicting the least recently used prefix if needed, or `exclude` as a last resort."""
        while True:
            slot = next((slot for slot in self.slots if not slot.length and not slot.busy), None)
            if slot:
                return slot
            if not self.evict_oldest(exclude):
                assert isinstance(exclude, CacheSlot)
                self.offload(exclude)
                return exclude

    def _share(self, source: CacheSlot, slot: CacheSlot) -> None:
        self._memory.copy(source.seq, slot.seq)
        for follower in self._followers:
            follower.copy(source, slot)
        slot.length, slot.exact = source.length, source.exact
        source.last_used = next(self._clock)
        slot.checkpoints = dict(source.checkpoints)
        for other, cells in [*source.shared.items(), (source, source.length)]:
            slot.shared[other] = other.shared[slot] = cells

    def _restore(self, saved: HostPrefix, slot: CacheSlot) -> None:
        if self.reserve(len(saved.tokens)) and self._memory.write_state(slot.seq, saved.state):
            # Attention sums cells in the order of their places, which only an empty KV cache reproduces.
            slot.exact = 0 if self.used else saved.exact
            slot.checkpoints = dict(saved.checkpoints)
            self.grow(slot, len(saved.tokens))
            self.host_cache.touch(saved)
            for restore in saved.follower_states:
                restore(slot)
