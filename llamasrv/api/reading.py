"""Reads a request's deltas into events, and folds those same events into its result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, Generic

from llamasrv.api.results import Choice, Event, FinishReason, Result, T, Timings, ToolCall, Usage
from llamasrv.chat import Parser, ReasoningDelta, TextDelta
from llamasrv.engine.logprobs import Logprob
from llamasrv.engine.mailbox import Delta, Outcome
from llamasrv.engine.worker import Ticket


# More tokens than this at once are the backlog of a slow reader, who is better off with one event.
MOST_SPLIT = 64


def _by_token(delta: Delta) -> list[Delta]:
    """Tokens that came together still stream one by one, since clients count chunks."""
    last = len(delta.tokens) - 1
    if not 0 < last < MOST_SPLIT or delta.logprobs or delta.prompt_logprobs:
        return [delta]
    parts = [Delta(delta.choice, delta.pieces[at : at + 1], delta.tokens[at : at + 1]) for at in range(last)]
    return [*parts, Delta(delta.choice, delta.pieces[last:], delta.tokens[last:], outcome=delta.outcome)]


class _ChoiceReading:
    def __init__(self, index: int, parser: Parser | None, echo: str) -> None:
        self.outcome: Outcome | None = None
        self.tokens: list[int] = []
        self._index = index
        self._parser = parser
        self._echo = echo
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: dict[int, tuple[str, str, list[str]]] = {}
        self._logprobs: list[Logprob] = []

    def read(self, delta: Delta) -> list[Event]:
        events = [self._fold(part) for part in self._parts(delta)] or [Event(self._index)]
        events[0].tokens, events[0].logprobs = delta.tokens, delta.logprobs
        if self._echo or delta.prompt_logprobs:
            events.insert(0, Event(self._index, self._echo, logprobs=delta.prompt_logprobs))
            self._text.insert(0, self._echo)
            self._echo = ""
        self.tokens += delta.tokens
        self._logprobs += delta.prompt_logprobs + delta.logprobs
        self.outcome = delta.outcome
        events[-1].finish_reason = self._finish_reason()
        return events

    def choice(self, parse: Callable[[str], T] | None) -> Choice[T]:
        return Choice(
            "".join(self._text),
            self._finish_reason(),
            "".join(self._reasoning),
            [ToolCall(id, name, "".join(arguments)) for id, name, arguments in self._calls.values()],
            self.tokens,
            self._logprobs,
            self.outcome.stop_string if self.outcome else None,
            parse,
        )

    def _parts(self, delta: Delta) -> Sequence[Any]:
        text = "".join(delta.pieces)
        if self._parser is None:
            return [TextDelta(text)] if text else []
        parts = self._parser.feed(text) if text else []
        return [*parts, *self._parser.finish()] if delta.outcome else parts

    def _fold(self, part: Any) -> Event:
        if isinstance(part, TextDelta):
            self._text.append(part.text)
            return Event(self._index, part.text)
        if isinstance(part, ReasoningDelta):
            self._reasoning.append(part.text)
            return Event(self._index, reasoning=part.text)
        self._calls.setdefault(part.index, (part.id, part.name, []))[2].append(part.arguments)
        return Event(self._index, tool_call=part)

    def _finish_reason(self) -> FinishReason | None:
        if self.outcome is None:
            return None
        ended_by_itself = self.outcome.reason == "stop" and self.outcome.stop_string is None
        return "tool_calls" if self._calls and ended_by_itself else self.outcome.reason


class Reading(Generic[T]):
    """A prepared call. Sync and async streams share it, and differ only in how they wait for the mailbox."""

    def __init__(
        self,
        ticket: Ticket,
        n: int,
        parse: Callable[[str], T] | None,
        parser: Callable[[], Parser] | None = None,
        echoes: Sequence[str] = (),
    ) -> None:
        self.ticket = ticket
        self._n = n
        self._parse = parse
        self._choices = [
            _ChoiceReading(index, parser() if parser else None, echoes[index // n] if echoes else "")
            for index in range(len(ticket.jobs))
        ]

    def read(self, deltas: Iterable[Delta], *, streamed: bool) -> list[Event]:
        if streamed:
            deltas = chain.from_iterable(map(_by_token, deltas))
        return [event for delta in deltas for event in self._choices[delta.choice].read(delta)]

    def result(self) -> Result[T]:
        choices = [choice.choice(self._parse) for choice in self._choices]
        return Result(**vars(choices[0]), choices=choices, usage=self.usage(), timings=self._timings())

    def usage(self) -> Usage:
        # A prompt counts once, however many choices share it.
        jobs = self.ticket.jobs
        leaders, predicted = jobs[:: self._n], sum(job.tally.predicted for job in jobs)
        return Usage(
            sum(job.prompt_length for job in leaders),
            sum(len(choice.tokens) for choice in self._choices),
            sum(job.cached or 0 for job in leaders),
            predicted,
            sum(len(job.request.prediction) for job in jobs) - predicted,
        )

    def _timings(self) -> Timings:
        tallies = [job.tally for job in self.ticket.jobs]
        arrived = tallies[0].arrived
        admitted = min((tally.admitted for tally in tallies if tally.admitted), default=arrived)
        ended = max(admitted, *(tally.last_token for tally in tallies))
        first_token = min((tally.first_token for tally in tallies if tally.first_token), default=ended)
        decode = ended - first_token
        later_tokens = sum(len(choice.tokens) for choice in self._choices) - sum(t.first_tokens for t in tallies)
        return Timings(
            max(0.0, admitted - arrived),
            first_token - admitted,
            decode,
            max(0, later_tokens) / decode if decode else 0.0,
            sum(tally.passes for tally in tallies),
            sum(tally.drafted for tally in tallies),
            sum(tally.accepted for tally in tallies),
        )
