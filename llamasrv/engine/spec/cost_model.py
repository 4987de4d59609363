"""The cost of a forward pass by batch size, learned online from the engine's own timings.

The cost is neither linear nor monotonic, because kernels work in tiles, and it drifts with whatever else the machine
is doing. So it is kept as the product of `unit_seconds`, which adapts quickly, and a curve over sizes, which adapts
slowly. Speculative decoding uses it to choose draft lengths.
"""

from __future__ import annotations

import math
import statistics
from bisect import bisect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamasrv.engine.sched.schedulable import ScheduledChunk

Curve = NDArray[np.float64]

# The largest batch that is modelled, and so the largest that may hold draft tokens.
MAX_BATCH = 64
SIZES = np.maximum(np.arange(MAX_BATCH + 1), 1)
# Attention makes the curve steeper as sequences grow, so each fourfold depth has its own.
DEPTH_BANDS = (256, 1024, 4096, 16384)
CALIBRATION_SIZES = (1, 4, 1, 16, 1, 8, 2)
MAX_CALIBRATION_SECONDS = 0.2
UNIT_LEARNING_RATE = 0.3
# A size's cost is the mean of about this many of its latest passes.
SAMPLE_WINDOW = 20
# One timing is off by a tenth, and the size that looks cheapest gets chosen. So its neighbours count as this many
# timings. In replays of edits and summaries, this smoothing gains 1 to 5%.
NEIGHBOURS_WEIGHT = 3
SMOOTHING_WEIGHTS = np.exp(-2 * np.log(SIZES[:, None] / SIZES[None, :]) ** 2)
# A size looks this much cheaper until it has been tried, or one unlucky measurement would rule it out for good.
EXPLORATION_BONUS = 0.04
# A new shape rebuilds llama.cpp's graph, and CUDA replays a graph only after this many equal passes.
UNSTEADY_PASSES = 2
GPU_CALIBRATION_SIZES = (1, 2, 4, 8, 16, 32, 64)
CHANGE_LEARNING_RATE = 0.1
# What those passes cost extra, in passes of one token. On an H100 it is 0.6 for a model of 8B and 2.3 for one of 350M.
WORST_CHANGE_COST = 2.3


class KernelCosts(NamedTuple):
    """A matmul kernel's costs by batch size, in units of a batch of one token."""

    prior: Curve
    worst: Curve
    """For seeded sequences, which must not depend on timings and should lose nowhere by drafting."""


GPU = KernelCosts(1 + 0.04 * (SIZES - 1), 1 + 0.08 * (SIZES - 1))
# llamasrv's kernels are bound by memory bandwidth up to a few tokens, which are therefore almost free.
OWN = KernelCosts(np.hypot(1, 0.16 * (SIZES - 1)) + 0.03 * (SIZES - 1), 1 + 0.25 * (SIZES - 1))
# ggml's tiles are four tokens wide, and a remainder reads the weights once more.
TILED = KernelCosts(
    np.where(SIZES == 1, 1, 1 + 0.24 * SIZES + 0.25 * (SIZES % 4 > 0)),
    np.where(SIZES == 1, 1, 3 + 0.33 * SIZES + 0.5 * (SIZES % 4 > 0)),
)


