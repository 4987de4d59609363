"""Finds the cached prefixes that have most in common with a prompt, without comparing it with each of them."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T", bound=Hashable)

# Most prompts part within their template's header, and a few tokens are compared faster than NumPy is called.
_TOKENS_COMPARED_SINGLY = 8


def common_prefix(a: array[int], b: array[int], limit: int) -> int:
    """Return the length of the common prefix of `a` and `b`, up to `limit`."""
    length = max(0, min(len(a), len(b), limit))
    for index in range(min(length, _TOKENS_COMPARED_SINGLY)):
        if a[index] != b[index]:
            return index
    if length <= _TOKENS_COMPARED_SINGLY:
        return length
    differs = np.frombuffer(a, np.int32, length) != np.frombuffer(b, np.int32, length)
    first = int(differs.argmax())
    return first if differs[first] else length


class _SortedKeys(Generic[T]):
    """Keys in lexicographic order, with an LCP array as in a suffix array.

    The common prefix of two keys is the least of those between neighbours from one to the other.
    """

    def __init__(self) -> None:
        self.keys: list[array[int]] = []
        self.values: list[T] = []
        self.gaps = [0]
        """At index i, the common prefix of keys i - 1 and i. It is 0 at both ends."""

    def locate(self, tokens: array[int]) -> tuple[int, int, int]:
        """Return the index at which `tokens` belong, and their common prefix with the key before and the key after."""
        keys, at = self.keys, bisect_left(self.keys, tokens)
        before = common_prefix(keys[at - 1], tokens, len(tokens)) if at else 0
        after = common_prefix(keys[at], tokens, len(tokens)) if at < len(keys) else 0
        return at, before, after

    def add(self, key: array[int], value: T) -> None:
        at, before, after = self.locate(key)
        self.keys.insert(at, key)
        self.values.insert(at, value)
        self.gaps[at : at + 1] = before, after

    def remove(self, key: array[int], value: T) -> None:
        at = self.values.index(value, bisect_left(self.keys, key))
        del self.keys[at], self.values[at]
        self.gaps[at : at + 2] = [min(self.gaps[at : at + 2])]


class PrefixIndex(Generic[T]):
    """Values by their tokens, kept apart by scope."""

    def __init__(self) -> None:
        self._scopes: dict[Hashable, _SortedKeys[T]] = {}
        self._places: dict[T, tuple[Hashable, array[int]]] = {}

    def put(self, value: T, scope: Hashable, tokens: array[int]) -> None:
        """File `value` under `tokens`, which must not change afterwards, in place of any that it had."""
        self.discard(value)
        if scope not in self._scopes:
            self._scopes[scope] = _SortedKeys()
        self._scopes[scope].add(tokens, value)
        self._places[value] = scope, tokens

    def discard(self, value: T) -> None:
        if place := self._places.pop(value, None):
            scope, tokens = place
            self._scopes[scope].remove(tokens, value)
            if not self._scopes[scope].keys:
                del self._scopes[scope]

    def nearest(self, scope: Hashable, tokens: array[int]) -> Iterator[tuple[int, T]]:
        """Yield the length of each common prefix with `tokens` and its value, the longest first, down to 1."""
        if not (found := self._scopes.get(scope)):
            return
        right, before, after = found.locate(tokens)
        left, values, gaps = right - 1, found.values, found.gaps
        while before or after:
            if before >= after:
                yield before, values[left]
                before, left = min(before, gaps[left]), left - 1
            else:
                yield after, values[right]
                after, right = min(after, gaps[right + 1]), right + 1
