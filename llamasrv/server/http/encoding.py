"""Encodes JSON and server-sent events. A long list is built and encoded in pieces, between other requests' work."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from fastapi import Request
from pydantic_core import to_json

T = TypeVar("T")

# A few milliseconds of work.
PIECE_BYTES = 128 * 2**10
# JSON allows these raw, but clients that read a stream with `str.splitlines` end a line at each.
_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}
# Stands for a `LazyList` in encoded JSON. It is never sent, so no client's text can hold it.
_PLACEHOLDER = secrets.token_hex(16)
_ENCODED_PLACEHOLDER = to_json(_PLACEHOLDER)


class LazyList:
    """A JSON array of `build(item)` for each of `items`. They are built only when encoded, `batch` at a time."""

    def __init__(self, build: Callable[[T], Any], items: Iterable[T], batch: int = 1) -> None:
        self._build = build
        self._items = items
        self.batch = batch

    def __iter__(self) -> Iterator[Any]:
        return map(self._build, self._items)


Parts = list[bytes | LazyList]
"""Encoded text, with the lazy lists in it still to be encoded."""


def _one_line(data: bytes) -> bytes:
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return data


def _event_head(event: str | None) -> bytes:
    return f"event: {event}\ndata: ".encode() if event else b"data: "


def sse(document: Any, event: str | None = None) -> bytes:
    """Encode one server-sent event at once. Its data is always one line."""
    return _event_head(event) + _one_line(to_json(document, fallback=list)) + b"\n\n"


def sse_parts(document: Any, event: str | None = None) -> Parts:
    """As `sse`, for an event that may be large."""
    return [_event_head(event), *json_parts(document), b"\n\n"]


def json_parts(document: Any) -> Parts:
    """Encode all of `document` but its lazy lists."""
    deferred: list[LazyList] = []

    def defer(items: LazyList) -> str:
        deferred.append(items)
        return _PLACEHOLDER

    head, *tails = _one_line(to_json(document, fallback=defer)).split(_ENCODED_PLACEHOLDER)
    parts: Parts = [head]
    for items, tail in zip(deferred, tails, strict=True):
        parts += [items, tail]
    return parts


def _expand(parts: Parts) -> Iterator[bytes]:
    for part in parts:
        if isinstance(part, bytes):
            yield part
            continue
        items, separator = iter(part), b""
        yield b"["
        while batch := list(islice(items, part.batch)):
            yield separator
            yield from _expand(json_parts(batch[0])) if part.batch == 1 else [_one_line(to_json(batch)[1:-1])]
            separator = b","
        yield b"]"


def pieces(parts: Parts) -> Iterator[bytes]:
    """Encode `parts` piece by piece. Only the last piece is shorter than `PIECE_BYTES`, and it may be empty."""
    piece = bytearray()
    for data in _expand(parts):
        piece += data
        if len(piece) >= PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)


async def yield_to_others(request: Request) -> None:
    """Let the event loop run. However many large responses there are, it encodes one piece in each iteration."""
    async with request.app.state.encoding_lock:
        await asyncio.sleep(0)


async def encode(request: Request, parts: Parts) -> bytes:
    """Return the whole text of `parts`, and let the event loop run between its pieces."""
    encoded = []
    for piece in pieces(parts):
        encoded.append(piece)
        if len(piece) >= PIECE_BYTES:
            await yield_to_others(request)
    return b"".join(encoded)
