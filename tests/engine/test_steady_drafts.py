"""Drafts that keep a GPU's batches at one width: their speed under a simulated clock, and their replies."""

import random
import secrets
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasrv import LLM, Regex
from llamasrv.engine.spec.cost_model import GpuCostModel
from llamasrv.engine.spec.proposers.base import Proposal, Proposer
from llamasrv.engine.spec.steady import SteadyController
from llamasrv.engine.spec.width import Cost, Mode, WidthChooser, passes_needed
from llamasrv.profiling.bench import tasks
from tests.conftest import SMALL_MODEL
from tests.engine.drafting import Oracle
from tests.support.replayed_gpu import CARDS, Clock, replaying
from tests.support.tiny_runs import GREEDY, assert_as_uncached, assert_same_tokens, open_llm, words

GRANITE = "ibm-granite/granite-4.0-350m:Q4_K_M"
LONG = {"temperature": 0, "max_tokens": 400, "ignore_eos": True}
CODE = """\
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
"""


def steady(llm, proposers=None):
    return SteadyController(proposers or llm.runtime.engine._stepper.speculation.proposers, llm.model.n_ctx_train)


def widths(clock):
    """Return the tokens for each sequence in every pass that had logits for all of them."""
    return [tokens / sequences for tokens, outputs, sequences, _ in clock.shapes if tokens == outputs]


def gain(monkeypatch, model, card, work):
    """Return how many times as fast `work` is with the default drafters as with none. It returns its tokens."""
    speeds = []
    for has_drafts in (False, True):
        monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)
        llm = LLM(model, n_ctx=2048, draft="ngram,recycle")
        with llm, replaying(llm, card, steady(llm) if has_drafts else None) as clock:
            speeds.append(work(llm) / clock())
    return speeds[1] / speeds[0]


@pytest.mark.slow
@pytest.mark.usefixtures("our_kernels")
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("task", tasks.load(), ids=lambda task: task.name)
@pytest.mark.parametrize("model", [GRANITE, f"{SMALL_MODEL}:Q4_K_M"])
def test_the_default_never_loses(monkeypatch, record_property, model, task, card):
    record_property("gain", found := gain(monkeypatch, model, card, lambda llm: tasks.run(llm, task).tokens))
    assert found >= 0.98


@pytest.mark.slow
@pytest.mark.usefixtures("our_kernels")
@pytest.mark.parametrize("card", CARDS)
def test_an_edit_of_a_whole_class_gains_3(monkeypatch, record_property, card):
    prompt = f"Rename the attribute `card` to `device` in this class. Reply with the whole class.\n```python\n{CODE}```"
    found = gain(monkeypatch, GRANITE, card, lambda llm: len(llm.chat(prompt, temperature=0, max_tokens=600).tokens))
    record_property("gain", found)
    assert found >= 3


class NeverRight(Proposer):
    name = "wrong"

    def propose(self, sequence, max_tokens, min_prob):
        return Proposal([1] * max_tokens, [0.99] * max_tokens)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("n_sequences", [1, 8, 32])
def test_a_free_drafter_that_is_never_right_costs_nothing(tiny, card, n_sequences):
    prompts, seconds = [words(seed, 5) for seed in range(n_sequences)], []
    with open_llm(tiny(), n_ctx=4096, n_batch=256) as llm:
        for salt, controller in (("a", None), ("b", steady(llm, [NeverRight()]))):
            with replaying(llm, card, controller) as clock:
                result = llm.complete(prompts, **LONG | {"max_tokens": 60}, logit_bias={1: -100}, cache_salt=salt)
            seconds.append(clock())
    assert (result.timings.drafted, seconds[1]) == (0, pytest.approx(seconds[0]))


@pytest.mark.parametrize("card", CARDS)
def test_a_draft_model_that_is_never_right_soon_costs_nothing(tiny, card):
    with open_llm(tiny(), draft=str(tiny(seed=1))) as llm:
        controller, seconds = steady(llm, llm.runtime.engine._stepper.speculation.models), []
        for each in (None, controller):
            with replaying(llm, card, each) as clock:
                llm.complete(words(0, 5), **LONG, cache_salt=str(id(each)))
                start = clock()
                for seed in range(1, 5):
                    llm.complete(words(seed, 5), **LONG, cache_salt=str(id(each)))
            seconds.append(clock() - start)
    assert seconds[0] / seconds[1] >= 0.98


def test_a_draft_model_that_is_right_is_used_at_one_width(tiny):
    with open_llm(tiny(), draft=str(tiny())) as llm:
        with replaying(llm, "8B", steady(llm, llm.runtime.engine._stepper.speculation.models)) as clock:
            result = llm.complete(words(0, 5), **LONG)
        assert result.timings.passes < 100
        assert len(list(groupby(widths(clock)))) <= 5


