"""Chooses how many tokens to draft.

For each draft token, `accept_probs` has the probability that it and all before it are accepted. `costs` is that of a
forward pass by its size, in units of a single token's, and the batch already holds `size` tokens. `spent` is the cost
of the drafter's own passes in this step.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate


def best_length_batched(accept_probs: Sequence[float], size: int, costs: Sequence[float], spent: float = 0) -> int:
    """Return the draft length with the most expected tokens per unit of cost.

    Under load `size` is large and a token costs nearly as much as it could gain, so the length falls to zero by itself.
    """
    best, best_rate, expected = 0, size / (costs[size] + spent), float(size)
    for count, prob in enumerate(accept_probs, 1):
        expected += prob
        if (rate := expected / (costs[size + count] + spent)) > best_rate:
            best, best_rate = count, rate
    return best


def share_lengths(
    drafts: Sequence[Sequence[float]], size: int, budget: int, costs: Sequence[float], spent: float
) -> list[int]:
    """Return a length for each of `drafts`: the likeliest of all their tokens that pay, up to `budget`."""
    # Probabilities fall along each draft, so the likeliest tokens overall are a prefix of each.
    ranked = sorted((-prob, depth, index) for index, probs in enumerate(drafts) for depth, prob in enumerate(probs))
    count = best_length_batched([-negated for negated, _, _ in ranked[:budget]], size, costs, spent)
    lengths = Counter(index for _, _, index in ranked[:count])
    return [lengths[index] for index in range(len(drafts))]


def best_length_alone(accept_probs: Sequence[float], size: int, costs: Sequence[float]) -> int:
    """Return the draft length for a lone sequence: the first part of the best split of a free proposal into steps.

    Maximizing this step's rate drafts too much. Tokens that are left out can still be drafted in the next step, once
    the model has sampled those before them at no extra cost. So this is a dynamic program, from the last token back:
    `savings[i]` is the expected saving over plain decoding from draft token `i` on.
    """
    total = len(accept_probs)
    # At index i: the probability that the first i tokens are accepted, and how many of those are expected to be.
    reach_probs = [1.0, *accept_probs]
    expected_tokens = [0.0, *accumulate(accept_probs)]
    savings, best_end = [0.0] * (total + 2), 0
    for start in range(total - 1, -1, -1):
        base = size if start == 0 else 1
        best_end = start
        savings[start] = savings[start + 1]
        for end in range(start + 1, total + 1):
            cost = costs[base + end - start] - costs[base]
            # A step also samples the token after its draft, so the next part begins one further on.
            saving = expected_tokens[end] - expected_tokens[start] - reach_probs[start] * cost + savings[end + 1]
            if saving > savings[start]:
                savings[start], best_end = saving, end
    return best_end
