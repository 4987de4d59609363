"""Turns the bytes of tokens into text that is safe to send: whole characters, and nothing of a stop string."""

from __future__ import annotations

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str] = ()) -> None:
        self._stops = stops
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        self._held = ""
        self.seen = 0
        """Characters decoded so far."""
        self.released = 0
        """Characters returned so far. The rest could be the start of a stop string."""
        self.stopped_at: str | None = None

    def feed(self, piece: bytes, *, final: bool = False) -> str:
        """The text that is now certain. With `final`, all that is left."""
        text = self._decode(piece, final)
        self.seen += len(text)
        if self._stops:
            text = self._screen(self._held + text, final)
        self.released += len(text)
        return text

    def _screen(self, text: str, final: bool) -> str:
        found = [(start, len(stop), stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            end, _, self.stopped_at = min(found)
            self._held = ""
            return text[:end]
        end = len(text) if final else 0
        while end < len(text) and not any(stop.startswith(text[end:]) for stop in self._stops):
            end += 1
        self._held = text[end:]
        return text[:end]
