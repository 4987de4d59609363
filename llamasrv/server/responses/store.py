"""The responses that `previous_response_id` can go on from. They live in memory, and the least used go first."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Hashable
from typing import TypedDict

from pydantic_core import to_json

from llamasrv.server.replies import Json

MOST_STORED_BYTES = 64 * 2**20


class Stored(TypedDict):
    input: list[Json]
    """With the items of all earlier responses, so that dropping one of those breaks no chain."""
    response: Json


class Store:
    """Holds JSON text, whose size is known exactly. Only the event loop's thread uses it."""

    def __init__(self, capacity: int = MOST_STORED_BYTES) -> None:
        self.size = 0
        self._capacity = capacity
        self._entries = OrderedDict[Hashable, bytes]()

    def put(self, key: Hashable, stored: Stored) -> None:
        self.delete(key)
        if len(data := to_json(stored)) > self._capacity:
            return
        self._entries[key] = data
        self.size += len(data)
        while self.size > self._capacity:
            self.delete(next(iter(self._entries)))

    def get(self, key: Hashable) -> Stored | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        stored: Stored = json.loads(self._entries[key])
        return stored

    def delete(self, key: Hashable) -> bool:
        data = self._entries.pop(key, b"")
        self.size -= len(data)
        return bool(data)
