"""Keeps stored responses outside the replicas, so that they outlive one and any other can continue from them."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import cast

from llamasrv.server.routes.openai.responses.store import Key, ResponseStore, StoredResponse


class SessionResponse(StoredResponse):
    session: str
    """Routes the next turn, whose body repeats none of the conversation, to the replica that has cached it."""


class SharedStore:
    """The deployment that holds the store. Its methods are coroutines so that Ray runs them all on one thread."""

    def __init__(self) -> None:
        self._store = ResponseStore()

    async def get(self, key: Key) -> SessionResponse | None:
        return cast(SessionResponse | None, self._store.get(key))

    async def change(self, key: Key, entry: SessionResponse | None) -> None:
        """Store `entry`, or delete the key if it is None."""
        if entry:
            self._store.put(key, entry)
        else:
            self._store.delete(key)


@dataclass(frozen=True)
class StoreUpdate:
    """A write or deletion. It is sent in order with a response's chunks, so it applies before the response ends."""

    key: Key
    stored: StoredResponse | None


@dataclass(frozen=True)
class StoreAccess:
    """One request's view of the shared store."""

    stored: StoredResponse | None
    """The response that the request names, as the ingress found it under the request's own API key."""
    report: Callable[[StoreUpdate], None]


store_access: ContextVar[StoreAccess] = ContextVar("loan")


class ReplicaStore(ResponseStore):
    """The store that a replica's routes see. It keeps nothing, and goes through the request's `StoreAccess`."""

    def get(self, key: Key) -> StoredResponse | None:
        return store_access.get().stored

    def put(self, key: Key, stored: StoredResponse) -> None:
        store_access.get().report(StoreUpdate(key, stored))

    def delete(self, key: Key) -> bool:
        store_access.get().report(StoreUpdate(key, None))
        return store_access.get().stored is not None