class BatchCosts(NamedTuple):
    """The tables that a step reads, each indexed by batch size."""

    costs: list[float]
    break_even: list[float]
    """The lowest acceptance probability of a first draft token at which any draft pays."""
    break_even_alone: list[float]
    """The same for a lone sequence, which could also wait a step and draft only if that token proves right."""
    change: float = 0
    """What a change of the batch's shape adds to the passes that follow it."""

    @classmethod
    def of(cls, costs: Curve) -> BatchCosts:
        """Build the tables from a cost curve."""
        # In these matrices, a row is the size without draft tokens and a column the size with them.
        added = SIZES[None, :] - SIZES[:, None]
        added_cost = np.where(added > 0, costs[None, :] - costs[:, None], np.inf)
        added = np.maximum(added, 1)
        batched, alone = (added_cost / added).min(axis=1) * SIZES / costs, (added_cost / costs[added]).min(axis=1)
        return cls(costs.tolist(), batched.tolist(), alone.tolist())

    def beside_prefill(self, size: int) -> BatchCosts:
        """Return the costs for `size` decoding tokens in a large batch, where each further one costs the same."""
        per_token = (self.costs[MAX_BATCH] - self.costs[MAX_BATCH // 2]) / (MAX_BATCH // 2)
        return BatchCosts.of(self.costs[size] + max(0, per_token) * np.maximum(0, SIZES - size))


class _CostCurve:
    """Costs by size: a prior, corrected by the timings of each size and of the sizes near it."""

    def __init__(self, prior: Curve) -> None:
        self._prior = prior
        self._measured_errors = np.zeros(len(prior))  # The logarithm of each size's measured cost over the prior.
        self._errors = np.zeros(len(prior))  # The same, smoothed.
        self._samples = np.zeros(len(prior))
        self.costs: list[float] = prior.tolist()

    def curve(self, exploration: float = 0) -> Curve:
        curve: Curve = self._prior * np.exp(self._errors - exploration / (1 + self._samples))
        curve[:2] = 1  # A batch of one token is the unit of cost.
        return curve

    def update(self, size: int, log_error: float) -> bool:
        """Add a timing. Returns whether the curve was recomputed, which for a well-sampled size is every 8th time."""
        self._samples[size] += 1
        samples = int(self._samples[size])
        bound = 1.0 if samples == 1 else 0.3  # A pass that the operating system interrupted says little.
        measured = self._errors[size] + max(-bound, min(bound, log_error))
        self._measured_errors[size] += (measured - self._measured_errors[size]) / min(samples, SAMPLE_WINDOW)
        if samples >= 8 and samples % 8:
            return False
        weights = np.minimum(self._samples, SAMPLE_WINDOW)
        # A matrix product here would wake NumPy's BLAS threads.
        neighbours = (SMOOTHING_WEIGHTS * (weights * self._measured_errors)).sum(axis=1) / (
            (SMOOTHING_WEIGHTS * weights).sum(axis=1) + 1e-3
        )
        self._errors = (weights * self._measured_errors + NEIGHBOURS_WEIGHT * neighbours) / (
            weights + NEIGHBOURS_WEIGHT
        )
        self.costs = self.curve().tolist()
        return True


class CostModel:
    """Keeps a cost curve for each band of KV cache depth."""

    _exploration = EXPLORATION_BONUS

    def __init__(self, kernel: KernelCosts) -> None:
        self.pessimistic = BatchCosts.of(kernel.worst)
        self.unit_seconds = 0.0
        """Seconds for a cost of 1."""
        self._curves = {0: _CostCurve(kernel.prior)}
        self._batch_costs: dict[int, BatchCosts] = {}
        self._last = (0, 0)

    def table(self, chunks: Sequence[ScheduledChunk[Any]], *, is_seeded: bool) -> BatchCosts:
        """Return the costs to plan a batch by."""
        return self.pessimistic if is_seeded else self.at(chunks[len(chunks) // 2].position)

    def at(self, depth: float) -> BatchCosts:
        """Return the costs for tokens that are this deep in their sequences."""
        band = bisect(DEPTH_BANDS, depth)
        if band not in self._batch_costs:
            self._batch_costs[band] = BatchCosts.of(self._curve_of(band).curve(self._exploration))
        return self._batch_costs[band]

    def observe(self, size: int, depth: float, seconds: float, repeats: int = UNSTEADY_PASSES) -> None:
        """Learn from a forward pass of `size` tokens that took `seconds`, after `repeats` of the same shape."""
        if size > MAX_BATCH:
            return
        band, last = bisect(DEPTH_BANDS, depth), self._last
        _, last_band = last
        self._last = (size, band)
        cost_curve = self._curve_of(band)
        if band != last_band or not self.unit_seconds:
            self.unit_seconds = seconds / cost_curve.costs[size]
            return
        # Only a change of size separates an error of the curve from a drift of the unit.
        if self._last != last and size > 1:
            log_error = math.log(seconds / (self.unit_seconds * cost_curve.costs[size]))
            if cost_curve.update(size, log_error):
                self._batch_costs.pop(band, None)
        # The timing is clipped, so that one interrupted forward pass does not inflate every cost.
        self.unit_seconds += UNIT_LEARNING_RATE * (
            min(seconds / cost_curve.costs[size], 1.6 * self.unit_seconds) - self.unit_seconds
        )

    def calibrate(self, time_pass: Callable[[int], float], max_size: int) -> None:
        """Time a few small batches, for as long as that does not delay start-up noticeably."""
        spent = 0.0
        for size in CALIBRATION_SIZES:
            if size <= max_size:
                if spent + self.unit_seconds * self._curves[0].costs[size] > MAX_CALIBRATION_SECONDS:
                    break
                self.observe(size, 0, seconds := time_pass(size))
                spent += seconds

    def _curve_of(self, band: int) -> _CostCurve:
        if band not in self._curves:
            nearest = min(self._curves, key=lambda other: abs(other - band))
            self._curves[band] = _CostCurve(self._curves[nearest].curve())
        return self._curves[band]


class GpuCostModel(CostModel):
    """Its curves are of steady passes. What a change of shape adds to them is learned apart."""

    # Trying a size costs two changes of shape, so all are timed at the start instead.
    _exploration = 0

    def __init__(self) -> None:
        super().__init__(GPU)
        self.pessimistic = self.pessimistic._replace(change=WORST_CHANGE_COST)
        self._extra_seconds = [0.0] * UNSTEADY_PASSES

    def at(self, depth: float) -> BatchCosts:
        change = sum(self._extra_seconds) / self.unit_seconds if self.unit_seconds else WORST_CHANGE_COST
        return super().at(depth)._replace(change=max(0, change))

    def observe(self, size: int, depth: float, seconds: float, repeats: int = UNSTEADY_PASSES) -> None:
        if repeats >= UNSTEADY_PASSES:
            super().observe(size, depth, seconds)
        elif size <= MAX_BATCH and bisect(DEPTH_BANDS, depth) == self._last[1]:
            steady = self.unit_seconds * super().at(depth).costs[size]
            # The timing is clipped, since a kernel's first use may include compiling it.
            extra = min(seconds - steady, 2 * WORST_CHANGE_COST * self.unit_seconds)
            self._extra_seconds[repeats] += CHANGE_LEARNING_RATE * (extra - self._extra_seconds[repeats])

    def calibrate(self, time_pass: Callable[[int], float], max_size: int) -> None:
        steady: dict[int, float] = {}
        extras = []
        for size in GPU_CALIBRATION_SIZES:
            if size > max_size or (UNSTEADY_PASSES + 2) * sum(steady.values()) > MAX_CALIBRATION_SECONDS:
                break
            first = [time_pass(size) for _ in range(UNSTEADY_PASSES)]
            steady[size] = min(time_pass(size), time_pass(size))
            extras.append([seconds - steady[size] for seconds in first])
        self.unit_seconds = steady[1]
        most = WORST_CHANGE_COST * self.unit_seconds
        self._extra_seconds = [min(most, statistics.median(seconds)) for seconds in zip(*extras, strict=True)]
        over_prior = [seconds / steady[1] / GPU.prior[size] for size, seconds in steady.items()]
        self._curves = {0: _CostCurve(GPU.prior * np.interp(SIZES, list(steady), over_prior))}
