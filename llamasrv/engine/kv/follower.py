"""The interface of a second cache that keeps the same prefixes as the KV cache, as a drafter's does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from llamasrv.engine.kv.slot import CacheSlot


class Follower(Protocol):
    """`KVCache` calls these after it has done the same to its own cells."""

    def copy(self, source: CacheSlot, target: CacheSlot) -> None:
        """Make the empty slot `target` hold what `source` does."""

    def trim(self, slot: CacheSlot, length: int) -> None:
        """Keep no more than belongs to the first `length` tokens."""

    def saved_size(self, slot: CacheSlot) -> int:
        """Return the bytes that `save` would take."""

    def save(self, slot: CacheSlot) -> Callable[[CacheSlot], None]:
        """Copy a slot out, and return the function that loads that copy into an empty slot."""
