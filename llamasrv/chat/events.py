"""The events that a reply is parsed into as it streams."""

from __future__ import annotations

from dataclasses import dataclass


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
