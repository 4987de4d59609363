"""What a reply is made of, piece by piece as it streams."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class TextDelta:
    """More of the answer."""

    text: str


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    """More of the thinking that comes before the answer."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """More of the call at `index`. Its first delta alone has `id` and `name`; the `arguments` join into JSON."""

    index: int
    id: str | None
    name: str | None
    arguments: str


Event = TextDelta | ReasoningDelta | ToolCallDelta
