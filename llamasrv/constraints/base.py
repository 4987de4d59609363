"""The interface between the engine and anything that restricts which tokens may come next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Constraint(Protocol):
    """The grammar state of one sequence. Only the engine thread uses it, and only `accept` advances it."""

    def allowed(self, tokens: Sequence[int]) -> int:
        """Return the length of the longest prefix of `tokens` that could be accepted."""

    def prepare(self) -> None:
        """Do ahead what the next `mask` needs no logits for. It is called, if at all, while a GPU computes them."""

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        """Set the logits of forbidden tokens to -inf, in place.

        A positive `keep` means that the sampler uses only the top `keep` allowed tokens, so a grammar with slow masks
        may drop the others unchecked. Raises `DecodeError` if no token is allowed.
        """

    def accept(self, token: int) -> None:
        """Advance past an allowed token, never an end-of-generation one. Raises `DecodeError` at a dead end."""

    def forced(self) -> list[int]:
        """Return the tokens that must come next (jump-forward decoding), without accepting them."""

    def finished(self) -> bool:
        """Whether nothing but the end of generation can follow."""
