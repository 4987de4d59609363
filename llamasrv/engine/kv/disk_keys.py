"""Derives the secrets of the disk tier's entries from the tokens that they hold, and finds those of a prompt.

The secret of a length is a hash of all tokens up to it, so equal prefixes share their entries, and only someone who
has the prompt can open them.
"""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from llamasrv._disk_store import DiskStore
from llamasrv.native.lora import Adapter

BLOCK_TOKENS = 128
# Each kind of entry adds its own suffix to the secret of a length.
CELLS, CHECKPOINT = b"cells", b"checkpoint"


class Block(NamedTuple):
    """An entry with the cells from `start` to `end`."""

    start: int
    end: int
    secret: bytes
    n_bytes: int


def block_start(end: int) -> int:
    """Return where the block that holds the token before `end` begins."""
    return (end - 1) // BLOCK_TOKENS * BLOCK_TOKENS


class Keys:
    """The secrets for the first `length` of some tokens. `identity` stands for all else that their cells depend on."""

    def __init__(self, store: DiskStore, identity: str, scope: Hashable, tokens: array[int], length: int) -> None:
        parts = scope if isinstance(scope, tuple) else (scope,)
        lasting = [(part.identity, part.scale) if isinstance(part, Adapter) else part for part in parts]
        self._store, self._tokens = store, tokens[:length]
        self._chain = [hashlib.blake2b(ascii((identity, lasting)).encode()).digest()]
        for end in range(BLOCK_TOKENS, length + 1, BLOCK_TOKENS):
            self._chain.append(self.secret(end, b""))

    def secret(self, length: int, suffix: bytes) -> bytes:
        start = block_start(length)
        return hashlib.blake2b(self._chain[start // BLOCK_TOKENS] + self._tokens[start:length]).digest() + suffix

    def block(self, end: int, suffixes: tuple[bytes, ...]) -> Block | None:
        """Return the block that ends at `end`, under the first of `suffixes` that the disk has."""
        for secret in (self.secret(end, suffix) for suffix in suffixes):
            if size := self._store.size_of(secret):
                return Block(block_start(end), end, secret, size)
        return None

    def blocks(self, start: int, suffixes: tuple[bytes, ...]) -> Iterator[Block]:
        """Yield the whole blocks from the one that holds token `start`, up to the first that is missing."""
        for end in range(block_start(start + 1) + BLOCK_TOKENS, len(self._tokens) + 1, BLOCK_TOKENS):
            if not (block := self.block(end, suffixes)):
                return
            yield block

    def latest_checkpoint(self, after: int, limit: int) -> int:
        """Return the greatest length above `after`, up to `limit`, that has a checkpoint on disk, or 0."""
        lengths = range(min(limit, len(self._tokens)), after, -1)
        return next((at for at in lengths if self._store.size_of(self.secret(at, CHECKPOINT))), 0)

    def lineage(self, length: int, suffixes: tuple[bytes, ...]) -> Iterator[bytes]:
        """Yield the secrets of all that a prefix of `length` tokens may need, from its start."""
        for end in (*range(BLOCK_TOKENS, length, BLOCK_TOKENS), length):
            yield from (self.secret(end, suffix) for suffix in suffixes)
        yield self.secret(length, CHECKPOINT)
