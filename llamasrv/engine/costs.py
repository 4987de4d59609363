"""What a forward pass of each size costs on this machine, with each kernel, learned from the passes themselves.

The cost is neither linear nor monotonic, because kernels work in tiles, and it drifts with whatever else the
machine is doing. So it is kept as a `level` that moves quickly times a shape, by size, that moves slowly.
"""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Curve = NDArray[np.float64]

LARGEST = 64
# Tiles have won from here up wherever measured, and short prompts, which teach nothing, must not get a wrong guess.
LARGEST_ROWWISE = 12
SIZES = np.maximum(np.arange(LARGEST + 1), 1)
# Attention makes the shape steeper as sequences grow, so each fourfold depth has its own.
DEPTHS = (256, 1024, 4096, 16384)
TRIALS = ((1, False), (4, False), (1, False), (4, True), (16, False), (1, False), (2, True), (8, False), (2, False))
TRIAL_SECONDS = 0.2
LEVEL_RATE = 0.3
# A size's cost is the mean of about this many of its latest passes.
REMEMBERED_PASSES = 20
# One pass is off by a tenth, and the cheapest-looking size gets chosen. So its neighbours count as this many passes.
NEIGHBOURS_WEIGHT = 3
NEARNESS = np.exp(-2 * np.log(SIZES[:, None] / SIZES[None, :]) ** 2)
# A size looks this much cheaper until it has been tried, or one unlucky measurement would rule it out for good.
OPTIMISM = 0.04


class Kernel(NamedTuple):
    """Its costs by size, in units of one token."""

    prior: Curve
    worst: Curve
    """For jobs that must not depend on measurements, and should lose nowhere by drafting."""


GPU = Kernel(1 + 0.04 * (SIZES - 1), 1 + 0.08 * (SIZES - 1))
# A few tokens hide behind the wait for the weights.
OWN = Kernel(np.hypot(1, 0.16 * (SIZES - 1)) + 0.03 * (SIZES - 1), 1 + 0.25 * (SIZES - 1))
# ggml's tiles are four tokens wide, and leftovers cost an extra sweep.
TILED = Kernel(
    np.where(SIZES == 1, 1, 1 + 0.24 * SIZES + 0.25 * (SIZES % 4 > 0)),
    np.where(SIZES == 1, 1, 3 + 0.33 * SIZES + 0.5 * (SIZES % 4 > 0)),
)
ROWWISE = Kernel(1 + 0.45 * (SIZES - 1), 1 + 0.6 * (SIZES - 1))


class Prices(NamedTuple):
    costs: list[float]
    """By size, with the cheaper kernel."""
    rowwise: frozenset[int]
    """The sizes for which that is the row-wise one."""
    break_even: list[float]
    """By size, the least that a drafted token's chance must be for any draft to pay."""
    break_even_alone: list[float]
    """The same for a lone job, which could also wait a step and draft only if its first guess proved right."""

    @classmethod
    def of(cls, usual: Curve, rowwise: Curve | None = None) -> Prices:
        costs = usual if rowwise is None else np.where(SIZES <= LARGEST_ROWWISE, np.minimum(usual, rowwise), usual)
        added = SIZES[None, :] - SIZES[:, None]
        dearer = np.where(added > 0, costs[None, :] - costs[:, None], np.inf)
        added = np.maximum(added, 1)
        together, alone = (dearer / added).min(axis=1) * SIZES / costs, (dearer / costs[added]).min(axis=1)
        sizes = frozenset(np.nonzero(costs < usual)[0].tolist()) - {0, 1}
        return cls(costs.tolist(), sizes, together.tolist(), alone.tolist())


class _Shape:
    """A prior, corrected by the passes of each size and of the sizes near it."""

    def __init__(self, prior: Curve) -> None:
        self._prior = prior
        self._seen = np.zeros(len(prior))  # The logarithm of each size's measured cost over the prior.
        self._errors = np.zeros(len(prior))  # The same, smoothed.
        self._tries = np.zeros(len(prior))
        self.costs: list[float] = prior.tolist()

    def curve(self, optimism: float = 0) -> Curve:
        curve: Curve = self._prior * np.exp(self._errors - optimism / (1 + self._tries))
        curve[:2] = 1  # The unit.
        return curve

    def correct(self, size: int, surprise: float) -> bool:
        """Returns whether the curve was redrawn. Once a size has settled, it moves too little for that each time."""
        self._tries[size] += 1
        tries = int(self._tries[size])
        bound = 1.0 if tries == 1 else 0.3  # A pass that the operating system interrupted says little.
        measured = self._errors[size] + max(-bound, min(bound, surprise))
        self._seen[size] += (measured - self._seen[size]) / min(tries, REMEMBERED_PASSES)
        if tries >= 8 and tries % 8:
            return False
        weights = np.minimum(self._tries, REMEMBERED_PASSES)
        # Not a matrix product, which would wake NumPy's BLAS threads.
        around = (NEARNESS * (weights * self._seen)).sum(axis=1) / ((NEARNESS * weights).sum(axis=1) + 1e-3)
        self._errors = (weights * self._seen + NEIGHBOURS_WEIGHT * around) / (weights + NEIGHBOURS_WEIGHT)
        self.costs = self.curve().tolist()
        return True


class Costs:
    def __init__(self, usual: Kernel, rowwise: Kernel | None = None) -> None:
        self.cautious = Prices.of(usual.worst, rowwise.worst if rowwise else None)
        self.level = 0.0
        """Seconds for a cost of 1."""
        self._shapes = {0: [_Shape(kernel.prior) for kernel in (usual, rowwise) if kernel]}
        self._prices: dict[int, Prices] = {}
        self._last = (0, 0, False)

    def at(self, depth: float) -> Prices:
        """For tokens this deep in their sequences."""
        band = bisect(DEPTHS, depth)
        if band not in self._prices:
            usual, *rowwise = (shape.curve(OPTIMISM) for shape in self._shapes_of(band))
            self._prices[band] = Prices.of(usual, rowwise[0] if rowwise else None)
        return self._prices[band]

    def observe(self, size: int, depth: float, rowwise: bool, seconds: float) -> None:
        if size > LARGEST:
            return
        band, last = bisect(DEPTHS, depth), self._last
        shape, self._last = self._shapes_of(band)[rowwise], (size, band, rowwise)
        if band != last[1] or not self.level:
            self.level = seconds / shape.costs[size]
            return
        # Only a change of size tells the shape from the level.
        if self._last != last and size > 1:
            surprise = math.log(seconds / (self.level * shape.costs[size]))
            if shape.correct(size, surprise):
                self._prices.pop(band, None)
        self.level += LEVEL_RATE * (min(seconds / shape.costs[size], 1.6 * self.level) - self.level)

    def calibrate(self, trial: Callable[[int, bool], float], largest: int) -> None:
        """A head start, for as long as it does not hold up the start noticeably."""
        spent = 0.0
        for size, rowwise in TRIALS:
            if size <= largest and rowwise < len(self._shapes[0]):
                if spent + self.level * self._shapes[0][rowwise].costs[size] > TRIAL_SECONDS:
                    break
                seconds = trial(size, rowwise)
                self.observe(size, 0, rowwise, seconds)
                spent += seconds

    def _shapes_of(self, band: int) -> list[_Shape]:
        if band not in self._shapes:
            nearest = min(self._shapes, key=lambda other: abs(other - band))
            self._shapes[band] = [_Shape(shape.curve()) for shape in self._shapes[nearest]]
        return self._shapes[band]
