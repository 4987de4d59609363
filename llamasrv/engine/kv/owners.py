"""Shares the caches fairly among owners, such as a server's API keys, so that none can empty them under another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol, TypeVar

_SEPARATOR = "\x1f"


class _Scoped(Protocol):
    @property
    def scope(self) -> Hashable: ...


T = TypeVar("T", bound=_Scoped)


def owned_salt(owner: str, salt: str) -> str:
    """Return the cache salt that stands for one of `owner`'s."""
    return owner + _SEPARATOR + salt


def owner_of(scope: Hashable) -> str:
    """Return the owner of a scope, which is a salt or a salt and an adapter. Most have the owner ""."""
    salt = scope[0] if isinstance(scope, tuple) else scope
    return salt.partition(_SEPARATOR)[0] if isinstance(salt, str) and _SEPARATOR in salt else ""


def of_largest_owner(entries: Sequence[T], size: Callable[[T], int], held: Counter[str]) -> list[T]:
    """Add the entries' sizes to their owners' totals in `held`, and return the entries of the largest owner."""
    owners = [owner_of(entry.scope) for entry in entries]
    for owner, entry in zip(owners, entries, strict=True):
        held[owner] += size(entry)
    largest = max(dict.fromkeys(owners), key=held.__getitem__, default="")
    return [entry for owner, entry in zip(owners, entries, strict=True) if owner == largest]
