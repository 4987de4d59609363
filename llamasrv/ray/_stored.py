"""Stored responses live apart from the replicas, so that they outlast one and any other can go on from them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import cast

from llamasrv.server.responses.store import Store, Stored


class Entry(Stored):
    session: str
    """Leads the next turn, which repeats none of the conversation, to the replica that has its prefix."""


class SharedStore:
    """A deployment. Its methods are coroutines so that Ray runs them all on one thread."""

    def __init__(self) -> None:
        self._store = Store()

    async def get(self, key: Hashable) -> Entry | None:
        return cast(Entry | None, self._store.get(key))

    async def change(self, key: Hashable, entry: Entry | None) -> None:
        if entry:
            self._store.put(key, entry)
        else:
            self._store.delete(key)


@dataclass(frozen=True)
class Change:
    """Travels in order with a reply's chunks, so it is made before the client sees the reply end."""

    key: Hashable
    stored: Stored | None


@dataclass(frozen=True)
class Loan:
    stored: Stored | None
    """The response that the request names, as the front found it under the request's own API key."""
    report: Callable[[Change], None]


loan: ContextVar[Loan] = ContextVar("loan")


class LentStore(Store):
    """What a replica's routes have in place of a store. It keeps nothing."""

    def get(self, key: Hashable) -> Stored | None:
        return loan.get().stored

    def put(self, key: Hashable, stored: Stored) -> None:
        loan.get().report(Change(key, stored))

    def delete(self, key: Hashable) -> bool:
        loan.get().report(Change(key, None))
        return loan.get().stored is not None
