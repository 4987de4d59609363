"""Where a prompt's images lie among its tokens.

An image fills cells as tokens do, and stands among them as negative ids drawn from its hash, so prefixes match as for
text. But it may advance the position by less than its cells, and no sequence can be cut inside it.
"""

from __future__ import annotations

from typing import NamedTuple


class Span(NamedTuple):
    """One tile of an image."""

    start: int
    end: int
    advance: int
    """The positions that it takes up."""


class Layout(tuple[Span, ...]):
    """The spans in order. It is empty for text."""

    __slots__ = ()

    def position(self, length: int) -> int:
        """Where a sequence of this many cells goes on."""
        return length - sum(end - start - advance for start, end, advance in self if end <= length)

    def boundary(self, length: int) -> int:
        """`length`, or the start of the span that it would cut."""
        return next((start for start, end, _ in self if start < length < end), length)

    def ahead(self, length: int) -> Span | None:
        """The first span that is not within the first `length` cells."""
        return next((span for span in self if span.end > length), None)


TEXT = Layout()
