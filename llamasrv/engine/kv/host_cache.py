"""Prefixes that were evicted from the KV pool, kept in RAM under a cap."""

from __future__ import annotations

from array import array
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

State = NDArray[np.uint8]
Checkpoints = dict[int, State]
"""Copies of the part of a sequence that cannot be rewound, by the length that it had."""

# Every admission compares its prompt with each entry.
MOST_ENTRIES = 256


def common_prefix(a: array[int], b: array[int], limit: int) -> int:
    length = min(len(a), len(b), limit)
    if length <= 0:
        return 0
    differs = np.frombuffer(a, np.int32, length) != np.frombuffer(b, np.int32, length)
    first = int(differs.argmax())
    return first if differs[first] else length


def latest(checkpoints: Checkpoints, length: int) -> int:
    return max((at for at in checkpoints if at <= length), default=0)


@dataclass(frozen=True, eq=False)
class Archived:
    tokens: array[int]
    scope: Hashable
    exact: int
    state: State
    checkpoints: Checkpoints

    @property
    def size(self) -> int:
        return self.state.nbytes + sum(state.nbytes for state in self.checkpoints.values())


class Archive:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._entries: list[Archived] = []  # The least recently used comes first.

    def within(self, scope: Hashable) -> list[Archived]:
        return [entry for entry in self._entries if entry.scope == scope]

    def make_room(self, tokens: array[int], scope: Hashable, size: int, rewinds: bool) -> bool:
        """Whether a state of `size` bytes is worth adding. Room comes first, so that the cap holds at every moment."""
        if size > self.capacity:
            return False
        for entry in self.within(scope):
            common = common_prefix(entry.tokens, tokens, len(tokens))
            if common == len(tokens) and (rewinds or common == len(entry.tokens)):
                self.touch(entry)
                return False
            if common == len(entry.tokens):
                self._remove(entry)  # An earlier turn of the same conversation.
        while self.size + size > self.capacity or len(self._entries) >= MOST_ENTRIES:
            self._remove(self._entries[0])
        return True

    def add(self, entry: Archived) -> None:
        self._entries.append(entry)
        self.size += entry.size

    def touch(self, entry: Archived) -> None:
        if entry in self._entries:
            self._remove(entry)
            self.add(entry)

    def _remove(self, entry: Archived) -> None:
        self._entries.remove(entry)
        self.size -= entry.size
