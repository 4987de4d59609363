"""Turns the bytes of tokens into whole characters, and looks for stop strings in them."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Sequence
from typing import Protocol

from llamasrv.constraints.text_matcher import TextMatcher


class StopChecker(Protocol):
    """Looks for stop strings in one sequence's text."""

    stopped_at: str | None
    """The stop string that was found."""
    undecided: int
    """How many characters, at the end of the text so far, lie past the start of a stop string or still might."""

    def feed(self, text: str, *, final: bool = False) -> str:
        """Add text, and return what can now be sent. With `final`, all that is left."""


class StopStrings:
    """A `StopChecker` for raw text. It holds back what could be the start of a stop string.

    With `matcher`, a stop string counts only where the text before it is a whole match of the reply's regex, or
    else the text through it, which then keeps the stop string.
    """

    def __init__(self, stops: Sequence[str], matcher: Callable[[], TextMatcher] | None = None) -> None:
        self.stopped_at: str | None = None
        self.undecided = 0
        self._stops = stops
        self._matcher = matcher() if matcher else None
        self._held = ""

    def feed(self, text: str, *, final: bool = False) -> str:
        text = self._held + text
        if found := list(filter(None, (self._find(stop, text) for stop in self._stops))):
            end, _, self.stopped_at = min(found)
        else:
            end = len(text) if final else 0
            while end < len(text) and not any(stop.startswith(text[end:]) for stop in self._stops):
                end += 1
            if self._matcher:
                self._matcher.feed(text[:end])
        self._held, self.undecided = text[end:], len(text) - end
        return text[:end]

    def _find(self, stop: str, text: str) -> tuple[int, int, str] | None:
        """Return where `stop` ends the text, if it does, with its length and itself."""
        start = -1
        while (start := text.find(stop, start + 1)) >= 0:
            for end in (start, start + len(stop)):
                if not self._matcher or self._matcher.ends_after(text[:end]):
                    return end, len(stop), stop
        return None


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
