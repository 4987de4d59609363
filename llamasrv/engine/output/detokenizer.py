"""Turns the bytes of tokens into whole characters, and looks for stop strings in them."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from typing import Protocol


class StopChecker(Protocol):
    """Looks for stop strings in one sequence's text."""

    stopped_at: str | None
    """The stop string that was found."""
    undecided: int
    """How many characters, at the end of the text so far, lie past the start of a stop string or still might."""

    def feed(self, text: str, *, final: bool = False) -> str:
        """Add text, and return what can now be sent. With `final`, all that is left."""


class StopStrings:
    """A `StopChecker` for raw text. It holds back what could be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped_at: str | None = None
        self.undecided = 0
        self._stops = stops
        self._held = ""

    def feed(self, text: str, *, final: bool = False) -> str:
        text = self._held + text
        if found := [(start, len(stop), stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, _, self.stopped_at = min(found)
        else:
            end = len(text) if final else 0
            while end < len(text) and not any(stop.startswith(text[end:]) for stop in self._stops):
                end += 1
        self._held, self.undecided = text[end:], len(text) - end
        return text[:end]


class Detokenizer:
    """Decodes UTF-8 incrementally, and passes the text through a `StopChecker` if there is one."""

    def __init__(self, stop_checker: StopChecker | None = None) -> None:
        self._stop_checker = stop_checker
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        self.seen = 0
        """Characters decoded so far."""
        self.released = 0
        """Characters known to come before any stop string."""
        self.stopped_at: str | None = None
        """The stop string that was found."""

    def feed(self, piece: bytes, *, final: bool = False) -> str:
        """Add a token's bytes, and return the text that can now be sent. With `final`, all that is left."""
        text = self._decode(piece, final)
        self.released = self.seen = self.seen + len(text)
        if checker := self._stop_checker:
            text = checker.feed(text, final=final)
            self.released -= checker.undecided
            self.stopped_at = checker.stopped_at
        return text
