"""The books of the KV pool: which sequence holds which tokens, which cells they share, and what may be evicted."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Hashable
from typing import NamedTuple, Protocol

from llamasrv.engine.archive import Archive, Archived, Checkpoints, State, common_prefix, latest
from llamasrv.engine.layout import TEXT, Layout

# A finished reply whose last few tokens the next turn spells differently is not worth a sequence of its own.
WORTHLESS_TAIL = 8
# Copying a sequence to or from RAM costs about as much as computing this many of its tokens on a small model.
WORTH_A_COPY = 48
# A copy holds shared cells too, and computing one token costs about as much as copying this many out and in again.
COPIES_A_TOKEN = 6
CHECKPOINTS_A_SLOT = 8


class Memory(Protocol):
    """The part of `native.Context` that the pool drives. Its lengths are in positions, not cells.

    Tests replace it with one that needs no weights.
    """

    n_ctx: int
    n_seq: int

    def can_truncate(self, seq: int, length: int) -> bool: ...
    def truncate(self, seq: int, length: int) -> int: ...
    def copy(self, source: int, target: int) -> None: ...
    def _state_size(self, seq: int, *, partial: bool = False) -> int: ...
    def _read_state(self, seq: int, *, partial: bool = False) -> State: ...
    def _write_state(self, seq: int, data: State, *, rewind_to: int | None = None) -> bool: ...


class Slot:
    """A sequence of the context. Its cells hold `tokens[:length]`; while a job runs, `tokens` is the job's own."""

    def __init__(self, seq: int) -> None:
        self.seq = seq
        self.tokens = array("i")
        self.layout = TEXT
        self.length = 0
        self.exact = 0
        """The leading tokens that hold the very bits which a repeatable job would compute in an empty pool."""
        self.scope: Hashable = None
        self.busy = False
        self.last_used = 0
        self.shared: dict[Slot, int] = {}
        """How many leading cells are also another slot's. Equal tokens computed twice are not shared."""
        self.checkpoints: Checkpoints = {}
        self.marks: set[int] = set()
        """Lengths at which the running job is to end a chunk and leave a checkpoint."""

    @property
    def own_cells(self) -> int:
        return self.length - max(self.shared.values(), default=0)


class Match(NamedTuple):
    length: int
    source: Slot | Archived | None
    common: int = 0
    """The longest prefix of equal tokens, which memory that cannot rewind may be unable to serve."""
    promised: int = 0
    """The longest prefix that a running job, in the slot `leader`, has not computed yet but will."""
    leader: Slot | None = None


