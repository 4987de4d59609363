"""How often guesses of each kind have turned out right."""

from __future__ import annotations

from collections.abc import Hashable


class Odds:
    """A running rate of success for each kind, which starts at a prior and forgets the distant past."""

    def __init__(self, prior_weight: float, memory: int) -> None:
        self._prior_weight = prior_weight
        self._keep = 1 - 1 / memory
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def chance(self, kind: Hashable, prior: float) -> float:
        right, tried = self._counts.get(kind, (0.0, 0.0))
        return (right + prior * self._prior_weight) / (tried + self._prior_weight)

    def record(self, kind: Hashable, was_right: bool) -> None:
        right, tried = self._counts.get(kind, (0.0, 0.0))
        self._counts[kind] = (right * self._keep + was_right, tried * self._keep + 1)

    def fade(self, kind: Hashable) -> None:
        """Drift back to the prior, so that a kind which is no longer tried gets another chance in the end."""
        right, tried = self._counts.get(kind, (0.0, 0.0))
        self._counts[kind] = (right * self._keep, tried * self._keep)
