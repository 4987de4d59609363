"""An LRU store of responses and their items, for `previous_response_id` and `item_reference`."""

from __future__ import annotations

import json
from collections import Counter, OrderedDict, defaultdict
from typing import NotRequired, TypedDict, cast

from pydantic_core import to_json

from llamasrv._disk_store import DiskStore
from llamasrv.server.http.responses import Json

MAX_STORED_BYTES = 64 * 2**20

Key = tuple[str, str]
"""The digest of an API key, and an id."""


class StoredResponse(TypedDict):
    input: list[Json]
    """Includes the items of all earlier responses, so that dropping one of those breaks no chain."""
    response: Json
    with_logprobs: NotRequired[str]
    """The whole response as JSON, if it has logprobs. `response` lacks them, as parsing so many values is slow."""


class ResponseStore:
    """Holds JSON text, whose size is known exactly. Only the event loop's thread uses it."""

    def __init__(self, capacity: int = MAX_STORED_BYTES, disk: DiskStore | None = None) -> None:
        """`capacity` is for memory. Each entry also goes to `disk`, where only its id and its API key can open it."""
        self._capacity, self._disk = capacity, disk
        self._entries = defaultdict[str, OrderedDict[tuple[str, str], bytes]](OrderedDict)
        self._sizes = Counter[str]()
        """The bytes held for each API key. The key that holds the most loses its entries first."""

    @property
    def size(self) -> int:
        return self._sizes.total()

    def put(self, key: Key, stored: StoredResponse) -> None:
        """Store a response, evicting the least recently used if needed. One larger than the capacity is dropped."""
        self._put("response", key, stored)

    def get(self, key: Key) -> StoredResponse | None:
        return cast(StoredResponse | None, self._get("response", key))

    def delete(self, key: Key) -> bool:
        """Remove a response, and return whether it was there."""
        return self._delete("response", key)

    def put_item(self, key: Key, item: Json) -> None:
        """Store an output item. While it is referred to, it outlives its response, which holds the whole history."""
        self._put("item", key, item)

    def get_item(self, key: Key) -> Json | None:
        return cast(Json | None, self._get("item", key))

    def delete_item(self, key: Key) -> None:
        self._delete("item", key)

    def _put(self, kind: str, key: Key, value: object) -> None:
        self._delete(kind, key)
        if len(data := to_json(value)) > self._capacity:
            return
        if self._disk:
            self._disk.write(_secret(kind, key), data)
        self._hold(kind, key, data)

    def _hold(self, kind: str, key: Key, data: bytes) -> None:
        owner, id = key
        self._entries[owner][kind, id] = data
        self._sizes[owner] += len(data)
        while self.size > self._capacity:
            [(largest, _)] = self._sizes.most_common(1)
            self._sizes[largest] -= len(self._entries[largest].popitem(last=False)[1])

    def _get(self, kind: str, key: Key) -> object:
        entries, id = self._entries[key[0]], key[1]
        if data := entries.get((kind, id)):
            entries.move_to_end((kind, id))
        elif self._disk and (data := self._disk.read(_secret(kind, key))):
            self._hold(kind, key, data)
        if data and self._disk:
            self._disk.touch([_secret(kind, key)])
        return json.loads(data) if data else None

    def _delete(self, kind: str, key: Key) -> bool:
        owner, id = key
        data = self._entries[owner].pop((kind, id), b"")
        self._sizes[owner] -= len(data)
        return bool((self._disk and self._disk.delete(_secret(kind, key))) or data)


def _secret(kind: str, key: Key) -> bytes:
    return ascii((kind, key)).encode()
