"""Collects the rounds' times, and decides for each layer and phase whether it is within its limit."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from llamasrv.profiling.stats import CLIP, Interval, paired

Verdict = Literal["pass", "regression", "undecided"]

WALL = ("prefill wall", "decode wall")
# The phases of the layers that run on llama.cpp's kernels.
PHASES = ("prefill", "decode", "request", *WALL)
# The phases of the layer that runs on ours: the time inside forward passes.
FORWARD = ("prefill forward", "decode forward")
# Metered times are several times steadier, so a smaller deviation already counts as an outlier.
METERED_CLIP = 0.02
# Wall times are there to catch what the meter cannot: a layer whose forward passes are more, or slower. They fail at
# the budget like the others, but noise may never let them be shown within it, so they pass within this more.
WALL_ALLOWANCE = 0.25
# Forward passes are as noisy as wall times, but against a baseline a 10% loss must not pass. At the default budget,
# this lets a row pass once a loss of 8% is ruled out, which leaves 2% for the error of the baseline itself.
FORWARD_ALLOWANCE = 0.03
REFERENCES = ("native", "control")
GATED = ("low-level", "llm", "http")
KERNELS = "kernels"
# The phases and layers of a comparison with another revision.
STEADY, MEAN, DRAFTING = ("prefill", "decode at depth", "eight clients"), "mean of those", "drafting"
REVISION_REFERENCES, CHECKOUT = ("revision", "control"), "this checkout"
# A loss of the whole budget must fail, and none must pass. So a loss that is proven to exceed this share of it fails.
FAILING_SHARE = 0.4
# What drafters have learned makes equal processes differ by a tenth, so their phase has this many times the budget.
DRAFTING_BUDGETS = 6
PARITY = Interval(1.0, 1.0, 1.0)
# Our matmul is chosen even where it measures a tenth slower than llama.cpp's, so that much is no regression.
SLOWEST_CHOSEN = Interval(1.1, 1.1, 1.1)


class Row(NamedTuple):
    """The result for one layer in one phase."""

    layer: str
    phase: str
    rounds: int
    seconds: float
    extra: float
    """The median of its seconds less native's."""
    interval: Interval
    limit: float | None
    verdict: Verdict | None
    """None for the layers that are only reported."""

    def fields(self) -> dict[str, Any]:
        """Return the row as it is stored, where the layer's key is `rung`."""
        times = {"ms": self.seconds * 1000, "extra_ms": self.extra * 1000}
        judgement = {"limit": self.limit, "verdict": self.verdict}
        return {
            "rung": self.layer,
            "phase": self.phase,
            "rounds": self.rounds,
            **times,
            **self.interval.fields(),
            **judgement,
        }


class Judge:
    """Judges the rounds so far. With `has_kernels`, the `kernels` layer needs a verdict too.

    `baseline` has the ratio to keep to, by layer and phase. Without one, a layer is held to native.
    """

    references = REFERENCES
    gated: Mapping[str, tuple[str, ...]] = dict.fromkeys(PHASES, GATED)
    """The layers that need a verdict, by phase."""

    def __init__(
        self, budget: float, baseline: Mapping[tuple[str, str], Interval], *, has_kernels: bool = False
    ) -> None:
        if has_kernels:
            self.gated = {**self.gated, **dict.fromkeys(FORWARD, (KERNELS,))}
        self.rounds: dict[str, list[Mapping[str, float]]] = {phase: [] for phase in self.gated}
        self._rows: dict[str, list[Row]] = {phase: [] for phase in self.gated}
        self._budget = budget
        self._baseline = baseline

    def add(self, times: Mapping[str, Mapping[str, float]]) -> None:
        """Add one round's seconds, by phase and layer, and judge those phases again."""
        for phase, seconds in times.items():
            self.rounds[phase].append(seconds)
            self._rows[phase] = self._judge_phase(phase)

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self._rows.values() for row in rows]

    @property
    def verdict(self) -> Verdict:
        if any(row.verdict == "regression" for row in self.rows):
            return "regression"
        return "undecided" if self.undecided_layers(self.gated) else "pass"

    def undecided_layers(self, phases: Iterable[str]) -> set[str]:
        """Return the gated layers that lack a verdict in any of these phases."""
        decided = {(row.layer, row.phase) for row in self.rows if row.verdict != "undecided"}
        return {layer for phase in phases for layer in self.gated.get(phase, ()) if (layer, phase) not in decided}

    def _judge_phase(self, phase: str) -> list[Row]:
        rounds, gated = self.rounds[phase], self.gated[phase]
        clip, base = self._clip(phase), self.references[0]
        control = paired([times["control"] for times in rounds], [times[base] for times in rounds], clip=clip)
        # Two identical processes can differ for life, as by memory placement. Widen all intervals by that much.
        bias = max(1.0, control.low, 1 / control.high)
        rows = []
        for layer in dict.fromkeys((*self.references, *gated, *rounds[0])):
            taken = [times for times in rounds if layer in times]
            seconds_taken, native, control_times = (
                [times[name] for times in taken] for name in (layer, *self.references)
            )
            if layer in self.references:
                interval = PARITY if layer == base else control
            else:
                ratio, low, high = paired(seconds_taken, native, control_times, clip=clip)
                interval = Interval(ratio, low / bias, high * bias)
            extra = statistics.median(times[layer] - times[base] for times in taken)
            limit, verdict = self._verdict(layer, phase, interval) if layer in gated else (None, None)
            rows.append(
                Row(layer, phase, len(taken), statistics.median(seconds_taken), extra, interval, limit, verdict)
            )
        return rows

    def _clip(self, phase: str) -> float:
        return CLIP if phase in (*WALL, *FORWARD) else METERED_CLIP

    def _verdict(self, layer: str, phase: str, interval: Interval) -> tuple[float, Verdict]:
        """Return the row's limit, and its verdict."""
        saved = self._baseline.get((layer, phase))
        before = saved or (SLOWEST_CHOSEN if phase in FORWARD else PARITY)
        limit = before.ratio * (1 + self._budget)
        # A baseline was measured too, so what lies inside its own interval proves nothing.
        if interval.low > max(limit, before.high):
            return limit, "regression"
        if phase in FORWARD:
            allowance = FORWARD_ALLOWANCE * saved.ratio if saved else WALL_ALLOWANCE
        else:
            allowance = WALL_ALLOWANCE if phase in WALL else 0
        return limit, "pass" if interval.high <= limit + allowance else "undecided"


class RevisionJudge(Judge):
    """Judges this checkout against another revision. A row passes once a loss of the whole budget is ruled out."""

    references = REVISION_REFERENCES
    gated = dict.fromkeys((*STEADY, MEAN, DRAFTING), (CHECKOUT,))

    def _clip(self, phase: str) -> float:
        return CLIP / 2 if phase == MEAN else CLIP

    def _verdict(self, layer: str, phase: str, interval: Interval) -> tuple[float, Verdict]:
        budget = self._budget * (DRAFTING_BUDGETS if phase == DRAFTING else 1)
        if interval.low > (limit := 1 + FAILING_SHARE * budget):
            return limit, "regression"
        return limit, "pass" if interval.high < 1 + budget else "undecided"
