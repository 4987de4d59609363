"""A chat's stop strings, which count in the answer's plain text and not in reasoning, tool calls or their markers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from llamasrv.chat import Event, Parser, TextDelta
from llamasrv.engine.output.detokenizer import StopStrings


class AnswerStops:
    """Parses a reply, and ends it at the first stop string of its answer.

    A choice has two, which are given the same pieces of text. The engine's, as a `StopChecker`, says when to stop
    generating and lets all text through. The reader's cuts the answer.
    """

    def __init__(self, parser: Callable[[], Parser], stops: Callable[[], StopStrings]) -> None:
        self.stopped_at: str | None = None
        self.undecided = 0
        self._parser = parser()
        self._stops = stops()
        self._unparsed = 0
        """Characters since the parser's last event, which it may be holding back."""

    def feed(self, text: str, *, final: bool = False) -> str:
        self._unparsed += len(text)
        self.parse([text], final=final)
        self.undecided = self._stops.undecided + self._unparsed
        return text

    def parse(self, pieces: Sequence[str], *, final: bool) -> list[Event]:
        """Return the events that `pieces` complete. With `final`, all that are left."""
        events: list[Event] = []
        # Pieces are fed singly, since which of two overlapping stop strings wins depends on where the text is cut.
        for piece in filter(None, pieces):
            self._cut(self._parser.feed(piece), events)
        if final:
            self._cut(self._parser.finish(), events)
            self._release("", events, final=True)
        return events

    def _cut(self, parsed: list[Event], events: list[Event]) -> None:
        for event in parsed:
            self._unparsed = 0
            if isinstance(event, TextDelta):
                self._release(event.text, events, final=False)
            else:
                self._release("", events, final=True)
                if self.stopped_at is None:
                    events.append(event)

    def _release(self, text: str, events: list[Event], *, final: bool) -> None:
        """Add the part of the answer that is now known to precede any stop string to `events`."""
        if self.stopped_at is not None:
            return
        text = self._stops.feed(text, final=final)
        self.stopped_at = self._stops.stopped_at
        if events and isinstance(last := events[-1], TextDelta):
            events[-1] = TextDelta(last.text + text)
        elif text:
            events.append(TextDelta(text))
