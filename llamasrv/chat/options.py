"""What a caller can ask of a reply's form."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class JsonSchema:
    """A JSON document valid under `schema`. What cannot be enforced is refused, or if not `strict` dropped."""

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
    """Text that the rule `root` of a grammar in llama.cpp's GBNF derives."""

    grammar: str


Output = JsonSchema | Regex | Choices | Gbnf


@dataclass(frozen=True)
class ChatOptions:
    """Everything beside the messages that shapes the prompt or the reply. Tools are in OpenAI's shape."""

    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    output: Output | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
