"""The interface between the engine and anything that restricts which tokens may come next."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from llamasrv.constraints.choices import ChoiceConstraint


class Constraint(ABC):
    """The grammar state of one sequence. Only the engine thread uses it, and only `accept` advances it."""

    @abstractmethod
    def allowed(self, tokens: Sequence[int]) -> int:
        """Return the length of the longest prefix of `tokens` that could be accepted."""

    def prepare(self) -> None:  # noqa: B027
        """Precompute the part of the next `mask` that needs no logits. The engine may call this while a GPU is busy."""

    @abstractmethod
    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        """Set the logits of forbidden tokens to -inf, in place.

        A positive `keep` means that the sampler uses only the top `keep` allowed tokens, so a grammar with slow masks
        may drop the others unchecked. Raises `DecodeError` if no token is allowed.
        """

    @abstractmethod
    def accept(self, token: int) -> None:
        """Advance past an allowed token, never an end-of-generation one. Raises `DecodeError` at a dead end."""

    def forced(self) -> list[int]:
        """Return the tokens that must come next (jump-forward decoding), without accepting them."""
        return []

    @abstractmethod
    def finished(self) -> bool:
        """Whether nothing but the end of generation can follow."""

    def choices(self) -> ChoiceConstraint | None:
        """Return the choices that the next token may belong to, if there are any, for the engine to score."""
        return None

    def fork(self) -> Constraint:
        """Return a constraint in the same state that advances by itself. Only those for a whole output can fork."""
        raise NotImplementedError
