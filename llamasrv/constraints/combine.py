"""Constraints made of other constraints."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from llamasrv.engine.constraint import Constraint


class Free:
    """Anything at all."""

    def allowed(self, tokens: Sequence[int]) -> int:
        return len(tokens)

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        """Every token stays."""

    def accept(self, token: int) -> None:
        """There is no state to advance."""

    def forced(self) -> list[int]:
        return []

    def finished(self) -> bool:
        return False


class Either:
    """What `first` or `second` allows. Once `first` has matched `decisive` bytes, it alone counts."""

    def __init__(self, first: Constraint, second: Constraint, decisive: int, pieces: Sequence[bytes]) -> None:
        self._open = [first, second]
        self._undecided = decisive
        self._pieces = pieces

    def allowed(self, tokens: Sequence[int]) -> int:
        count = self._open[0].allowed(tokens)
        if len(self._open) == 1 or sum(len(self._pieces[token]) for token in tokens[:count]) >= self._undecided:
            return count
        return max(count, self._open[1].allowed(tokens))

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        if len(self._open) == 1:
            self._open[0].mask(logits, keep)
            return
        other = logits.copy()
        self._open[0].mask(logits, keep)
        self._open[1].mask(other, keep)
        np.maximum(logits, other, out=logits)

    def accept(self, token: int) -> None:
        if len(self._open) == 2:
            self._undecided -= len(self._pieces[token])
            if not self._open[0].allowed([token]):
                del self._open[0]
            elif self._undecided <= 0 or not self._open[1].allowed([token]):
                del self._open[1]
        for constraint in self._open:
            constraint.accept(token)

    def forced(self) -> list[int]:
        return self._open[0].forced() if len(self._open) == 1 else []

    def finished(self) -> bool:
        return all(constraint.finished() for constraint in self._open)


class Then:
    """All of `first`, which must come to a definite end, and then `second`.

    `allowed` does not look across that end, so it may count too few of several tokens, but is exact for one.
    """

    def __init__(self, first: Constraint, second: Constraint) -> None:
        self._current = first
        self._second = second

    def allowed(self, tokens: Sequence[int]) -> int:
        return self._current.allowed(tokens)

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        self._current.mask(logits, keep)

    def accept(self, token: int) -> None:
        self._current.accept(token)
        if self._current.finished():
            self._current = self._second

    def forced(self) -> list[int]:
        return self._current.forced()

    def finished(self) -> bool:
        return self._current.finished()


class Budget:
    """`inner`, with the `closing` tokens forced after `budget` others, or as soon after as a character is whole."""

    def __init__(self, inner: Constraint, budget: int, closing: list[int]) -> None:
        self._inner = inner
        self._left = budget
        self._closing = closing
        self._due: list[int] = []
        self._close_if_spent()

    def allowed(self, tokens: Sequence[int]) -> int:
        if not self._due:
            return self._inner.allowed(tokens[: max(1, self._left)])
        pairs = enumerate(zip(tokens, self._due, strict=False))
        return next((index for index, (token, due) in pairs if token != due), min(len(tokens), len(self._due)))

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        if not self._due:
            self._inner.mask(logits, keep)
            return
        logits[: self._due[0]] = logits[self._due[0] + 1 :] = -np.inf

    def accept(self, token: int) -> None:
        self._inner.accept(token)
        self._left -= 1
        self._due = self._due[1:]
        self._close_if_spent()

    def forced(self) -> list[int]:
        return list(self._due) or self._inner.forced()

    def finished(self) -> bool:
        return self._inner.finished()

    def _close_if_spent(self) -> None:
        if self._left <= 0 and not self._due and self._inner.allowed(self._closing) == len(self._closing):
            self._due = self._closing
