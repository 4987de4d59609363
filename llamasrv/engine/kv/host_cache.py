"""The host prefix cache: prefixes evicted from the KV cache, kept in RAM under a cap."""

from __future__ import annotations

from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamasrv.engine.kv.owners import of_largest_owner, owner_of
from llamasrv.engine.kv.prefix_index import PrefixIndex
from llamasrv.native.memory import MemoryKind

State = NDArray[np.uint8]
Checkpoints = dict[int, State]
"""Copies of the part of a sequence that cannot be rolled back, by the length that it had."""

# Each entry also holds its tokens, which the cap in bytes does not count.
MAX_ENTRIES = 256
# Copying a sequence to or from RAM costs about as much as computing this many of its tokens on a small model.
MIN_OFFLOAD_TOKENS = 48


def latest_checkpoint(checkpoints: Iterable[int], length: int) -> int:
    """Return the position of the last checkpoint at or before `length`, or 0."""
    return max((at for at in checkpoints if at <= length), default=0)


@dataclass(frozen=True, eq=False)
class HostPrefix:
    """A copy of a slot: its tokens, llama.cpp's state for them, and its checkpoints."""

    tokens: array[int]
    scope: Hashable
    exact: int
    state: State
    checkpoints: Checkpoints
    follower_states: tuple[Callable[[Any], None], ...] = ()
    """What each `Follower.save` returned."""
    follower_bytes: int = 0

    @property
    def size(self) -> int:
        return self.state.nbytes + self.follower_bytes + sum(state.nbytes for state in self.checkpoints.values())


class HostPrefixCache:
    """An LRU cache of at most `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self.index = PrefixIndex[HostPrefix]()
        self._entries = OrderedDict[HostPrefix, None]()  # The least recently used comes first.

    def in_scope(self, scope: Hashable) -> list[HostPrefix]:
        return [entry for entry in self._entries if entry.scope == scope]

    def make_room(self, tokens: array[int], scope: Hashable, exact: int, size: int, kind: MemoryKind) -> bool:
        """Evict until `size` bytes are free. Returns False if the prefix is too large or is already cached.

        Call it before reading the state, so that the cap holds at every moment.
        """
        if size > self.capacity:
            return False
        superseded = []
        for common, entry in self.index.nearest(scope, tokens):
            if common < MIN_OFFLOAD_TOKENS:
                break
            # An entry stands in for another only if seeded requests can use as much of it.
            covers = common == len(tokens) and (kind.can_roll_back_anywhere or common == len(entry.tokens))
            if covers and entry.exact >= exact:
                self.touch(entry)
                return False
            if common == len(entry.tokens) and exact >= entry.exact:
                superseded.append(entry)  # An earlier turn of the same conversation.
        for entry in superseded:
            self._remove(entry)
        while not self.has_room(size):
            if not self._evict_for(owner_of(scope), size):
                return False
        return True

    def has_room(self, size: int, n_entries: int = 1) -> bool:
        return self.size + size <= self.capacity and len(self._entries) + n_entries <= MAX_ENTRIES

    def _evict_for(self, owner: str, size: int) -> bool:
        """Evict the largest owner's oldest entry. Return False instead if `owner`, with `size` added, has more."""
        is_counted = len(self._entries) >= MAX_ENTRIES
        held = Counter({owner: 1 if is_counted else size})
        oldest, *_ = of_largest_owner(list(self._entries), lambda entry: 1 if is_counted else entry.size, held)
        if is_fair := held[owner_of(oldest.scope)] >= held[owner]:
            self._remove(oldest)
        return is_fair

    def add(self, entry: HostPrefix) -> None:
        self._entries[entry] = None
        self.index.put(entry, entry.scope, entry.tokens)
        self.size += entry.size

    def touch(self, entry: HostPrefix) -> None:
        """Mark an entry as the most recently used."""
        if entry in self._entries:
            self._entries.move_to_end(entry)

    def _remove(self, entry: HostPrefix) -> None:
        del self._entries[entry]
        self.index.discard(entry)
        self.size -= entry.size
