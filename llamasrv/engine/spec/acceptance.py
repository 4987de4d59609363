"""Running estimates of the acceptance rate of draft tokens."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

# A proposer's own confidence in a token is calibrated in this many buckets.
CONFIDENCE_BUCKETS = 10


class AcceptanceRate:
    """An exponential moving average over about `window` tokens, for each kind of draft token.

    Each starts at a prior, which counts as `prior_weight` tokens.
    """

    def __init__(self, prior_weight: float, window: int) -> None:
        self._prior_weight = prior_weight
        self._decay = 1 - 1 / window
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def estimate(self, kind: Hashable, prior: float) -> float:
        accepted, total = self._counts.get(kind, (0.0, 0.0))
        return (accepted + prior * self._prior_weight) / (total + self._prior_weight)

    def record(self, kind: Hashable, was_accepted: bool) -> None:
        accepted, total = self._counts.get(kind, (0.0, 0.0))
        self._counts[kind] = (accepted * self._decay + was_accepted, total * self._decay + 1)

    def record_draft(self, draft: Iterable[tuple[int, Hashable]], generated: Iterable[int]) -> None:
        """Record draft tokens, each with its kind, up to the first that differs from those really generated."""
        for (draft_token, kind), token in zip(draft, generated, strict=False):
            self.record(kind, token == draft_token)
            if token != draft_token:
                break

    def calibrated(self, confidence: float, mode: Hashable) -> tuple[float, Hashable]:
        """Return the acceptance rate of tokens proposed with about this confidence, and their kind."""
        bucket = min(int(confidence * CONFIDENCE_BUCKETS), CONFIDENCE_BUCKETS - 1)
        kind = bucket, mode
        return self.estimate(kind, (bucket + 0.5) / CONFIDENCE_BUCKETS), kind

    def decay(self, kind: Hashable) -> None:
        """Drift back to the prior, so that a kind which is no longer drafted is eventually tried again."""
        accepted, total = self._counts.get(kind, (0.0, 0.0))
        self._counts[kind] = (accepted * self._decay, total * self._decay)