class Pool:
    def __init__(self, memory: Memory, cache_bytes: int, *, rewinds: bool = True) -> None:
        """Memory that cannot always rewind, recurrent or windowed, spends half of `cache_bytes` on checkpoints."""
        self.capacity = memory.n_ctx
        self.used = 0
        self.slots = [Slot(seq) for seq in range(memory.n_seq)]
        self.rewinds = rewinds
        self.archive = Archive(cache_bytes if rewinds else cache_bytes // 2)
        self._checkpoint_bytes = (cache_bytes - self.archive.capacity) // memory.n_seq
        self._memory = memory
        self._clock = itertools.count(1)

    def pinned(self) -> int:
        """The cells that eviction cannot free."""
        cells, counted = 0, set[Slot]()
        for slot in self.slots:
            if slot.busy:
                cells += slot.length - max((n for other, n in slot.shared.items() if other in counted), default=0)
                counted.add(slot)
        return cells

    def match(self, tokens: array[int], layout: Layout, limit: int, scope: Hashable, *, archived: bool = True) -> Match:
        """The longest usable prefix of `tokens[:limit]`, in the pool or in RAM."""
        length = longest = promised = 0
        source: Slot | Archived | None = None
        leader = None
        for slot in self.slots:
            if slot.scope == scope and (slot.busy or slot.length > length):
                common = layout.boundary(common_prefix(slot.tokens, tokens, limit))
                if slot.busy and common > max(slot.length, promised):
                    promised, leader = common, slot
                common = layout.boundary(min(common, slot.length))
                longest = max(longest, common)
                if common > length and (reach := self._reach(slot, common)) > length:
                    length, source = reach, slot
        for saved in self.archive.within(scope) if archived and limit >= length + WORTH_A_COPY else ():
            common = layout.boundary(common_prefix(saved.tokens, tokens, limit))
            reach = common if self.rewinds or common == len(saved.tokens) else latest(saved.checkpoints, common)
            if reach >= length + WORTH_A_COPY:
                length, source = reach, saved
        return Match(length, source, longest, promised, leader)

    def match_exact(self, tokens: array[int], limit: int, scope: Hashable, chunk: int) -> Match:
        """The longest prefix that is whole chunks of bits which a cold run would repeat. The pool must be idle."""
        best = Match(0, None)
        sources: list[Slot | Archived] = [*self.slots, *self.archive.within(scope)]
        for source in sources:
            if source.scope == scope and source.exact > best.length:
                length = common_prefix(source.tokens, tokens, min(limit, source.exact)) // chunk * chunk
                best = Match(length, source) if length > best.length else best
        return best

    def claim(self, tokens: array[int], layout: Layout, scope: Hashable, match: Match) -> Slot:
        """Pin a slot for `tokens`, holding as much of `match` as can be had. Some slot must be idle."""
        source = match.source
        if isinstance(source, Slot) and not source.busy and source.length - match.length <= WORTHLESS_TAIL:
            slot = source
        else:
            slot = self._vacant(sparing=source)
            if isinstance(source, Slot) and slot is not source:
                self._share(source, slot)
            elif isinstance(source, Archived):
                self._restore(source, slot)
        slot.layout = layout  # Up to the match, it is the source's too.
        self.trim(slot, match.length)
        slot.tokens, slot.scope, slot.busy, slot.marks = tokens, scope, True, set()
        return slot

    def grow(self, slot: Slot, count: int) -> None:
        slot.length += count
        self.used += count

    def trim(self, slot: Slot, length: int) -> None:
        """Keep the first `length` tokens, or as many as this kind of memory can go back to."""
        if length >= slot.length:
            return
        reach = self._reach(slot, length)
        position = slot.layout.position(reach)
        if reach and not self._memory.can_truncate(slot.seq, position):
            length = reach * self._memory._write_state(slot.seq, slot.checkpoints[reach], rewind_to=position)
        else:
            length = reach * bool(self._memory.truncate(slot.seq, position))
        slot.checkpoints = {at: state for at, state in slot.checkpoints.items() if at <= length}
        self.used -= min(slot.own_cells, slot.length - length)
        slot.length, slot.exact = length, min(slot.exact, length)
        for other, cells in list(slot.shared.items()):
            if not length:
                del slot.shared[other], other.shared[slot]
            elif cells > length:
                slot.shared[other] = other.shared[slot] = length

    def checkpoint(self, slot: Slot) -> bool:
        """Make it possible to come back to the slot's present length, if the cap allows."""
        room = self._checkpoint_bytes - self._memory._state_size(slot.seq, partial=True)
        if room < 0:
            return False
        kept = slot.checkpoints
        kept.pop(slot.length, None)
        while len(kept) >= CHECKPOINTS_A_SLOT or sum(state.nbytes for state in kept.values()) > room:
            # The first is usually the end of a system prompt, which other conversations share, so it goes last.
            del kept[sorted(kept)[:2][-1]]
        kept[slot.length] = self._memory._read_state(slot.seq, partial=True)
        return True

    def discard(self, slot: Slot) -> None:
        """Empty a slot after a failed pass, which may have left it more cells than the books show."""
        self.trim(slot, 0)
        self._memory.truncate(slot.seq, 0)

    def release(self, slot: Slot) -> None:
        """Unpin a slot. Its prefix stays until its room is needed."""
        slot.busy, slot.last_used = False, next(self._clock)

    def reserve(self, cells: int) -> bool:
        """Evict idle prefixes until `cells` are free. Evicts nothing if that cannot be enough."""
        if self.used + cells <= self.capacity:
            return True
        if self.pinned() + cells > self.capacity:
            return False
        while self.used + cells > self.capacity:
            self.evict_oldest()
        return True

    def evict_oldest(self, sparing: object = None) -> bool:
        if oldest := self._oldest(sparing):
            self.save(oldest)
            self.trim(oldest, 0)
        return bool(oldest)

    def save_ahead(self) -> None:
        """In a pool that has overflowed before, copy what will be evicted next, so that no request waits for that."""
        if self.archive.size and 2 * self.used > self.capacity and (oldest := self._oldest()):
            self.save(oldest)

    def save(self, slot: Slot) -> None:
        """Copy a prefix to RAM, if enough of it is about to be lost."""
        # Memory that cannot rewind may be unable to go on from the cells that stay.
        least = max(WORTH_A_COPY, slot.length // COPIES_A_TOKEN if self.rewinds else 0)
        if slot.own_cells >= least and self.archive.capacity:
            tokens = slot.tokens[: slot.length]
            size = self._memory._state_size(slot.seq) + sum(state.nbytes for state in slot.checkpoints.values())
            if self.archive.make_room(tokens, slot.scope, size, self.rewinds):
                state = self._memory._read_state(slot.seq)
                self.archive.add(Archived(tokens, slot.scope, slot.exact, state, dict(slot.checkpoints)))

    def _oldest(self, sparing: object = None) -> Slot | None:
        idle = (slot for slot in self.slots if slot.length and not slot.busy and slot is not sparing)
        return min(idle, key=lambda slot: slot.last_used, default=None)

    def _reach(self, slot: Slot, length: int) -> int:
        can_truncate = self.rewinds or self._memory.can_truncate(slot.seq, slot.layout.position(length))
        return length if can_truncate else latest(slot.checkpoints, length)

    def _vacant(self, sparing: object) -> Slot:
        """An empty slot, or else the one to spare, for want of any other."""
        while True:
            slot = next((slot for slot in self.slots if not slot.length and not slot.busy), None)
            if slot:
                return slot
            if not self.evict_oldest(sparing):
                assert isinstance(sparing, Slot)
                self.save(sparing)
                return sparing

    def _share(self, source: Slot, slot: Slot) -> None:
        self._memory.copy(source.seq, slot.seq)
        slot.length, slot.exact, source.last_used = source.length, source.exact, next(self._clock)
        slot.checkpoints = dict(source.checkpoints)
        for other, cells in [*source.shared.items(), (source, source.length)]:
            slot.shared[other] = other.shared[slot] = cells

    def _restore(self, saved: Archived, slot: Slot) -> None:
        if self.reserve(len(saved.tokens)) and self._memory._write_state(slot.seq, saved.state):
            # Attention adds up cells in the order that they lie in, which only an empty pool reproduces.
            slot.exact = 0 if self.used else saved.exact
            slot.checkpoints = dict(saved.checkpoints)
            self.grow(slot, len(saved.tokens))
            self.archive.touch(saved)
