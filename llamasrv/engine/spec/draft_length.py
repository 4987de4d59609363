"""Chooses how many tokens to draft.

For each draft token, `accept_probs` has the probability that it and all before it are accepted, and `draft_costs` the
cost of producing it. `costs` is that of a forward pass by its size, in units of a single token's, and the batch already
holds `size` tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate


def best_length_batched(
    accept_probs: Sequence[float], draft_costs: Sequence[float], size: int, costs: Sequence[float]
) -> tuple[int, float]:
    """Return the draft length with the most expected tokens per unit of cost, and that rate.

    Under load `size` is large and a token costs nearly as much as it could gain, so the length falls to zero by itself.
    """
    best, expected, draft_cost = (0, size / costs[size]), float(size), 0.0
    for count, (prob, cost) in enumerate(zip(accept_probs, draft_costs, strict=True), 1):
        expected += prob
        draft_cost += cost
        if (rate := expected / (costs[size + count] + draft_cost)) > best[1]:
            best = count, rate
    return best


def best_length_alone(
    accept_probs: Sequence[float], draft_costs: Sequence[float], size: int, costs: Sequence[float]
) -> int:
    """Return the draft length for a lone sequence: the first part of the best split of its proposal into steps.

    Maximizing this step's rate drafts too much. Tokens that are left out can still be drafted in the next step, once
    the model has sampled those before them at no extra cost. So this is a dynamic program, from the last token back:
    `savings[i]` is the expected saving over plain decoding from draft token `i` on.
    """
    total = len(accept_probs)
    # At index i: the probability that the first i tokens are accepted, and two sums over those tokens.
    reach_probs = [1.0, *accept_probs]
    expected_tokens = [0.0, *accumulate(accept_probs)]
    total_draft_costs = [0.0, *accumulate(draft_costs)]
    savings, best_end = [0.0] * (total + 2), 0
    for start in range(total - 1, -1, -1):
        base = size if start == 0 else 1
        best_end = start
        savings[start] = savings[start + 1]
        for end in range(start + 1, total + 1):
            cost = costs[base + end - start] - costs[base] + total_draft_costs[end] - total_draft_costs[start]
            # A step also samples the token after its draft, so the next part begins one further on.
            saving = expected_tokens[end] - expected_tokens[start] - reach_probs[start] * cost + savings[end + 1]
            if saving > savings[start]:
                savings[start], best_end = saving, end
    return best_end
