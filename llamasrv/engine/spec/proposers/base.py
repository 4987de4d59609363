"""The interface between the speculation controller and a source of draft tokens."""

from __future__ import annotations

from collections import abc
from typing import NamedTuple

from llamasrv.engine.sched.schedulable import ScheduledChunk
from llamasrv.engine.sequence import Sequence

Chunk = ScheduledChunk[Sequence]


class Proposal(NamedTuple):
    """Tokens that may follow a sequence."""

    tokens: list[int]
    accept_probs: list[float]
    """For each token, the probability that it and all before it are accepted."""

    def first(self, count: int) -> Proposal:
        return Proposal(self.tokens[:count], self.accept_probs[:count])

    def padded(self, length: int) -> Proposal:
        """Return exactly `length` tokens. Any token will do for those that it lacks, as each is verified."""
        missing = max(0, length - len(self.tokens))
        return Proposal(self.tokens[:length] + [0] * missing, self.accept_probs[:length] + [0.0] * missing)


class Proposer:
    """A source of draft tokens. `loading/drafters.py` builds them from the `draft` option.

    One whose tokens take forward passes derives from `ModelProposer`, and drafts for a whole batch at once.
    """

    name = ""
    """As the `draft` option spells it."""
    n_params = 0
    """The size of its own weights."""

    def prepare(self, sequence: Sequence) -> None:
        """Do ahead what the first `propose` would. It is called, if at all, while a GPU computes the prompt."""

    def propose(self, sequence: Sequence, max_tokens: int, min_prob: float) -> Proposal | None:
        """Propose up to `max_tokens` at next to no cost. A first probability below `min_prob` is of no use.

        For a seeded sequence, the proposal must depend on that sequence alone.
        """
        return None

    def observe(self, chunks: abc.Sequence[Chunk]) -> None:
        """See a batch that has been sampled, prefill included. The target's outputs can still be read."""

    def learn(self, chunks: abc.Sequence[Chunk]) -> None:
        """As `observe`, for work that only improves later proposals, and is left out where it would cost too much."""

    def forget(self, sequence: Sequence) -> None:
        """Drop the state of a sequence that has ended."""
