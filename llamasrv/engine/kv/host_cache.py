"""The host prefix cache: prefixes evicted from the KV cache, kept in RAM under a cap."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llamasrv.native.memory import MemoryKind

State = NDArray[np.uint8]
Checkpoints = dict[int, State]
"""Copies of the part of a sequence that cannot be rolled back, by the length that it had."""

# Every admission compares its prompt with each entry.
MAX_ENTRIES = 256


def common_prefix(a: array[int], b: array[int], limit: int) -> int:
    """Return the length of the common prefix of `a` and `b`, up to `limit`."""
    length = min(len(a), len(b), limit)
    if length <= 0:
        return 0
    differs = np.frombuffer(a, np.int32, length) != np.frombuffer(b, np.int32, length)
    first = int(differs.argmax())
    return first if differs[first] else length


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

    @property
    def size(self) -> int:
        return self.state.nbytes + sum(state.nbytes for state in self.checkpoints.values())


class HostPrefixCache:
    """An LRU cache of at most `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._entries: list[HostPrefix] = []  # The least recently used comes first.

    def in_scope(self, scope: Hashable) -> list[HostPrefix]:
        return [entry for entry in self._entries if entry.scope == scope]

    def make_room(self, tokens: array[int], scope: Hashable, exact: int, size: int, kind: MemoryKind) -> bool:
        """Evict until `size` bytes are free. Returns False if the prefix is too large or is already cached.

        Call it before reading the state, so that the cap holds at every moment.
        """
        if size > self.capacity:
            return False
        for entry in self.in_scope(scope):
            common = common_prefix(entry.tokens, tokens, len(tokens))
            # An entry stands in for another only if seeded requests can use as much of it.
            covers = common == len(tokens) and (kind.can_roll_back_anywhere or common == len(entry.tokens))
            if covers and entry.exact >= exact:
                self.touch(entry)
                return False
            if common == len(entry.tokens) and exact >= entry.exact:
                self._remove(entry)  # An earlier turn of the same conversation.
        while self.size + size > self.capacity or len(self._entries) >= MAX_ENTRIES:
            self._remove(self._entries[0])
        return True

    def add(self, entry: HostPrefix) -> None:
        self._entries.append(entry)
        self.size += entry.size

    def touch(self, entry: HostPrefix) -> None:
        """Mark an entry as the most recently used."""
        if entry in self._entries:
            self._remove(entry)
            self.add(entry)

    def _remove(self, entry: HostPrefix) -> None:
        self._entries.remove(entry)
        self.size -= entry.size
