"""The gate's decisions, on simulated machines whose speed drifts and stalls."""

import math
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasrv.profiling.gate.blocks import per_token
from llamasrv.profiling.gate.layers import Timing
from llamasrv.profiling.gate.verdicts import CHECKOUT, FORWARD, GATED, KERNELS, PHASES, REFERENCES, Judge, RevisionJudge
from llamasrv.profiling.stats import Interval, paired


class Machine:
    """Its speed wanders over a factor of two, it is calm or rough by turns, and one block in ten stalls."""

    def __init__(self, seed):
        self.random, self.level, self.jitter = random.Random(seed), 0.35, 0.02

    def time(self, work):
        self.level = min(0.7, max(0, self.level + self.random.gauss(0, 0.025)))
        if self.random.random() < 0.02:
            self.jitter = self.random.choice([0.01, 0.03, 0.08])
        stall = self.random.paretovariate(1.5) if self.random.random() < 0.1 else 1
        return work * math.exp(self.level + self.random.gauss(0, self.jitter)) * stall

    def round(self, costs):
        return {name: self.time(costs[name]) for name in self.random.sample(list(costs), len(costs))}


def gate(seed, slower, rounds=150, baseline=None):
    machine, judge = Machine(seed), Judge(0.05, baseline or {})
    for number in range(rounds):
        for phase in PHASES:
            if layers := judge.undecided_layers([phase]):
                times = machine.round({name: slower.get((name, phase), 1) for name in (*REFERENCES, *sorted(layers))})
                # Judging is what takes the time here, so only every fifth round is a look.
                judge.rounds[phase].append(times) if number % 5 else judge.add({phase: times})
        if judge.verdict != "undecided":
            break
    return judge


@pytest.mark.slow
def test_clean_runs_pass_and_never_fail():
    overhead = {(layer, phase): 1.01 for layer in GATED for phase in PHASES}
    verdicts = Counter(gate(seed, overhead).verdict for seed in range(20))
    assert verdicts["regression"] == 0
    assert verdicts["pass"] >= 18


@pytest.mark.slow
def test_a_slowdown_of_a_tenth_is_caught_and_named():
    runs = [gate(seed, {("llm", "decode"): 1.1}) for seed in range(20)]
    named = [[(row.layer, row.phase) for row in run.rows if row.verdict == "regression"] for run in runs]
    assert named.count([("llm", "decode")]) >= 19


@pytest.mark.slow
def test_the_interval_covers_the_truth_at_every_look():
    missed = 0
    for seed in range(100):
        machine = Machine(seed)
        rounds = [machine.round({"own": 1.05, "native": 1, "control": 1}) for _ in range(96)]
        columns = np.array([[times[name] for times in rounds] for name in ("own", "native", "control")])
        looks = (paired(*columns[:, :count]) for count in range(8, 97, 8))
        missed += any(not look.low <= 1.05 <= look.high for look in looks)
    assert missed <= 5


def test_a_baseline_moves_the_limit():
    baseline = {("http", "decode"): Interval(1.2, 1.19, 1.21)}
    assert gate(0, {("http", "decode"): 1.2}, baseline=baseline).verdict == "pass"
    assert gate(0, {("http", "decode"): 1.35}, baseline=baseline).verdict == "regression"


def test_a_control_that_differs_from_native_causes_no_false_failure():
    judge = Judge(0.05, {})
    for _ in range(100):
        judge.add({"decode": {"native": 1, "control": 1.12, "low-level": 1.12, "llm": 1.12, "http": 1.12}})
    assert {row.verdict for row in judge.rows if row.layer in GATED} == {"undecided"}


def test_a_few_rounds_decide_nothing():
    assert paired([9] * 5, [1] * 5) == (pytest.approx(9, rel=1e-4), 0, math.inf)


@given(st.lists(st.tuples(st.floats(1e-3, 1e3), st.floats(1e-3, 1e3)), min_size=1, max_size=40))
def test_swapping_the_sides_inverts_the_interval(pairs):
    ours, theirs = zip(*pairs, strict=True)
    forth, back = paired(ours, theirs), paired(theirs, ours)
    assert forth.low <= forth.ratio <= forth.high
    assert (forth.ratio, forth.low) == pytest.approx((1 / back.ratio, 1 / back.high), rel=1e-3)


