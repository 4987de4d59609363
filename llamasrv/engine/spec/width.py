"""Chooses the width that a GPU's batches keep: the tokens of each sequence in a pass, drafts and padding included.

After each step, it is told what that step's tokens would have cost in every mode. It changes to a mode once that would
have saved more than changing there and back costs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar

# In replays, finer steps gain nothing, as they are changed between more often.
WIDTHS = (1, 2, 3, 4, 8, 16, 32)
# Each time that a drafter has lost time, it must show twice the saving for its next turn, up to this many times. One
# that has never gained counts as having lost once. A model gets more, as only running it shows if it is right.
MAX_FREE_DOUBLINGS, MAX_MODEL_DOUBLINGS = 2, 5

Model = TypeVar("Model", bound=Hashable)


class Mode(NamedTuple, Generic[Model]):
    """A width, and the draft model or head that helps to fill it, if any."""

    width: int
    model: Model | None = None


class Cost(NamedTuple):
    """What some tokens would take in one mode."""

    passes: float
    each: float

    @property
    def total(self) -> float:
        return self.passes * self.each


def passes_needed(width: int, run: int, hits: list[bool]) -> int:
    """Return how many passes of `width` start at some tokens, given which of them a drafter predicted.

    `run` is the number of tokens that it had predicted in a row before them. A pass ends at the first token that was
    not predicted, or else when it is full.
    """
    passes = 0
    for is_hit in hits:
        passes += run % width == 0
        run = run + 1 if is_hit else 0
    return passes


class WidthChooser(Generic[Model]):
    """Keeps each mode's saving over the present one, as in a CUSUM test. Costs are in any one unit."""

    def __init__(self) -> None:
        self.mode = Mode[Model](1)
        self._savings: dict[Mode[Model], float] = {}
        self._gain = 0.0
        """What drafting has really saved since the width was last 1."""
        self._losses = defaultdict[Model | None, int](lambda: 1)

    def update(self, costs: Mapping[Mode[Model], Cost], spent: float, change: float) -> None:
        """Take a step's `costs` in each mode, what it really `spent`, and the cost of changing the batch's shape."""
        present = costs.get(self.mode, Cost(1, spent))
        # A model's costs are only expected ones, so drafting as a whole is judged by what it really spent.
        loss = spent - costs[Mode(1)].total if self.mode.width > 1 else 0
        self._gain -= loss
        steps = {mode: present.total - cost.total for mode, cost in costs.items()} | {Mode[Model](1): loss}
        # A mode owes at most the pass that it has begun, so it recovers soon after a stretch of losses.
        savings = {mode: max(-costs[mode].each, self._savings.get(mode, 0) + step) for mode, step in steps.items()}
        self._savings = savings
        if ready := [mode for mode, saving in savings.items() if saving > self._threshold(mode, change, present.each)]:
            self._gain -= change
            self._change_to(max(ready, key=savings.__getitem__))

    def restart(self) -> None:
        """Go back to a width of 1, for requests of which nothing is known."""
        if self.mode.width > 1:
            self._change_to(Mode(1))

    def _threshold(self, mode: Mode[Model], change: float, present_pass: float) -> float:
        """Return the saving from which to change to `mode`."""
        if mode.width == 1:
            return 2 * change
        if self.mode.width == 1 or mode.model != self.mode.model:
            return 2 * change * (1 << self._losses[mode.model])
        # Two widths begin their passes at different tokens, so either can be ahead by one pass for no reason.
        return change + present_pass

    def _change_to(self, mode: Mode[Model]) -> None:
        if mode.width == 1 and self.mode.width > 1:
            model = self.mode.model
            most = MAX_MODEL_DOUBLINGS if model else MAX_FREE_DOUBLINGS
            self._losses[model] = 0 if self._gain > 0 else min(most, self._losses[model] + 1)
            self._gain = 0
        self.mode, self._savings = mode, {}
