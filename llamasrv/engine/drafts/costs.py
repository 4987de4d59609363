"""What a forward pass of each size costs on this machine, learned from the passes themselves.

The cost is neither linear nor monotonic, because kernels work in tiles, and it drifts with whatever else the
machine is doing. So it is kept as a `level` that moves quickly times a shape, by size, that moves slowly.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from time import perf_counter

import numpy as np

from llamasrv.engine.records import Work
from llamasrv.native import Batch, Context

LARGEST = 64
# Attention makes the shape steeper as sequences grow, so each fourfold depth has its own.
DEPTHS = (256, 1024, 4096, 16384)
CALIBRATION_SIZES = (1, 4, 1, 8, 2, 16, 1, 3, 4, 2)
CALIBRATION_SECONDS = 0.25
LEVEL_RATE = 0.3
SLOWEST_SHAPE_RATE = 0.05
# A size looks this much cheaper until it has been tried, or one unlucky measurement would rule it out for good.
OPTIMISM = 0.1


def typical_shape(on_gpu: bool) -> list[float]:
    """Costs by size, in units of one token's. CPU kernels take four tokens at a time, and leftovers cost extra."""
    if on_gpu:
        return [1 + 0.04 * max(0, size - 1) for size in range(LARGEST + 1)]
    return [1.0, 1.0, *(1 + 0.24 * size + (0.25 if size % 4 else 0) for size in range(2, LARGEST + 1))]


class _Shape:
    def __init__(self, prior: list[float]) -> None:
        self.costs = list(prior)
        self._prior = np.array(prior)
        self._errors = np.zeros(len(prior))  # The logarithm of the true cost over the prior.
        self._tries = np.zeros(len(prior))
        self._tries[1] = 1 / SLOWEST_SHAPE_RATE  # The unit.

    def cost(self, size: int) -> float:
        return float(self._prior[size] * math.exp(self._errors[size]))

    def correct(self, size: int, surprise: float) -> None:
        self._tries[size] += 1
        tries = self._tries[size]
        bound = 1.0 if tries == 1 else 0.3  # A pass that the operating system interrupted says little.
        self._errors[size] += max(-bound, min(bound, surprise)) * max(1 / (tries + 0.5), SLOWEST_SHAPE_RATE)
        tried = np.nonzero(self._tries)[0]
        self._errors = np.interp(np.arange(len(self._prior)), tried, self._errors[tried])
        self.costs = (self._prior * np.exp(self._errors - OPTIMISM / (1 + self._tries))).tolist()


class Costs:
    def __init__(self, on_gpu: bool) -> None:
        self.typical = typical_shape(on_gpu)
        self.level = 0.0
        """Seconds for a cost of 1."""
        self._shapes: dict[int, _Shape] = {0: _Shape(self.typical)}
        self._last = (0, 0)

    def at(self, depth: float) -> list[float]:
        """The costs to plan with, by size, for tokens this deep in their sequences."""
        return self._shape(self._band(depth)).costs

    def observe(self, work: Sequence[Work], seconds: float) -> None:
        size = sum(part.tokens + part.drafted for part in work)
        if size <= LARGEST and not any(part.is_prefill for part in work):
            self._record(size, self._band(sum(part.position for part in work) / len(work)), seconds)

    def calibrate(self, context: Context) -> None:
        """A head start, for as long as it does not hold up the start noticeably."""
        batch, began, seconds = Batch(context), perf_counter(), 0.0
        for size in CALIBRATION_SIZES:
            if perf_counter() - began + 2 * seconds > CALIBRATION_SECONDS or size > context.n_outputs:
                break
            batch.clear()
            batch.add(range(size), seq=0, position=0, outputs=size)
            start = perf_counter()
            context.decode(batch)
            seconds = perf_counter() - start
            context.truncate(0, 0)
            self._record(size, 0, seconds)

    def _record(self, size: int, band: int, seconds: float) -> None:
        shape = self._shape(band)
        last_size, last_band = self._last
        self._last = size, band
        if band != last_band or not last_size:
            self.level = seconds / shape.cost(size)
            return
        # Only a change of size tells the shape from the level.
        if size != last_size:
            shape.correct(size, math.log(seconds / (self.level * shape.cost(size))))
        surprise = math.log(seconds / (self.level * shape.cost(size)))
        self.level *= math.exp(LEVEL_RATE * max(-1.0, min(0.5, surprise)))

    def _band(self, depth: float) -> int:
        return sum(depth >= least for least in DEPTHS)

    def _shape(self, band: int) -> _Shape:
        if band not in self._shapes:
            nearest = self._shapes[min(self._shapes, key=lambda other: abs(other - band))]
            self._shapes[band] = _Shape([nearest.cost(size) for size in range(LARGEST + 1)])
        return self._shapes[band]
