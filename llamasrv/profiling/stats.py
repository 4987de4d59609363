"""Ratios of paired timings, with anytime-valid confidence intervals: they hold however often they are checked.

The estimate is Huber's location of the log-ratios. The interval comes from betting against each candidate value
(Waudby-Smith and Ramdas, "Estimating means of bounded random variables by betting"): at the true value the clipped
residuals have mean zero, so a bettor's wealth is a martingale, and by Ville's inequality it ever reaches `1 / TAIL`
with a probability of at most `TAIL`. Pairs need not share a variance, and no tail is too heavy.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

CONFIDENCE = 0.95
TAIL = (1 - CONFIDENCE) / 2
# Huber's threshold: log-ratios are clipped to this distance from a candidate, which bounds the weight of one stall.
CLIP = 0.07
# The betting fractions, which are averaged over. Large ones suit a quiet machine, small ones a noisy one.
STAKES = np.array([0.12, 0.25, 0.45, 0.7, 0.98])
MAX_LOG_RATIO = 20.0


class Interval(NamedTuple):
    """A ratio and its confidence interval. With too few pairs to tell, `low` is 0 and `high` is infinite."""

    ratio: float
    low: float
    high: float

    def fields(self) -> dict[str, float | None]:
        """Return the fields for JSON, which has no infinity: an open end is None."""
        return {"ratio": self.ratio, "low": self.low or None, "high": self.high if self.high < math.inf else None}


def paired(times: ArrayLike, *references: ArrayLike, clip: float = CLIP) -> Interval:
    """Estimate `times` over the references, which were measured in the same rounds. More references mean less noise.

    Each reference is scored apart. Timings are skewed, so their mean would be a biased stand-in for one timing.
    """
    logs = np.log(np.asarray(times, float)) - np.log(np.asarray(references, float))

    def scores(candidate: float) -> np.ndarray:
        return np.asarray(np.clip((logs - candidate) / clip, -1, 1).mean(axis=0))

    def rejects(candidate: float, side: int) -> bool:
        wealth = np.log1p(side * STAKES[:, None] * scores(candidate)).sum(axis=1)
        return bool(np.logaddexp.reduce(wealth) >= math.log(len(STAKES) / TAIL))

    # Between two distant clusters the scores sum to zero over a whole range, so take its midpoint.
    middle = (_bisect(lambda c: scores(c).sum() > 1e-9) + _bisect(lambda c: scores(c).sum() > -1e-9)) / 2
    if not rejects(-MAX_LOG_RATIO, 1):
        return Interval(math.exp(middle), 0.0, math.inf)
    low, high = _bisect(lambda c: rejects(c, 1)), _bisect(lambda c: not rejects(c, -1))
    return Interval(math.exp(middle), math.exp(low), math.exp(high))


def _bisect(holds: Callable[[float], bool]) -> float:
    """Return the point where `holds`, which is true of low values, turns false."""
    low, high = -MAX_LOG_RATIO, MAX_LOG_RATIO
    while high - low > 1e-5:
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return (low + high) / 2


def format_interval(low: float | None, high: float | None) -> str:
    """Format an interval for a table."""
    return "too few rounds" if low is None or high is None else f"{low:.3f} to {high:.3f}"
