"""Parses a reply's text into events incrementally, as it is generated.

A format is parsed by a coroutine (a generator) that reads from a `Scanner` and yields whenever the text runs out. Only
text that may be the start of a marker is held back, so the work per token does not grow with the reply.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
ParseCoroutine = Generator[None, None, T]
"""Yields to wait for more text, and returns a `T`. Call one with `yield from`."""
ParseFunction = Callable[["Scanner"], ParseCoroutine[None]]
Sink = Callable[[str], object]

_JSON_STRUCTURE = re.compile(r'["\\{}\[\]]')


@dataclass(frozen=True, slots=True)
class TextDelta:
    """The next piece of the answer."""

    text: str


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    """The next piece of the reasoning that comes before the answer."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """The next piece of the tool call at `index`.

    Only a call's first delta has `id` and `name`. The `arguments` of all its deltas concatenate to JSON.
    """

    index: int
    id: str | None
    name: str | None
    arguments: str


Event = TextDelta | ReasoningDelta | ToolCallDelta


class Parser:
    """Parses one reply. Without a parse function, all of the text is the answer."""

    def __init__(self, parse: ParseFunction | None = None) -> None:
        self._scanner = Scanner()
        self._coroutine = parse(self._scanner) if parse else None

    def feed(self, text: str) -> list[Event]:
        """Add generated text and return the events that it completes."""
        if self._coroutine is None:
            return [TextDelta(text)] if text else []
        self._scanner.unread += text
        with suppress(EOFError):
            next(self._coroutine, None)
        events, self._scanner.events = self._scanner.events, []
        return events

    def finish(self) -> list[Event]:
        """End the reply and return the events for any text that was held back."""
        self._scanner.ended = True
        return self.feed("")


class Scanner:
    """A parse coroutine's input (the unread text) and output (the events so far).

    Waiting for more text after the reply has ended raises `EOFError`, which ends the coroutine.
    """

    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.events: list[Event] = []
        self._n_calls = 0

    def emit_text(self, text: str) -> None:
        self.events.append(TextDelta(text))

    def emit_reasoning(self, text: str) -> None:
        self.events.append(ReasoningDelta(text))

    def start_call(self, name: str) -> None:
        """Emit the first delta of a new tool call, with a random id."""
        self.events.append(ToolCallDelta(self._n_calls, f"call_{secrets.token_hex(12)}", name, ""))
        self._n_calls += 1

    def emit_arguments(self, text: str) -> None:
        """Append JSON text to the arguments of the current tool call."""
        last = self.events[-1] if self.events else None
        if isinstance(last, ToolCallDelta):
            self.events[-1] = ToolCallDelta(last.index, last.id, last.name, last.arguments + text)
        else:
            self.events.append(ToolCallDelta(self._n_calls - 1, None, None, text))

    def read_until(self, *markers: str, sink: Sink | None = None) -> ParseCoroutine[str]:
        """Pass text to `sink` up to the first of `markers`, then consume and return that marker."""
        whole, partial = _patterns(markers)
        longest = max(map(len, markers))
        while not (found := whole.search(self.unread)):
            held = None if self.ended else partial.search(self.unread, max(0, len(self.unread) - longest))
            self._advance(held.start() if held else len(self.unread), sink)
            yield from self._wait_for_text()
        self._advance(found.start(), sink)
        self._advance(len(found[0]), None)
        return found[0]

    def collect_until(self, *markers: str) -> ParseCoroutine[tuple[str, str]]:
        """Consume up to and including the first of `markers`. Return the text before it, and the marker."""
        parts: list[str] = []
        marker = yield from self.read_until(*markers, sink=parts.append)
        return "".join(parts), marker

    def read_rest(self, sink: Sink | None) -> ParseCoroutine[None]:
        """Pass all remaining text to `sink`. This never returns."""
        while True:
            self._advance(len(self.unread), sink)
            yield from self._wait_for_text()

    def peek(self, *markers: str) -> ParseCoroutine[str]:
        """Return the first of `markers` that comes next without consuming it, or "" if none does."""
        while True:
            for marker in markers:
                if self.unread.startswith(marker):
                    return marker
                if marker.startswith(self.unread) and not self.ended:
                    break  # Too early to tell: wait for more text.
            else:
                return ""
            yield

    def consume(self, *markers: str) -> ParseCoroutine[str]:
        """Consume and return the first of `markers` that comes next, or return "" if none does."""
        found = yield from self.peek(*markers)
        self._advance(len(found), None)
        return found

    def skip(self, characters: str) -> ParseCoroutine[None]:
        """Consume any leading run of `characters`."""
        while not (rest := self.unread.lstrip(characters)):
            self.unread = ""
            yield from self._wait_for_text()
        self.unread = rest

    def peek_match(self, run: re.Pattern[str]) -> ParseCoroutine[str]:
        """Return the text that `run` matches next, without consuming it. Waits until other text follows."""
        while True:
            found = run.match(self.unread)
            if self.unread and (not found or found.end() < len(self.unread)):
                return found[0] if found else ""
            yield from self._wait_for_text()

    def read_json_object(self, sink: Sink) -> ParseCoroutine[None]:
        """Pass one JSON object to `sink`. Markers inside its strings are text."""
        yield from self.skip(" \n")
        depth, in_string, position = 0, False, 0
        while True:
            while found := _JSON_STRUCTURE.search(self.unread, position):
                position = found.end()
                if found[0] == "\\":
                    position += 1
                elif found[0] == '"':
                    in_string = not in_string
                elif not in_string:
                    depth += 1 if found[0] in "{[" else -1
                    if depth == 0:
                        self._advance(position, sink)
                        return
            position = max(0, position - len(self.unread))
            self._advance(len(self.unread), sink)
            yield from self._wait_for_text()

    def read_raw_string(self, *ends: str) -> ParseCoroutine[str]:
        """Emit the unescaped text before the first of `ends` as a JSON string, then consume and return that end."""
        self.emit_arguments('"')
        found = yield from self.read_until(
            *ends, sink=lambda text: self.emit_arguments(json.dumps(text, ensure_ascii=False)[1:-1])
        )
        self.emit_arguments('"')
        return found

    def _advance(self, length: int, sink: Sink | None) -> None:
        if length and sink:
            sink(self.unread[:length])
        self.unread = self.unread[length:]

    def _wait_for_text(self) -> ParseCoroutine[None]:
        if self.ended:
            raise EOFError
        yield


@lru_cache(maxsize=128)
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return a pattern that matches any marker, and one that matches an incomplete marker at the end of a text."""
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    whole = "|".join(map(re.escape, markers))
    return re.compile(whole), re.compile(f"(?:{'|'.join(map(re.escape, starts))})\\Z")
