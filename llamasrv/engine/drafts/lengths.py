"""How many tokens to draft.

Each has a chance that it and all before it are right, and an extra cost for making it. `costs` is that of a forward
pass by its size, in units of a single token's, and the batch already holds `size` tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate


def best_together(
    chances: Sequence[float], extras: Sequence[float], size: int, costs: Sequence[float]
) -> tuple[int, float]:
    """The count with the most expected tokens for each unit of cost, and that rate.

    Under load `size` is large, a token costs nearly as much as it could gain, and so the count falls to zero by itself.
    """
    best, expected, extra = (0, size / costs[size]), float(size), 0.0
    for count, (chance, cost) in enumerate(zip(chances, extras, strict=True), 1):
        expected += chance
        extra += cost
        if (rate := expected / (costs[size + count] + extra)) > best[1]:
            best = count, rate
    return best


def best_alone(chances: Sequence[float], extras: Sequence[float], size: int, costs: Sequence[float]) -> int:
    """The first piece of the best way to cut one job's guesses into passes.

    The best rate for this step alone drafts too much: guesses that are left out are not lost, but can be drafted
    next time, once the model has settled those before them for free. So this works backwards, to the expected
    saving over plain decoding from each guess on.
    """
    total = len(chances)
    reached, gained, spent = [1.0, *chances], [0.0, *accumulate(chances)], [0.0, *accumulate(extras)]
    savings, best_end = [0.0] * (total + 2), 0
    for start in range(total - 1, -1, -1):
        base, best_end = size if start == 0 else 1, start
        savings[start] = savings[start + 1]
        for end in range(start + 1, total + 1):
            cost = costs[base + end - start] - costs[base] + spent[end] - spent[start]
            # The last row of a pass draws the token after the draft, so the next piece begins one further on.
            saving = gained[end] - gained[start] - reached[start] * cost + savings[end + 1]
            if saving > savings[start]:
                savings[start], best_end = saving, end
    return best_end