@given(st.floats(0, 10), st.floats(0.5, 2))
def test_fixed_latency_and_the_passes_noise_cancel_but_own_work_does_not(latency, noise):
    def pair(forward, own, fixed):
        return [Timing(0, fixed + n * (forward + own), n * forward, fixed + n * own) for n in (2, 12)]

    pairs = {"native": pair(1, 0.01, 0), "http": pair(noise, 0.05, latency), "rival": [Timing(0, 3), Timing(0, 15)]}
    assert per_token("decode", pairs, 10) == {
        "decode": pytest.approx({"native": 1.01, "http": 1.05}),
        "decode wall": pytest.approx({"native": 1.01, "http": noise + 0.05, "rival": 1.2}),
    }


def test_slower_forward_passes_fail_on_wall_time():
    judge = gate(0, {("llm", "decode wall"): 1.5})
    assert [(row.layer, row.phase) for row in judge.rows if row.verdict == "regression"] == [("llm", "decode wall")]


def kernel_verdicts(seed, ratio, baseline, rounds=80):
    """The verdicts of the kernels' rows, when their forward passes take `ratio` of native's time."""
    machine, judge = Machine(seed), Judge(0.05, baseline, has_kernels=True)
    for phase in FORWARD:
        while judge.undecided_layers([phase]) and len(judge.rounds[phase]) < rounds:
            *skipped, last = (machine.round({"native": 1, "control": 1, KERNELS: ratio}) for _ in range(8))
            judge.rounds[phase] += skipped
            judge.add({phase: last})
    return [row.verdict for row in judge.rows if row.layer == KERNELS]


def kernel_baseline(seed, ratio):
    """A baseline with the noise of 40 rounds in it."""
    machine, judge = Machine(1000 + seed), Judge(0.05, {}, has_kernels=True)
    for phase in FORWARD:
        *skipped, last = (machine.round({"native": 1, "control": 1, KERNELS: ratio}) for _ in range(40))
        judge.rounds[phase] += skipped
        judge.add({phase: last})
    return {(row.layer, row.phase): row.interval for row in judge.rows}


@pytest.mark.parametrize("ratio", [0.5, 0.95])
def test_a_tenth_lost_in_the_kernels_fails_against_a_baseline_and_no_loss_passes(ratio):
    baselines = [kernel_baseline(seed, ratio) for seed in range(20)]
    unchanged = [kernel_verdicts(seed, ratio, baseline) for seed, baseline in enumerate(baselines)]
    slower = [kernel_verdicts(seed, 1.1 * ratio, baseline) for seed, baseline in enumerate(baselines)]
    assert not any("regression" in verdicts for verdicts in unchanged)
    assert unchanged.count(["pass", "pass"]) >= 19
    assert ["pass", "pass"] not in slower
    assert sum("regression" in verdicts for verdicts in slower) >= 19


@pytest.mark.parametrize(("ratio", "verdict"), [(0.6, "pass"), (1.05, "pass"), (1.5, "regression")])
def test_without_a_baseline_the_kernels_fail_only_if_clearly_slower_than_native(ratio, verdict):
    assert kernel_verdicts(0, ratio, {}) == [verdict, verdict]


@pytest.mark.parametrize(("has_kernels", "verdict"), [(False, "pass"), (True, "undecided")])
def test_a_pass_waits_for_the_kernels_if_they_run(has_kernels, verdict):
    judge = Judge(0.05, {}, has_kernels=has_kernels)
    for _ in range(12):
        judge.add({phase: dict.fromkeys((*REFERENCES, *GATED), 1) for phase in PHASES})
    assert judge.verdict == verdict


def test_the_kernels_are_charged_their_own_forward_passes_and_nothing_else():
    forward = {"native": 1, "control": 1.02, KERNELS: 0.7}
    pairs = {name: [Timing(0, 5 * n, n * cost, n * (5 - cost)) for n in (2, 12)] for name, cost in forward.items()}
    times = per_token("decode", pairs, 10)
    assert times["decode forward"] == pytest.approx(forward)
    assert KERNELS not in times["decode"] | times["decode wall"]


@pytest.mark.slow
def test_against_a_revision_a_twentieth_fails_and_no_loss_passes():
    def verdict(seed, ratio):
        machine, judge = Machine(seed), RevisionJudge(0.05, {})
        while judge.undecided_layers(["prefill"]) and len(judge.rounds["prefill"]) < 400:
            *skipped, last = (machine.round({"revision": 1, "control": 1, CHECKOUT: ratio}) for _ in range(8))
            judge.rounds["prefill"] += skipped
            judge.add({"prefill": last})
        return judge.rows[-1].verdict

    assert Counter(verdict(seed, 1.05) for seed in range(20))["regression"] >= 19
    assert Counter(verdict(seed, 1) for seed in range(40)) == {"pass": 40}
