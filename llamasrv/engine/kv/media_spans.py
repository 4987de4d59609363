"""Where a prompt's images lie among its tokens.

An image fills cells as tokens do, and its placeholder tokens are negative ids made from its hash, so prefixes
match as for text. But with M-RoPE it takes fewer positions than cells, and no sequence can be cut inside it.
"""

from __future__ import annotations

from typing import NamedTuple


class Span(NamedTuple):
    """One tile of an image."""

    start: int
    end: int
    advance: int
    """The positions that it takes up."""


class MediaSpans(tuple[Span, ...]):
    """The spans in order. It is empty for text."""

    __slots__ = ()

    def position(self, length: int) -> int:
        """Return the position of the token that follows `length` cells."""
        return length - sum(end - start - advance for start, end, advance in self if end <= length)

    def boundary(self, length: int) -> int:
        """Return `length`, or the start of the span that it would cut."""
        return next((start for start, end, _ in self if start < length < end), length)

    def next_span(self, length: int) -> Span | None:
        """Return the first span that is not wholly within the first `length` cells."""
        return next((span for span in self if span.end > length), None)


TEXT = MediaSpans()
