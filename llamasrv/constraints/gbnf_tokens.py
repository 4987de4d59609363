"""Follows a GBNF grammar that refers to tokens, as `<think>` and `!<[1000]>` do.

One token may match both as a reference and as text, and llguidance would follow only one of the two. So in its grammar
each reference comes after `TokenTable.escape`, and there is a matcher for each reading of the tokens so far.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from llamasrv.constraints.base import Constraint
from llamasrv.constraints.guided import Guided
from llamasrv.errors import DecodeError

# Further readings are dropped. That may refuse a text that the grammar has, but never allows one that it lacks.
MAX_READINGS = 16


class TokenGbnf(Constraint):
    """The state of one sequence."""

    def __init__(self, readings: list[Guided], escape: int, eog: frozenset[int]) -> None:
        self._readings = readings
        self._escape = escape
        self._eog = eog

    def allowed(self, tokens: Sequence[int]) -> int:
        ahead = self
        for index, token in enumerate(tokens):
            if token in self._eog:
                return index + any(reading.allowed([token]) for reading in ahead._readings)
            if not (readings := ahead._after(token)):
                return index
            ahead = TokenGbnf(readings, self._escape, self._eog)
        return len(tokens)

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        given = logits.copy()
        logits.fill(-np.inf)
        for reading in self._readings:
            for state in filter(None, (reading, _advanced(reading, [self._escape]))):
                state.mask(masked := given.copy(), keep)
                np.maximum(logits, masked, out=logits)

    def accept(self, token: int) -> None:
        if not (readings := self._after(token)):
            raise DecodeError("The grammar cannot go on: it does not allow the token that was drawn")
        self._readings = readings

    def finished(self) -> bool:
        return all(reading.finished() for reading in self._readings)

    def fork(self) -> TokenGbnf:
        return TokenGbnf(self._readings, self._escape, self._eog)

    def _after(self, token: int) -> list[Guided]:
        ways = ([self._escape, token], [token])
        following = (_advanced(reading, tokens) for reading in self._readings for tokens in ways)
        return list(filter(None, following))[:MAX_READINGS]


def _advanced(reading: Guided, tokens: list[int]) -> Guided | None:
    """Return a copy of `reading` that has accepted `tokens`, or None if it does not allow them."""
    if reading.allowed(tokens) < len(tokens):
        return None
    reading = reading.fork()
    for token in tokens:
        reading.accept(token)
    return reading
