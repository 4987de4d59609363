"""Tokens, indexed so that earlier occurrences of a suffix are found in constant time."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Longest first. A chain of a short n-gram can be too crowded to reach the one occurrence that matches at length.
ORDERS = (4, 2, 1)
HASH_MULTIPLIER = 0x9E3779B1
MAX_CHAIN_STEPS = 8
MAX_MATCH = 24
MIN_VECTORIZED_TOKENS = 64
# NumPy's temporary arrays take several times the memory of the index itself.
MAX_VECTORIZED_TOKENS = 4096


class NgramIndex:
    """Hash chains, as in an LZ77 compressor: 17 bytes a token beside a fixed table, and no Python object for any."""

    def __init__(self, table_bits: int) -> None:
        self.tokens = array("i")
        self.forced = bytearray()
        """For each token, whether a grammar left no other choice."""
        self._mask = (1 << table_bits) - 1
        # A position stands for the n-gram that ends just before it, so 0 can mean "none".
        self._latest = {order: array("i", bytes(4 << table_bits)) for order in ORDERS}
        self._earlier = {order: array("i") for order in ORDERS}

    def extend(self, new: Sequence[int], forced: bytes = b"") -> None:
        """Append and index tokens. `forced` has a flag for each, or is empty if none was forced."""
        start = len(self.tokens)
        self.tokens.extend(new)
        self.forced += forced or bytes(len(new))
        for order in ORDERS:
            self._earlier[order].frombytes(bytes(4 * len(new)))
            if len(new) >= MIN_VECTORIZED_TOKENS:
                for first in range(max(start, order), len(self.tokens), MAX_VECTORIZED_TOKENS):
                    self._index_many(order, first, min(first + MAX_VECTORIZED_TOKENS, len(self.tokens)))
                continue
            latest, earlier = self._latest[order], self._earlier[order]
            for position in range(max(start, order), len(self.tokens)):
                key = self._key(self.tokens[position - order : position])
                earlier[position], latest[key] = latest[key], position

    def matches(self, context: Sequence[int]) -> list[tuple[int, int]]:
        """Find recent occurrences of the end of `context`: for each, the match's length and the position after it."""
        tokens, found = self.tokens, []
        for order in ORDERS:
            if order > len(context):
                continue
            position, earlier = self._latest[order][self._key(context[-order:])], self._earlier[order]
            for _ in range(MAX_CHAIN_STEPS):
                if not position:
                    break
                length, max_length = 0, min(MAX_MATCH, position, len(context))
                while length < max_length and tokens[position - 1 - length] == context[-1 - length]:
                    length += 1
                if length >= order:
                    found.append((length, position))
                position = earlier[position]
            if found:
                break
        return found

    def _key(self, ngram: Sequence[int]) -> int:
        key = 0
        for token in ngram:
            key = (key + token) * HASH_MULTIPLIER & 0xFFFFFFFF
        return key >> 12 & self._mask

    def _index_many(self, order: int, start: int, end: int) -> None:
        """Index the n-grams from `start` to `end` with NumPy, to the same effect as the loop in `extend`."""
        tokens = np.frombuffer(self.tokens, np.uint32)
        keys: NDArray[Any] = np.zeros(end - start, np.uint32)
        for back in range(order, 0, -1):
            keys = (keys + tokens[start - back : end - back]) * np.uint32(HASH_MULTIPLIER)
        keys = keys >> 12 & self._mask
        by_key = np.argsort(keys, kind="stable")
        keys, positions = keys[by_key], by_key + start
        latest, earlier = np.frombuffer(self._latest[order], np.int32), np.frombuffer(self._earlier[order], np.int32)
        repeats = keys[1:] == keys[:-1]
        earlier[positions] = latest[keys]
        earlier[positions[1:][repeats]] = positions[:-1][repeats]
        is_last = np.append(~repeats, True)
        latest[keys[is_last]] = positions[is_last]
