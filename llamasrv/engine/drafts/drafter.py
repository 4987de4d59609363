"""What the controller needs of a source of drafts."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from llamasrv.engine.reply import Reply


class Offer(NamedTuple):
    """A draft before it is paid for."""

    chances: list[float]
    """For each token, the chance that it and all before it are right."""
    tokens: Callable[[int], list[int]]
    """Makes up to this many of the tokens."""
    seconds_a_token: float = 0.0
    seconds_to_start: float = 0.0


class Drafter(Protocol):
    n_params: int

    def offer(self, job: Reply, longest: int, least: float) -> Offer | None:
        """What could follow `job.tokens`. An offer whose first chance is below `least` will not be taken.

        For a repeatable job it must depend on that job alone.
        """

    def settle(self, job: Reply) -> None:
        """Learn from the tokens that `job` has gained, whether or not the offer was taken."""

    def forget(self, job: Reply) -> None:
        """The job has ended."""
