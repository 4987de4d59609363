"""Chooses among some texts by the likelihood of each whole one.

Masking tokens would decide at the first, and often by a token that the model never starts a word with, such as `g`.
So each choice has only the tokens that the tokenizer gives it, and the engine scores them before the first is drawn.
"""

from __future__ import annotations

import copy
import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from llamasrv.constraints.base import Constraint
from llamasrv.constraints.token_table import TokenTable
from llamasrv.errors import DecodeError

# A choice is not scored to its end once its start is this much less likely than the best whole one.
NEGLIGIBLE = math.log(1e-4)
MAX_BRANCHES = 256


@dataclass(eq=False, slots=True)
class _Node:
    """A node of the trie of the choices' tokens."""

    children: dict[int, _Node] = field(default_factory=dict)
    value: str | None = None
    """The choice that ends here."""
    count: int = 0
    """How many choices end here or below."""


class ChoiceTrie:
    """Some choices and their tokens. All sequences of a request share it."""

    def __init__(self, values: Iterable[str], table: TokenTable) -> None:
        self.eog = sorted(table.eog)
        self.root = _Node()
        self.values = list(dict.fromkeys(values))
        for value in self.values:
            node = self.root
            for token in table.encode(value):
                node.count += 1
                node = node.children.get(token) or node.children.setdefault(token, _Node())
            node.value, node.count = value, node.count + 1


class Scorer:
    """Finds the choices' likelihoods by a best-first search, in which each forward pass follows one branch."""

    def __init__(self, start: _Node, eog: list[int], logits: NDArray[np.float32], max_tokens: int) -> None:
        """`logits` are those at `start`. No branch has more than `max_tokens`."""
        self._eog, self._max_tokens = eog, max_tokens
        self.scores: dict[_Node, float] = {}
        """The log-likelihood of each choice that has been scored whole."""
        self._bounds = {start: 0.0}
        """The log-likelihood of the tokens that lead to each node that has been reached."""
        self._expanded: set[_Node] = set()
        self._frontier: list[tuple[float, tuple[int, ...], _Node]] = []
        self._best, self._n_branches = -math.inf, 0
        self._branch: list[tuple[int, _Node]] = []
        self._start = start
        self._expand(start, (), logits)

    @property
    def is_done(self) -> bool:
        """Whether no choice that is still to be scored could matter."""
        is_hopeless = not self._frontier or -self._frontier[0][0] < self._best + NEGLIGIBLE
        return is_hopeless or self._n_branches == MAX_BRANCHES

    def next_branch(self) -> list[int]:
        """Return the tokens whose logits are needed next, or none if the scores are known."""
        while not self.is_done:
            _, path, node = heapq.heappop(self._frontier)
            if node in self._expanded or len(path) > self._max_tokens:
                continue
            self._branch, node, self._n_branches = [], self._start, self._n_branches + 1
            for token in path:
                self._branch.append((token, node := node.children[token]))
            # More tokens cost little in the same pass, so the branch goes on to the last but one of a choice.
            while len(self._branch) < self._max_tokens and (step := _first_inner_child(node)):
                self._branch.append(step)
                node = step[1]
            return [token for token, _ in self._branch]
        return []

    def observe(self, index: int, logits: NDArray[np.float32]) -> None:
        """Take the logits that follow token `index` of the last branch."""
        if (node := self._branch[index][1]) not in self._expanded:
            self._expand(node, tuple(token for token, _ in self._branch[: index + 1]), logits)

    def all_scores(self) -> dict[_Node, float]:
        """Return `scores`, and an estimate for each choice that was not followed to its end."""
        scores, pending = dict(self.scores), [(self._start, 0.0)]
        limit = self._best + NEGLIGIBLE if self.scores else 0.0
        while pending:
            node, share = pending.pop()
            share = self._bounds[node] - math.log(node.count) if node in self._bounds else share
            if node.value is not None:
                scores.setdefault(node, min(share, limit))
            pending += [(child, share) for child in node.children.values()]
        return scores

    def _expand(self, node: _Node, path: tuple[int, ...], logits: NDArray[np.float32]) -> None:
        self._expanded.add(node)
        total, bound = _log_sum(logits), self._bounds[node]
        steps = np.maximum(logits[list(node.children)].astype(np.float64) - total, -1e4)
        for (token, child), step in zip(node.children.items(), steps.tolist(), strict=True):
            self._bounds[child] = bound + step
            if child.children:
                heapq.heappush(self._frontier, (-bound - step, (*path, token), child))
            else:
                self._score(child, bound + step)
        if node.value:
            # A choice that starts longer ones is the answer if none of those goes on from it.
            self._score(node, bound + math.log(max(1 - float(np.exp(steps).sum()), 1e-9)))
        elif node.value is not None:
            self._score(node, bound + max(_log_sum(logits[self._eog]) - total, -1e4))

    def _score(self, node: _Node, score: float) -> None:
        self.scores[node], self._best = score, max(self._best, score)


