"""What a call gives back: events while it streams, and a result at the end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Literal

from typing_extensions import TypeVar

from llamasrv.chat import ToolCallDelta
from llamasrv.engine.output.logprobs import Logprob
from llamasrv.engine.output.queue import Progress
from llamasrv.errors import DecodeError

T = TypeVar("T", default=Any)
FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class Event:
    """A part of one choice. At most one of `text`, `reasoning` and `tool_call` is set.

    A choice's last event has `finish_reason`.
    """

    choice: int
    text: str = ""
    reasoning: str = ""
    tool_call: ToolCallDelta | None = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    progress: Progress | None = None
    """With `return_progress`, set in events of their own while the prompt is computed."""


@dataclass(frozen=True)
class ToolCall:
    """A function call that the model made."""

    id: str
    name: str
    arguments: str
    """JSON, which is incomplete if the reply ended with `length`."""


@dataclass(frozen=True)
class Score:
    """How likely a continuation is."""

    logprob: float
    """The sum over its tokens."""
    logprobs: list[Logprob] = field(repr=False)


@dataclass(frozen=True)
class Usage:
    """Token counts, as in OpenAI's `usage`."""

    prompt_tokens: int
    completion_tokens: int
    """It includes the token that ended the generation, if one did."""
    cached_tokens: int
    """The part of the prompt that did not have to be computed."""
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Timings:
    """In seconds. `queue` lasts until the first step, `prefill` until the first token, `decode` until the last."""

    queue: float
    prefill: float
    decode: float
    tokens_per_second: float
    """The number of tokens after the first, divided by `decode`."""
    passes: int
    """Forward passes, counted for each choice that took part."""
    drafted: int
    accepted: int


@dataclass(frozen=True)
class Choice(Generic[T]):
    """One generated reply."""

    text: str
    finish_reason: FinishReason | None
    """None if the stream was closed before the end."""
    reasoning: str
    tool_calls: list[ToolCall]
    tokens: list[int] = field(repr=False)
    logprobs: list[Logprob] = field(repr=False)
    """One for each token of the text, when asked for; under `echo` the prompt's come first."""
    stop_string: str | None = field(repr=False)
    _parse: Callable[[str], T] | None = field(repr=False, compare=False)
    probabilities: dict[str, float] | None = field(default=None, repr=False, kw_only=True)
    """With `Choices`, the probability of each, given that the reply is one of them."""

    @cached_property
    def parsed(self) -> T:
        """The text as the `output` that was asked for: an instance of the class, JSON data, or the text itself."""
        if self._parse is None:
            raise AttributeError("Only a call with `output=` has a parsed reply.")
        if self.finish_reason != "stop" or self.stop_string is not None:
            cause = f"the stop string {self.stop_string!r}" if self.stop_string else self.finish_reason or "a cancel"
            raise DecodeError(f"The reply ended with {cause}, so its output may not be whole: {self.text[-80:]!r}")
        return self._parse(self.text)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant message, to add to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text or (None if self.tool_calls else "")}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Result(Choice[T]):
    """A call's outcome. It has the fields of its first choice; `choices` has `n` for each prompt, in order."""

    choices: list[Choice[T]] = field(repr=False)
    usage: Usage
    timings: Timings = field(repr=False)


@dataclass(frozen=True)
class ToolRunResult(Result[Any]):
    """What `run_tools` returns: the result of its last round, and how it got there."""

    transcript: list[dict[str, Any]] = field(repr=False)
    """The messages that were given, each round's calls and their results, and the answer. A chat can go on from it."""
