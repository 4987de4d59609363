"""Runs a real model on the CPU under a simulated clock, which replays what was measured on an H100.

The figures are of llama.cpp f5e6915c2 with CUDA 13. A steady pass cost about the same whether its tokens were of one
sequence or of eight, so each card has one table. Sizes between those measured are interpolated.
"""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from llamasrv.engine import core, model_runner, step
from llamasrv.engine.spec import steady
from llamasrv.engine.spec.cost_model import GpuCostModel
from llamasrv.engine.spec.proposers import model as model_proposers


class Card(NamedTuple):
    """Milliseconds of a pass."""

    steady: dict[int, float]
    """By its tokens."""
    unsteady: tuple[float, float]
    """What the first and the second pass of a new shape add."""
    ragged: float
    """What it adds if sequences have unequal numbers of tokens."""


# Past 32 tokens, the 8B's times are from prefills, and the 350M's are extrapolated.
CARDS = {
    "8B": Card(
        {1: 4.06, 2: 4.12, 3: 4.71, 4: 3.91, 8: 4.21, 16: 4.92, 24: 6.05, 32: 9.79, 64: 12.4, 512: 49},
        (1.06, 1.2),
        1.06,
    ),
    "350M": Card(
        {1: 1.26, 2: 1.42, 3: 1.67, 4: 1.76, 8: 1.97, 16: 2.95, 24: 3.42, 32: 3.68, 512: 25.6},
        (2.29, 0.57),
        1.2,
    ),
}
# Milliseconds on the host. These are estimates, whose sum for a step with drafts is the measured 0.5.
STEP, SAMPLE, PROPOSE, PROPOSE_TOKEN, LEARN, ROLL_BACK, JUDGE = 0.1, 0.05, 0.05, 0.01, 0.04, 0.08, 0.15
DRAFTER_PASS = 0.6


class Clock:
    def __init__(self, card):
        self.card, self.ms, self.pass_ends = card, 0.0, 0.0
        self.shapes = []

    def __call__(self):
        return self.ms / 1000

    def start_pass(self, sizes, n_outputs):
        shape = sum(sizes), n_outputs, len(sizes), len(set(sizes)) > 1
        repeats = next((count for count in range(2) if self.shapes[-1 - count :][:1] != [shape]), 2)
        self.shapes.append(shape)
        # The host builds and captures graphs, so nothing overlaps that.
        self.ms += (*self.card.unsteady, 0)[repeats]
        self.pass_ends = self.ms + np.interp(sum(sizes), *zip(*self.card.steady.items(), strict=True))
        self.pass_ends += self.card.ragged * shape[-1]

    def end_pass(self):
        self.ms = max(self.ms, self.pass_ends)

    def time_pass(self, size):
        start = self()
        self.start_pass([size], size)
        self.end_pass()
        return self() - start


@contextmanager
def replaying(llm, card, controller=None):
    """Give the clock by which `llm` then runs, as if it were wholly on that card with the drafters of `controller`."""
    stepper, clock = llm.runtime.engine._stepper, Clock(CARDS[card])
    runner = stepper.runner

    def after(owner, name, effect):
        function = getattr(owner, name)

        def call(*given):
            result = function(*given)
            spent = effect(result, *given) or 0
            clock.ms += spent
            return result

        stack.enter_context(patch.object(owner, name, call))

    def launch(_, chunks):
        clock.ms += STEP
        clock.start_pass([chunk.size for chunk in chunks], sum(chunk.n_logits + len(chunk.draft) for chunk in chunks))
        launched[:] = chunks

    def rows(chunks):
        return sum(1 + chunk.accepted for chunk in chunks if chunk.n_logits)

    with ExitStack() as stack:
        launched, costs = [], GpuCostModel()
        costs.calibrate(clock.time_pass, runner.context.n_outputs)
        for module in (core, step, steady, model_proposers, model_runner):
            stack.enter_context(patch.object(module, "perf_counter", clock))
        stack.enter_context(patch.multiple(runner, is_asynchronous=True, costs=costs))
        stack.enter_context(patch.object(stepper.scheduler, "is_invariant", False))
        after(runner, "launch", launch)
        after(runner, "wait", lambda _: clock.end_pass())
        after(runner, "collect", lambda _: SAMPLE * rows(launched))
        after(stepper.scheduler.kv_cache, "drop_draft", lambda *_: ROLL_BACK)
        for proposer in controller.proposers if controller else ():
            if proposer in controller.models:
                after(proposer, "_run", lambda *_: DRAFTER_PASS)
            elif proposer.name != "prediction":
                after(proposer, "propose", lambda got, *_: PROPOSE + PROPOSE_TOKEN * len(got.tokens if got else ()))
            if proposer.name == "recycle":
                after(proposer, "learn", lambda _, chunks: LEARN * rows(chunks))
        if isinstance(controller, steady.SteadyController):
            after(controller, "_judge", lambda *_: JUDGE)
        stack.enter_context(llm.runtime.engine.speculating_with(controller))
        clock.ms = clock.pass_ends = 0.0
        clock.shapes.clear()
        yield clock
