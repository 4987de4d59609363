"""The interface between the speculation controller and a source of draft tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from llamasrv.engine.sequence import Sequence


class Proposal(NamedTuple):
    """A possible draft. Its tokens are produced only if the controller chooses it, as that may take time."""

    accept_probs: list[float]
    """For each token, the probability that it and all before it are accepted."""
    tokens: Callable[[int], list[int]]
    """Produces up to this many of the tokens."""
    seconds_per_token: float = 0.0
    seconds_to_start: float = 0.0


class Proposer(Protocol):
    """A source of draft tokens. `api/speculation.py` builds them from the `draft` option."""

    n_params: int
    """The size of its draft model, or 0."""

    def prepare(self, sequence: Sequence) -> None:
        """Do ahead what the first `propose` would. It is called, if at all, while a GPU computes the prompt."""

    def propose(self, sequence: Sequence, max_tokens: int, min_prob: float) -> Proposal | None:
        """Propose up to `max_tokens` to follow `sequence.tokens`. A first probability below `min_prob` is of no use.

        For a deterministic sequence, the proposal must depend on that sequence alone.
        """

    def update(self, sequence: Sequence) -> None:
        """Learn from the tokens that `sequence` has gained, whether or not the proposal was used."""

    def forget(self, sequence: Sequence) -> None:
        """Drop the state of a sequence that has ended."""
