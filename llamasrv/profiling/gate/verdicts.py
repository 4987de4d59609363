"""Keeps the rounds, and says what they prove so far."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from llamasrv.profiling.intervals import CLIP, Interval, paired

Verdict = Literal["pass", "regression", "undecided"]

WALL = ("prefill wall", "decode wall")
PHASES = ("prefill", "decode", "request", *WALL)
# Metered times are several times steadier, so a smaller departure is a stall.
METERED_CLIP = 0.02
# Wall times are there to catch what the meter cannot: a rung whose forward passes are more, or slower. They fail at
# the budget like the others, but noise may never let them be shown within it, so they pass within this more.
WALL_ALLOWANCE = 0.25
REFERENCES = ("native", "control")
GATED = ("low-level", "llm", "http")
PARITY = Interval(1.0, 1.0, 1.0)


class Row(NamedTuple):
    rung: str
    phase: str
    rounds: int
    seconds: float
    extra: float
    """The median of its seconds less native's."""
    interval: Interval
    limit: float | None
    verdict: Verdict | None
    """None for the rungs that are only reported."""

    def fields(self) -> dict[str, Any]:
        times = {"ms": self.seconds * 1000, "extra_ms": self.extra * 1000}
        judgement = {"limit": self.limit, "verdict": self.verdict}
        return {
            "rung": self.rung,
            "phase": self.phase,
            "rounds": self.rounds,
            **times,
            **self.interval.fields(),
            **judgement,
        }


class Evidence:
    """`baseline` has the ratio to hold for a rung and phase; the others must hold parity with native."""

    def __init__(self, budget: float, baseline: Mapping[tuple[str, str], Interval]) -> None:
        self.rounds: dict[str, list[Mapping[str, float]]] = {phase: [] for phase in PHASES}
        self._rows: dict[str, list[Row]] = {phase: [] for phase in PHASES}
        self._budget = budget
        self._baseline = baseline

    def add(self, times: Mapping[str, Mapping[str, float]]) -> None:
        for phase, seconds in times.items():
            self.rounds[phase].append(seconds)
            self._rows[phase] = self._judge(phase)

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self._rows.values() for row in rows]

    @property
    def verdict(self) -> Verdict:
        if any(row.verdict == "regression" for row in self.rows):
            return "regression"
        return "undecided" if self.open_rungs(PHASES) else "pass"

    def open_rungs(self, phases: Iterable[str]) -> set[str]:
        decided = {(row.rung, row.phase) for row in self.rows if row.verdict != "undecided"}
        return {rung for phase in phases for rung in GATED if (rung, phase) not in decided}

    def _judge(self, phase: str) -> list[Row]:
        rounds, clip = self.rounds[phase], CLIP if phase in WALL else METERED_CLIP
        control = paired([times["control"] for times in rounds], [times["native"] for times in rounds], clip=clip)
        # Two equal processes can differ for good, as by where their memory lies. So may any other two.
        bias = max(1.0, control.low, 1 / control.high)
        rows = []
        for rung in dict.fromkeys((*REFERENCES, *GATED, *rounds[0])):
            taken = [times for times in rounds if rung in times]
            own, native, twin = ([times[name] for times in taken] for name in (rung, *REFERENCES))
            if rung in REFERENCES:
                interval = PARITY if rung == "native" else control
            else:
                ratio, low, high = paired(own, native, twin, clip=clip)
                interval = Interval(ratio, low / bias, high * bias)
            extra = statistics.median(times[rung] - times["native"] for times in taken)
            limit, verdict = self._verdict(rung, phase, interval) if rung in GATED else (None, None)
            rows.append(Row(rung, phase, len(taken), statistics.median(own), extra, interval, limit, verdict))
        return rows

    def _verdict(self, rung: str, phase: str, interval: Interval) -> tuple[float, Verdict]:
        before = self._baseline.get((rung, phase), PARITY)
        limit = before.ratio * (1 + self._budget)
        # A baseline was measured too, so what lies inside its own interval proves nothing.
        if interval.low > max(limit, before.high):
            return limit, "regression"
        return limit, "pass" if interval.high <= limit + WALL_ALLOWANCE * (phase in WALL) else "undecided"
