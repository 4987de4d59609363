"""Compares two success rates that were measured on the same tasks.

Only the tasks that exactly one side got right say which is better: `wins` are ours, and `losses` the reference's.
"""

from __future__ import annotations

import math
from statistics import NormalDist

from llamasrv.profiling.stats import CONFIDENCE, TAIL

Z = NormalDist().inv_cdf(1 - TAIL)


def difference_interval(wins: int, losses: int, n_tasks: int) -> tuple[float, float]:
    """Return Bonett and Price's adjusted Wald interval for our success rate minus the reference's.

    It adds one win and one loss, which keeps its coverage with few tasks, and its width when the sides always agree.
    """
    total = n_tasks + 2
    won, lost = (wins + 1) / total, (losses + 1) / total
    margin = Z * math.sqrt((won + lost - (won - lost) ** 2) / total)
    return max(-1.0, won - lost - margin), min(1.0, won - lost + margin)


def p_value(wins: int, losses: int) -> float:
    """Return McNemar's exact one-sided p-value: the chance of so few wins, if both sides are equally good."""
    return sum(math.comb(wins + losses, fewer) for fewer in range(wins + 1)) / (1 << wins + losses)


def is_worse(wins: int, losses: int, n_comparisons: int) -> bool:
    """Return whether the losses are beyond noise. By Bonferroni's correction, all comparisons share one error rate."""
    return p_value(wins, losses) <= (1 - CONFIDENCE) / n_comparisons
