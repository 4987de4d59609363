"""Reads a request's deltas into events, and folds those same events into its result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Generic

from llamasrv.api.results import Choice, Event, FinishReason, Result, T, Timings, ToolCall, Usage
from llamasrv.chat import Event as Part
from llamasrv.chat import Parser, ReasoningDelta, TextDelta
from llamasrv.engine.logprobs import Logprob
from llamasrv.engine.mailbox import Delta, Outcome
from llamasrv.engine.worker import Ticket

# More tokens than this at once are the backlog of a slow reader, who is better off with one event.
MOST_SPLIT = 64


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

    def read(self, delta: Delta, streamed: bool) -> list[Event]:
        # Tokens that came together still stream one by one, since clients count chunks.
        is_split = streamed and len(delta.tokens) <= MOST_SPLIT and not delta.logprobs
        last = max(0, len(delta.tokens) - 1) if is_split else 0
        events = []
        for piece, token in zip(delta.pieces[:last], delta.tokens, strict=False):
            events += self._events(piece, [token], is_final=False)
        ending = self._events("".join(delta.pieces[last:]), delta.tokens[last:], is_final=delta.outcome is not None)
        ending[0].logprobs = delta.logprobs
        events += ending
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

    def _events(self, text: str, tokens: list[int], *, is_final: bool) -> list[Event]:
        if self._parser is None:
            self._text.append(text)
            return [Event(self._index, text, tokens=tokens)]
        parts = self._parser.feed(text) if text else []
        events = list(map(self._fold, [*parts, *self._parser.finish()] if is_final else parts)) or [Event(self._index)]
        events[0].tokens = tokens
        return events

    def _fold(self, part: Part) -> Event:
        if isinstance(part, TextDelta):
            self._text.append(part.text)
            return Event(self._index, part.text)
        if isinstance(part, ReasoningDelta):
            self._reasoning.append(part.text)
            return Event(self._index, reasoning=part.text)
        self._calls.setdefault(part.index, (part.id or "", part.name or "", []))[2].append(part.arguments)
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
        return [event for delta in deltas for event in self._choices[delta.choice].read(delta, streamed)]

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
