"""Turns a request's deltas into events, and accumulates those same events into its result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic

from llamasrv.api.input.callbacks import Callbacks
from llamasrv.api.output.answer_stops import AnswerStops
from llamasrv.api.results import Choice, Event, FinishReason, Result, T, Timings, ToolCall, Usage
from llamasrv.chat import Event as Part
from llamasrv.chat import Parser, ReasoningDelta, TextDelta
from llamasrv.engine.core import RequestHandle
from llamasrv.engine.output.logprobs import Logprob
from llamasrv.engine.output.queue import Delta, Outcome

# More tokens than this at once are the backlog of a slow reader, who is better off with one event.
MAX_SPLIT_TOKENS = 64


class _ChoiceProcessor:
    """Parses one choice's text into content, reasoning and tool calls, and keeps what it has read."""

    def __init__(self, index: int, parser: Parser | AnswerStops | None, echo: str) -> None:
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
        """Return the events of a delta: if `streamed`, one or more for each token."""
        # Tokens that came together still stream one by one, since clients count chunks.
        is_split = streamed and len(delta.tokens) <= MAX_SPLIT_TOKENS and not delta.logprobs
        last = max(0, len(delta.tokens) - 1) if is_split else 0
        events = []
        for piece, token in zip(delta.pieces[:last], delta.tokens, strict=False):
            events += self._events([piece], [token], is_final=False)
        last_events = self._events(delta.pieces[last:], delta.tokens[last:], is_final=delta.outcome is not None)
        last_events[0].logprobs = delta.logprobs
        events += last_events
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
            probabilities=self.outcome.probabilities if self.outcome else None,
        )

    def _events(self, pieces: list[str], tokens: list[int], *, is_final: bool) -> list[Event]:
        text = "".join(pieces)
        if self._parser is None:
            self._text.append(text)
            return [Event(self._index, text, tokens=tokens)]
        if isinstance(self._parser, AnswerStops):
            parts = self._parser.parse(pieces, final=is_final)
        else:
            parts = self._parser.feed(text) if text else []
            if is_final:
                parts += self._parser.finish()
        events = list(map(self._accumulate, parts)) or [Event(self._index)]
        events[0].tokens = tokens
        return events

    def _accumulate(self, part: Part) -> Event:
        if isinstance(part, TextDelta):
            self._text.append(part.text)
            return Event(self._index, part.text)
        if isinstance(part, ReasoningDelta):
            self._reasoning.append(part.text)
            return Event(self._index, reasoning=part.text)
        _, _, arguments = self._calls.setdefault(part.index, (part.id or "", part.name or "", []))
        arguments.append(part.arguments)
        return Event(self._index, tool_call=part)

    def _finish_reason(self) -> FinishReason | None:
        if self.outcome is None:
            return None
        ended_with_eog = self.outcome.reason == "stop" and self.outcome.stop_string is None
        return "tool_calls" if self._calls and ended_with_eog else self.outcome.reason


class _PromptScores:
    """Gives every choice of a prompt the prompt's logprobs, which only the first choice computes."""

    def __init__(self, n: int) -> None:
        self._n = n
        self._scores: dict[int, list[Logprob]] = {}
        self._early = defaultdict[int, list[Delta]](list)
        """For each prompt, the deltas that came before its logprobs."""
        self._started: set[int] = set()

    def share(self, deltas: Iterable[Delta]) -> Iterator[Delta]:
        """Yield the deltas whose prompt has been scored, the first of each choice with those scores."""
        for delta in deltas:
            prompt = delta.choice // self._n
            self._early[prompt].append(delta)
            if delta.prompt_logprobs:
                self._scores[prompt] = delta.prompt_logprobs
            for ready in self._early.pop(prompt) if prompt in self._scores else ():
                if ready.choice not in self._started:
                    self._started.add(ready.choice)
                    ready.prompt_logprobs = self._scores[prompt]
                yield ready


class OutputProcessor(Generic[T]):
    """The reader's side of a prepared request. Sync and async streams differ only in how they wait for its deltas."""

    def __init__(
        self,
        handle: RequestHandle,
        n: int,
        parse: Callable[[str], T] | None,
        parser: Callable[[], Parser | AnswerStops] | None = None,
        echoes: Sequence[str] = (),
        *,
        shares_scores: bool = False,
        callbacks: Callbacks | None = None,
    ) -> None:
        """With `shares_scores`, each prompt's first choice brings the prompt's logprobs for all of its choices."""
        self.handle = handle
        self.n = n
        """The choices for each prompt."""
        self._ids = handle.ids
        self._parse = parse
        self._callbacks = callbacks
        self._scores = _PromptScores(n) if shares_scores and n > 1 else None
        self._choices = [
            _ChoiceProcessor(index, parser() if parser else None, echoes[index // n] if echoes else "")
            for index in range(len(self._ids))
        ]

    def read(self, deltas: Iterable[Delta], *, streamed: bool) -> list[Event]:
        if self._callbacks:
            self._callbacks.raise_error()
        events, outputs = [], []
        for delta in deltas:
            if delta.progress:
                events.append(Event(delta.choice, progress=delta.progress))
            if not delta.progress or delta.tokens or delta.prompt_logprobs or delta.outcome:
                outputs.append(delta)
        for delta in self._scores.share(outputs) if self._scores else outputs:
            events += self._choices[delta.choice].read(delta, streamed)
        return events

    def result(self) -> Result[T]:
        """Return the result of all that has been read."""
        choices = [choice.choice(self._parse) for choice in self._choices]
        return Result(**vars(choices[0]), choices=choices, usage=self.usage(), timings=self._timings())

    def read_so_far(self, choice: int) -> tuple[int, int]:
        """Return the id of a choice's sequence, and the position in it up to which tokens have been read."""
        prompt_tokens = self.handle.output_queue.usage[choice].prompt_tokens
        return self._ids[choice], prompt_tokens + len(self._choices[choice].tokens)

    def usage(self) -> Usage:
        choices = self.handle.usage()
        # A prompt counts once, however many choices share it.
        prompts = choices[:: self.n]
        return Usage(
            sum(usage.prompt_tokens for usage in prompts),
            sum(len(choice.tokens) for choice in self._choices),
            sum(usage.cached_tokens for usage in prompts),
            sum(usage.accepted_prediction_tokens for usage in choices),
            sum(usage.rejected_prediction_tokens for usage in choices),
        )

    def _timings(self) -> Timings:
        usages = self.handle.usage()
        arrived = usages[0].arrived
        admitted = min((usage.admitted for usage in usages if usage.admitted), default=arrived)
        ended = max(admitted, *(usage.last_token for usage in usages))
        first_token = min((usage.first_token for usage in usages if usage.first_token), default=ended)
        decode = ended - first_token
        later_tokens = sum(len(choice.tokens) for choice in self._choices) - sum(t.first_tokens for t in usages)
        return Timings(
            max(0.0, admitted - arrived),
            first_token - admitted,
            decode,
            max(0, later_tokens) / decode if decode else 0.0,
            sum(usage.passes for usage in usages),
            sum(usage.drafted for usage in usages),
            sum(usage.accepted for usage in usages),
        )
