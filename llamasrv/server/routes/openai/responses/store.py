"""An in-memory LRU store of responses and their items, for `previous_response_id` and `item_reference`."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Hashable
from typing import NotRequired, TypedDict, cast

from pydantic_core import to_json

from llamasrv.server.http.responses import Json

MAX_STORED_BYTES = 64 * 2**20


class StoredResponse(TypedDict):
    input: list[Json]
    """Includes the items of all earlier responses, so that dropping one of those breaks no chain."""
    response: Json
    with_logprobs: NotRequired[str]
    """The whole response as JSON, if it has logprobs. `response` lacks them, as parsing so many values is slow."""


class ResponseStore:
    """Holds JSON text, whose size is known exactly. Only the event loop's thread uses it."""

    def __init__(self, capacity: int = MAX_STORED_BYTES) -> None:
        self.size = 0
        self._capacity = capacity
        self._entries = OrderedDict[Hashable, bytes]()

    def put(self, key: Hashable, stored: StoredResponse) -> None:
        """Store a response, evicting the least recently used if needed. One larger than the capacity is dropped."""
        self._put(("response", key), stored)

    def get(self, key: Hashable) -> StoredResponse | None:
        return cast(StoredResponse | None, self._get(("response", key)))

    def delete(self, key: Hashable) -> bool:
        """Remove a response, and return whether it was there."""
        return self._delete(("response", key))

    def put_item(self, key: Hashable, item: Json) -> None:
        """Store an output item. While it is referred to, it outlives its response, which holds the whole history."""
        self._put(("item", key), item)

    def get_item(self, key: Hashable) -> Json | None:
        return cast(Json | None, self._get(("item", key)))

    def delete_item(self, key: Hashable) -> None:
        self._delete(("item", key))

    def _put(self, key: Hashable, value: object) -> None:
        self._delete(key)
        if len(data := to_json(value)) > self._capacity:
            return
        self._entries[key] = data
        self.size += len(data)
        while self.size > self._capacity:
            self._delete(next(iter(self._entries)))

    def _get(self, key: Hashable) -> object:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return json.loads(self._entries[key])

    def _delete(self, key: Hashable) -> bool:
        data = self._entries.pop(key, b"")
        self.size -= len(data)
        return bool(data)
