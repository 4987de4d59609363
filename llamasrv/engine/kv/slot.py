"""A slot: one of llama.cpp's sequence ids, with the prefix and the checkpoints that it holds."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable
from typing import Protocol

from llamasrv.engine.kv.host_cache import Checkpoints
from llamasrv.engine.kv.media_spans import TEXT


class CacheSlot:
    """One of llama.cpp's sequence ids. Its cells hold `tokens[:length]`. While busy, `tokens` is its sequence's."""

    def __init__(self, seq: int) -> None:
        self.seq = seq
        self.tokens = array("i")
        self.spans = TEXT
        self.length = 0
        self.exact = 0
        """How many leading cells are bit for bit what a seeded sequence would compute in an empty cache."""
        self.saved = self.saved_checkpoint = 0
        """How far the disk tier has dealt with its cells, and with its checkpoints."""
        self.scope: Hashable = None
        self.busy = False
        self.last_used = 0
        self.shared: dict[CacheSlot, int] = {}
        """How many leading cells are also another slot's. Equal tokens computed twice are not shared."""
        self.checkpoints: Checkpoints = {}
        self.draft_checkpoint: Checkpoints = {}
        """The checkpoint that undoes the present step's draft, if any. It is never shared with another slot."""
        self.first_boundary = 0
        """Where its system prompt probably ends, or 0."""
        self.checkpoint_positions: set[int] = set()
        """Lengths at which the running sequence is to end a chunk and leave a checkpoint."""

    @property
    def unshared_cells(self) -> int:
        """How many cells evicting it would free."""
        return self.length - max(self.shared.values(), default=0)


class Follower(Protocol):
    """A second cache that keeps the same prefixes, as a drafter's does. `KVCache` tells it of each change to a slot."""

    def copy(self, source: CacheSlot, target: CacheSlot) -> None:
        """Make the empty slot `target` hold what `source` does."""

    def trim(self, slot: CacheSlot, length: int) -> None:
        """Keep no more than belongs to the first `length` tokens."""

    def saved_size(self, slot: CacheSlot) -> int:
        """Return the bytes that `save` would take."""

    def save(self, slot: CacheSlot) -> Callable[[CacheSlot], None]:
        """Copy a slot out, and return the function that loads that copy into an empty slot."""
