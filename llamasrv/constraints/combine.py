"""Combinators that build constraints from other constraints."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from llamasrv.constraints.base import Constraint
from llamasrv.constraints.choices import ChoiceConstraint


class Unconstrained(Constraint):
    """Allows every token."""

    def allowed(self, tokens: Sequence[int]) -> int:
        return len(tokens)

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        """Leave the logits unchanged."""

    def accept(self, token: int) -> None:
        """There is no state to advance."""

    def finished(self) -> bool:
        return False


class Either(Constraint):
    """Allows what `first` or `second` allows.

    `second` is dropped once `first` has matched one of `prefixes`, or other text as long as the longest of them.

    A reply starts as `first` only if the model's likeliest token does. Otherwise a model that wants to answer in
    prose, and may not, would fall back on another tool call instead of the structured answer.
    """

    def __init__(
        self, first: Constraint, second: Constraint, prefixes: tuple[bytes, ...], pieces: Sequence[bytes]
    ) -> None:
        self._alive = [first, second]
        self._prefixes = prefixes
        self._longest = max(map(len, prefixes))
        self._text = b""
        self._pieces = pieces

    def allowed(self, tokens: Sequence[int]) -> int:
        count = self._alive[0].allowed(tokens)
        if len(self._alive) == 1 or self._commits(
            self._text + b"".join(self._pieces[token] for token in tokens[:count])
        ):
            return count
        return max(count, self._alive[1].allowed(tokens))

    def prepare(self) -> None:
        for constraint in self._alive:
            constraint.prepare()

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        if len(self._alive) == 1:
            self._alive[0].mask(logits, keep)
            return
        if not self._text and not self._alive[0].allowed([int(logits.argmax())]):
            self._alive[1].mask(logits, keep)
            return
        other = logits.copy()
        self._alive[0].mask(logits, keep)
        self._alive[1].mask(other, keep)
        np.maximum(logits, other, out=logits)

    def accept(self, token: int) -> None:
        if len(self._alive) == 2:
            self._text += self._pieces[token]
            if not self._alive[0].allowed([token]):
                del self._alive[0]
            elif self._commits(self._text) or not self._alive[1].allowed([token]):
                del self._alive[1]
        for constraint in self._alive:
            constraint.accept(token)

    def forced(self) -> list[int]:
        return self._alive[0].forced() if len(self._alive) == 1 else []

    def finished(self) -> bool:
        return all(constraint.finished() for constraint in self._alive)

    def choices(self) -> ChoiceConstraint | None:
        return next(filter(None, (constraint.choices() for constraint in self._alive)), None)

    def _commits(self, text: bytes) -> bool:
        return len(text) >= self._longest or text.startswith(self._prefixes)


class Concat(Constraint):
    """Applies `first` until it is finished, and then `second`. `first` must have a definite end.

    `allowed` does not look past that end, so it may undercount several tokens, but is exact for one.
    `shortcut` is a token that `second` may start with. It is allowed anywhere in `first`, and ends it.
    """

    def __init__(self, first: Constraint, second: Constraint, shortcut: int | None = None) -> None:
        self._current = first
        self._second = second
        self._shortcut = shortcut

    def allowed(self, tokens: Sequence[int]) -> int:
        return (self._second if tokens and tokens[0] == self._shortcut else self._current).allowed(tokens)

    def prepare(self) -> None:
        self._current.prepare()

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        if self._shortcut is None or self._current is self._second:
            self._current.mask(logits, keep)
            return
        logit = logits[self._shortcut]
        self._current.mask(logits, keep)
        logits[self._shortcut] = logit

    def accept(self, token: int) -> None:
        if token == self._shortcut:
            self._current = self._second
        self._current.accept(token)
        if self._current.finished():
            self._current = self._second

    def forced(self) -> list[int]:
        return self._current.forced()

    def finished(self) -> bool:
        return self._current.finished()

    def choices(self) -> ChoiceConstraint | None:
        return self._current.choices()


class TokenBudget(Constraint):
    """Applies `inner`, and forces the `closing` tokens after `budget` tokens.

    If the budget runs out inside a UTF-8 character, the character is completed first. If it runs out at the start of
    a line, `closing_on_new_line` is forced instead.
    """

    def __init__(
        self,
        inner: Constraint,
        budget: int,
        closing: list[int],
        closing_on_new_line: list[int],
        pieces: Sequence[bytes],
    ) -> None:
        self._inner = inner
        self._remaining = budget
        self._closing = closing
        self._closing_on_new_line = closing_on_new_line
        self._pieces = pieces
        self._forced: list[int] = []
        self._force_if_spent(closing)

    def allowed(self, tokens: Sequence[int]) -> int:
        if not self._forced:
            return self._inner.allowed(tokens[: max(1, self._remaining)])
        for index, (token, forced) in enumerate(zip(tokens, self._forced, strict=False)):
            if token != forced:
                return index
        return min(len(tokens), len(self._forced))

    def prepare(self) -> None:
        if not self._forced:
            self._inner.prepare()

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        if not self._forced:
            self._inner.mask(logits, keep)
            return
        token = self._forced[0]
        logits[:token] = -np.inf
        logits[token + 1 :] = -np.inf

    def accept(self, token: int) -> None:
        self._inner.accept(token)
        self._remaining -= 1
        self._forced = self._forced[1:]
        self._force_if_spent(self._closing_on_new_line if self._pieces[token].endswith(b"\n") else self._closing)

    def forced(self) -> list[int]:
        return list(self._forced) or self._inner.forced()

    def finished(self) -> bool:
        return self._inner.finished()

    def _force_if_spent(self, closing: list[int]) -> None:
        if self._remaining <= 0 and not self._forced and self._inner.allowed(closing) == len(closing):
            self._forced = closing
