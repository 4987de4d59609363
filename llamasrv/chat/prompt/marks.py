"""Finds out whether a template renders all of a value, by marking each of its texts and looking for the marks."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Marks are digits, because no template changes those.
_PREFIX = "58210473"
_MARK = re.compile(_PREFIX + r"\d{7}")
# A mark goes before these, because templates trim a text or complete its sentence.
_ENDINGS = ". \t\r\n"


class Marks:
    """Hands out a new mark for each text or number."""

    def __init__(self) -> None:
        self.replaced: dict[str, str] = {}
        """For each mark, the text that it stands in place of."""

    def add(self, value: T) -> T | str | int:
        """Return a text with a mark at its end, or a mark in place of a number. Any other value stays as it is."""
        mark = f"{_PREFIX}{len(self.replaced):07d}"
        if isinstance(value, str) and (text := value.rstrip(_ENDINGS)):
            self.replaced[mark] = ""
            return text + mark + value[len(text) :]
        if type(value) in (int, float):
            self.replaced[mark] = str(value)
            return int(mark)
        return value


def renders_whole(render: Callable[[T], str], value: T, mark: Callable[[T, Marks], T]) -> bool:
    """Return whether `render(value)` has every text that `mark` marks in its copy of `value`."""
    marks = Marks()
    marked = render(mark(value, marks))
    if not marked or not marks.replaced.keys() <= set(_MARK.findall(marked)):
        return False
    # A template may skip a text by its spelling, as Gemma 4's skips a parameter named "type". A mark hides that.
    return len(render(value)) >= len(_MARK.sub(lambda found: marks.replaced.get(found[0], found[0]), marked))