@pytest.mark.parametrize("kind", ["attention", "moe", "window", "qwen35", "recurrent"])
@pytest.mark.parametrize("more", [{}, {"logprobs": None}, {"output": Regex("([a-f]{3}-x-){20}")}])
def test_padded_batches_keep_one_shape_and_change_no_reply(tiny, kind, more):
    prompts, options = [words(seed, 9 + seed) for seed in range(3)], GREEDY | {"max_tokens": 80} | more
    with open_llm(tiny(kind), draft="ngram", max_rollback=7) as llm:
        with replaying(llm, "8B"):
            plain = llm.complete(prompts, **options, cache_salt="plain").choices
        oracle = Oracle({tuple(prompt): choice.tokens for prompt, choice in zip(prompts, plain, strict=True)})
        with replaying(llm, "8B", steady(llm, [oracle])) as clock:
            result = llm.complete(prompts, **options)
        after = llm.complete(prompts[0] + plain[0].tokens, **GREEDY)
    for prompt, choice, expected in zip(prompts, result.choices, plain, strict=True):
        assert_same_tokens(tiny(kind), prompt, choice.tokens, expected.tokens)
    assert_as_uncached(tiny(kind), prompts[0] + plain[0].tokens, after)
    # Memory that cannot take a draft back would have to restore a checkpoint after every pass.
    assert (result.timings.accepted > 60) == (kind != "recurrent")
    if kind != "recurrent":
        assert not any(is_ragged for *_, is_ragged in clock.shapes[len(clock.shapes) // 2 :])


def test_padding_stays_within_the_trained_positions_and_the_cache(tiny):
    with open_llm(tiny(), n_ctx=256, override_kv={"llama.context_length": 256}) as llm:
        prompt, steps = words(0, 100), []
        plain = llm.complete(prompt, **LONG | {"max_tokens": None}, cache_salt="plain")
        with replaying(llm, "8B", steady(llm, [Oracle(plain.tokens)])), llm.runtime.engine.observed(steps.append):
            assert llm.complete(prompt, **LONG | {"max_tokens": None}).tokens == plain.tokens
    assert max(work.position + work.tokens + work.drafted for step in steps for work in step.work) in range(240, 257)


def test_a_seeded_request_gets_the_same_batches_whatever_came_before(tiny):
    def batches(salt):
        start = len(clock.shapes)
        llm.complete(words(0, 30) * 3, **LONG | {"max_tokens": 100}, seed=1, cache_salt=salt)
        return clock.shapes[start:]

    with open_llm(tiny(), draft="ngram,recycle") as llm, replaying(llm, "350M", steady(llm)) as clock:
        first = batches("a")
        clock.card = CARDS["8B"]
        llm.complete([words(1, 9), words(2, 9)], **LONG)
        assert batches("b") == first
    assert max(widths(clock)[: len(first)]) > 1


@given(st.lists(st.booleans(), max_size=80), st.integers(1, 9), st.integers(0, 80))
def test_passes_are_counted_as_verification_would_make_them(hits, width, cut):
    done = passes = 0
    while done < len(hits):
        passes += 1
        done += 1 + [*hits[done : done + width - 1], False].index(False)
    run = [*reversed(hits[:cut]), False].index(False)
    assert passes_needed(width, 0, hits[:cut]) + passes_needed(width, run, hits[cut:]) == passes


def test_the_width_changes_only_once_that_would_have_paid_for_changing():
    chooser, modes = WidthChooser(), []
    for saving in [0.5] * 9 + [-0.5] * 9:
        costs = {Mode(1): Cost(1, 1), Mode(4): Cost(1, 1 - saving)}
        chooser.update(costs, costs[chooser.mode].total, change=1)
        modes.append(chooser.mode.width)
    assert modes == [1] * 8 + [4] * 5 + [1] * 5


@pytest.mark.parametrize("card", CARDS)
def test_steady_costs_and_the_cost_of_a_change_are_learned_apart(card):
    clock, costs = Clock(CARDS[card]), GpuCostModel()
    costs.calibrate(clock.time_pass, 64)
    for size in random.Random(0).choices([1, 4, 8, 16], k=60):
        for repeats in range(4 * (size != clock.shapes[-1][0])):
            costs.observe(size, 0, clock.time_pass(size), repeats)
    table, (steady_ms, unsteady_ms, _) = costs.at(0), CARDS[card]
    for size in (4, 8, 16):
        assert table.costs[size] == pytest.approx(steady_ms[size] / steady_ms[1], rel=0.05)
    assert table.change == pytest.approx(sum(unsteady_ms) / steady_ms[1], rel=0.1)
