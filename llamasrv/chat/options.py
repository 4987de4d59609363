"""The options of a chat request: structured output, tools and reasoning."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class JsonSchema:
    """A JSON document that is valid under `schema`.

    A keyword that cannot be enforced is an error if `strict`, and is ignored otherwise.
    """

    schema: Mapping[str, Any]
    strict: bool = True


@dataclass(frozen=True)
class Regex:
    """Text that matches the whole of `pattern`."""

    pattern: str


@dataclass(frozen=True)
class Choices:
    """Exactly one of `values`."""

    values: Sequence[str]


@dataclass(frozen=True)
class Gbnf:
    """Text that matches the `root` rule of a grammar in llama.cpp's GBNF."""

    grammar: str


Output = JsonSchema | Regex | Choices | Gbnf


@dataclass(frozen=True)
class PromptOptions:
    """Everything besides the messages that affects the prompt or the reply. Tools are in OpenAI's format."""

    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    output: Output | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool = False
    """Whether the reply is the rest of the last message, which is the assistant's, and not a new one."""