class ChoiceConstraint(Constraint):
    """Allows the tokens of one of the choices. Until it is scored, each token is chosen by its own logit."""

    def __init__(self, trie: ChoiceTrie) -> None:
        self._trie = trie
        self._node = trie.root
        self._scores: dict[_Node, float] | None = None
        self._is_greedy = False

    @property
    def is_scored(self) -> bool:
        return self._scores is not None

    def scorer(self, logits: NDArray[np.float32], max_tokens: int) -> Scorer:
        """Start to score the choices that are left, given the next token's logits. Pass the result to `take_scores`."""
        return Scorer(self._node, self._trie.eog, logits, max_tokens)

    def take_scores(self, scorer: Scorer, *, is_greedy: bool) -> None:
        self._scores, self._is_greedy = scorer.all_scores(), is_greedy

    def probabilities(self) -> dict[str, float] | None:
        """Return each choice's share of their likelihoods, or None if they were never scored."""
        if len(values := self._trie.values) == 1:
            return {values[0]: 1.0}
        if self._scores is None:
            return None
        total = _log_sum(np.array(list(self._scores.values())))
        found = {node.value: math.exp(score - total) for node, score in self._scores.items()}
        return {value: found.get(value, 0.0) for value in values}

    def choices(self) -> ChoiceConstraint:
        return self

    def allowed(self, tokens: Sequence[int]) -> int:
        node = self._node
        for index, token in enumerate(tokens):
            if token not in node.children:
                return index + (node.value is not None and token in self._trie.eog)
            node = node.children[token]
        return len(tokens)

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        """Once it is scored, each token's logit becomes the likelihood of the choices that it leads to.

        For greedy sampling that is the best of them, so that it arrives at the likeliest choice.
        """
        node = self._node
        end = max(self._trie.eog, key=logits.__getitem__)
        tokens = [*node.children, *([end] if node.value is not None else [])]
        values = logits[tokens]
        if (scores := self._scores) is not None:
            combine = np.max if self._is_greedy else _log_sum
            below = [combine(np.array(_scores_below(child, scores))) for child in node.children.values()]
            weights = np.array(below + ([scores[node]] if node.value is not None else []))
            # The best keeps the level of the model's own logits, as another constraint's may stand beside these.
            values = np.where(np.isfinite(values), weights - weights.max() + values.max(), -np.inf)
        logits.fill(-np.inf)
        logits[tokens] = values

    def accept(self, token: int) -> None:
        if token not in self._node.children:
            raise DecodeError("The grammar cannot go on: no choice has this token")
        self._node = self._node.children[token]

    def forced(self) -> list[int]:
        tokens, node = [], self._node
        while node.value is None and len(node.children) == 1:
            [(token, node)] = node.children.items()
            tokens.append(token)
        return tokens

    def finished(self) -> bool:
        return not self._node.children

    def fork(self) -> ChoiceConstraint:
        return copy.copy(self)


def _first_inner_child(node: _Node) -> tuple[int, _Node] | None:
    return next(((token, child) for token, child in node.children.items() if child.children), None)


def _scores_below(node: _Node, scores: dict[_Node, float]) -> list[float]:
    nodes = [node]
    for one in nodes:  # A work list: it grows as children are found.
        nodes += one.children.values()
    return [scores[one] for one in nodes if one.value is not None]


def _log_sum(values: NDArray[np.floating]) -> float:
    """Return the logarithm of the sum of the exponentials of `values`."""
    top = float(values.max())
    return top + float(np.log(np.exp(values - top).sum())) if top > -math.inf else top
