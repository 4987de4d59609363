"""What the engine needs of anything that restricts which tokens may come next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Constraint(Protocol):
    """The state of one reply under its grammar. Only the engine thread uses it, and only `accept` advances it."""

    def allowed(self, tokens: Sequence[int]) -> int:
        """How many of `tokens`, from the first on, could be accepted in turn."""

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        """Set the logits of forbidden tokens to -inf, in place.

        When `keep` is positive the sampler looks no further than the `keep` likeliest allowed tokens,
        so a grammar with slow masks may drop the others unseen. Raises `DecodeError` if no token is allowed.
        """

    def accept(self, token: int) -> None:
        """Advance past an allowed token, never an end-of-generation one. Raises `DecodeError` at a dead end."""

    def forced(self) -> list[int]:
        """The tokens that must come next. They are not accepted yet."""

    def finished(self) -> bool:
        """Whether nothing but the end of generation can follow."""
