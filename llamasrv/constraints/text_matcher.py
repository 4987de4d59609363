"""Tells whether the start of a reply is a whole match of its regex, so that a stop string may end it there."""

from __future__ import annotations

from llamasrv.constraints.base import Constraint
from llamasrv.constraints.token_table import TokenTable


class TextMatcher:
    """Follows one reply's text."""

    def __init__(self, constraint: Constraint, table: TokenTable) -> None:
        self._constraint = constraint
        self._table = table

    def feed(self, text: str) -> None:
        for token in self._table.encode(text) if text else ():
            self._constraint.accept(token)

    def ends_after(self, text: str) -> bool:
        """Return whether the text so far, and then `text`, is a whole match."""
        tokens = [*(self._table.encode(text) if text else ()), min(self._table.eog)]
        return self._constraint.allowed(tokens) == len(tokens)
