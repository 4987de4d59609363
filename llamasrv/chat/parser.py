"""Turns a reply's text into events as it arrives.

A format is read by a generator that pulls from a `Scanner` and pauses whenever the text runs out. Only text that
may be the start of a marker is held back, so the work per token does not grow with the reply.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import lru_cache
from typing import TypeVar

from llamasrv.chat.events import Event, ReasoningDelta, TextDelta, ToolCallDelta

T = TypeVar("T")
Reading = Generator[None, None, T]
Reader = Callable[["Scanner"], Reading[None]]
Sink = Callable[[str], object]

_JSON_STRUCTURE = re.compile(r'["\\{}\[\]]')


class Parser:
    """Reads one reply. Without a reader, all of it is the answer."""

    def __init__(self, reader: Reader | None = None) -> None:
        self._scanner = Scanner()
        self._reading = reader(self._scanner) if reader else None

    def feed(self, text: str) -> list[Event]:
        """The events that `text` completes."""
        if self._reading is None:
            return [TextDelta(text)] if text else []
        self._scanner.unread += text
        with suppress(EOFError):
            next(self._reading, None)
        events, self._scanner.events = self._scanner.events, []
        return events

    def finish(self) -> list[Event]:
        """The events for what was held back, once the reply has ended."""
        self._scanner.ended = True
        return self.feed("")


class Scanner:
    """The unread text and the events so far. Waiting for more after the reply has ended raises `EOFError`."""

    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.events: list[Event] = []
        self._calls = 0

    def text(self, text: str) -> None:
        self.events.append(TextDelta(text))

    def reasoning(self, text: str) -> None:
        self.events.append(ReasoningDelta(text))

    def call(self, name: str) -> None:
        self.events.append(ToolCallDelta(self._calls, f"call_{secrets.token_hex(12)}", name, ""))
        self._calls += 1

    def arguments(self, text: str) -> None:
        last = self.events[-1] if self.events else None
        if isinstance(last, ToolCallDelta):
            self.events[-1] = ToolCallDelta(last.index, last.id, last.name, last.arguments + text)
        else:
            self.events.append(ToolCallDelta(self._calls - 1, None, None, text))

    def until(self, *markers: str, sink: Sink | None = None) -> Reading[str]:
        """Pass text to `sink` up to the first of `markers`, and take and return that marker."""
        whole, partial = _patterns(markers)
        longest = max(map(len, markers))
        while not (found := whole.search(self.unread)):
            held = None if self.ended else partial.search(self.unread, max(0, len(self.unread) - longest))
            self._pass(held.start() if held else len(self.unread), sink)
            yield from self._more()
        self._pass(found.start(), sink)
        self._pass(len(found[0]), None)
        return found[0]

    def collect(self, *markers: str) -> Reading[tuple[str, str]]:
        """The text before the first of `markers`, and that marker."""
        parts: list[str] = []
        marker = yield from self.until(*markers, sink=parts.append)
        return "".join(parts), marker

    def rest(self, sink: Sink | None) -> Reading[None]:
        """Pass all further text to `sink`."""
        while True:
            self._pass(len(self.unread), sink)
            yield from self._more()

    def sees(self, *markers: str) -> Reading[str]:
        """The first of `markers` that comes next, if any does. It stays unread."""
        while True:
            for marker in markers:
                if self.unread.startswith(marker):
                    return marker
                if marker.startswith(self.unread) and not self.ended:
                    break
            else:
                return ""
            yield

    def takes(self, *markers: str) -> Reading[str]:
        """Take whichever of `markers` comes next, if any does."""
        found = yield from self.sees(*markers)
        self._pass(len(found), None)
        return found

    def skip(self, characters: str) -> Reading[None]:
        """Drop any run of `characters`."""
        while not (rest := self.unread.lstrip(characters)):
            self.unread = ""
            yield from self._more()
        self.unread = rest

    def json_object(self, sink: Sink) -> Reading[None]:
        """Pass one JSON object to `sink`. Markers inside its strings are text."""
        yield from self.skip(" \n")
        depth, quoted, position = 0, False, 0
        while True:
            while found := _JSON_STRUCTURE.search(self.unread, position):
                position = found.end()
                if found[0] == "\\":
                    position += 1
                elif found[0] == '"':
                    quoted = not quoted
                elif not quoted:
                    depth += 1 if found[0] in "{[" else -1
                    if depth == 0:
                        self._pass(position, sink)
                        return
            position = max(0, position - len(self.unread))
            self._pass(len(self.unread), sink)
            yield from self._more()

    def json_string(self, end: str) -> Reading[None]:
        """Add the raw text before `end` to the arguments, as a JSON string."""
        self.arguments('"')
        yield from self.until(end, sink=lambda text: self.arguments(json.dumps(text, ensure_ascii=False)[1:-1]))
        self.arguments('"')

    def _pass(self, length: int, sink: Sink | None) -> None:
        if length and sink:
            sink(self.unread[:length])
        self.unread = self.unread[length:]

    def _more(self) -> Reading[None]:
        if self.ended:
            raise EOFError
        yield


@lru_cache(maxsize=128)
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One pattern for the markers, and one for a text that ends in the start of one."""
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    whole = "|".join(map(re.escape, markers))
    return re.compile(whole), re.compile(f"(?:{'|'.join(map(re.escape, starts))})\\Z")
