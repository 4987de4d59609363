"""The limits with which an editor keeps a completion short: by indentation and by time."""

from __future__ import annotations

import re
from time import perf_counter


class LineLimits:
    """Ends a choice at a line with less than `n_indent` of indentation, or at a line break after `max_milliseconds`.

    As in llama-server, an empty line has no indentation, and that of the last line is kept.
    """

    def __init__(self, n_indent: int, max_milliseconds: float) -> None:
        self._dedent = re.compile(rf"\n[ \t]{{0,{n_indent - 1}}}(?=[^ \t])") if n_indent > 0 else None
        self._max_seconds = max_milliseconds / 1000
        self._start: float | None = None
        self._open_line = ""
        """The last line break and what follows it, for as long as that is only indentation."""

    def feed(self, text: str) -> tuple[str, bool]:
        """Return the part of the next `text` that is kept, and whether the choice ends there."""
        if self._start is None:
            self._start = perf_counter()
        if self._dedent:
            recent = self._open_line + text
            if found := self._dedent.search(recent):
                return recent[len(self._open_line) : found.end()], True
            _, line_break, last_line = recent.rpartition("\n")
            self._open_line = line_break + last_line if line_break and not last_line.strip(" \t") else ""
        if "\n" in text and 0 < self._max_seconds < perf_counter() - self._start:
            # Tokens may come together, and then go on past the line break.
            return text[: text.rindex("\n") + 1], True
        return text, False
