"""Counts that the race's speed rests on, so that a shortcut which silently stops working fails a test.

The requests are seeded and the kernels are not taken to be batch-invariant, so the engine drafts from a fixed table of
costs and not from this machine's timings.
Each bound lies between the count with the shortcut and the count without it.
"""

import pytest

from llamasrv import LLM
from llamasrv.engine.spec.controller import SpeculationController
from llamasrv.engine.spec.cost_model import SIZES, BatchCosts, CostModel
from llamasrv.native.kernels import build, selection
from llamasrv.profiling.bench import tasks
from tests.conftest import SMALL_MODEL

TASKS = {task.name: task for task in tasks.load()}
MAX_TOKENS = 64


@pytest.fixture(scope="module")
def llm():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "MIN_SPEEDUP", 0)  # Whichever kernels this machine measures as faster.
        with LLM(f"{SMALL_MODEL}:Q4_K_M", n_ctx=2048) as llm:
            llm.runtime.engine._stepper.scheduler.is_invariant = False
            yield llm


def run(llm, name, **options):
    """Return the outcome of a workload, and the record of each of its forward passes."""
    task, steps = TASKS[name], []
    max_tokens = None if task.schema else min(MAX_TOKENS, task.options["max_tokens"])
    with llm.runtime.engine.observed(steps.append):
        return tasks.run(llm, task, max_tokens=max_tokens, **options), steps


@pytest.mark.parametrize(
    ("name", "min_tokens_per_pass"),
    [("edit", 2), ("summary", 1.25), ("json", 3.4), ("burst", 5)],
)
def test_each_workload_gets_its_tokens_from_few_forward_passes(llm, name, min_tokens_per_pass):
    outcome, steps = run(llm, name, seed=1)
    assert outcome.tokens / len(steps) >= min_tokens_per_pass


def test_open_chat_drafts_from_what_the_model_has_said(llm, monkeypatch):
    # A seed would turn off the drafters that learn from traffic, so here the costs are fixed in another way.
    monkeypatch.setattr(CostModel, "table", lambda *_, **__: BatchCosts.of(1 + 0.05 * (SIZES - 1)))
    engine, chat = llm.runtime.engine, TASKS["chat"]
    recycling = [one for one in engine._stepper.speculation.proposers if one.name == "recycle"]
    with engine.speculating_with(SpeculationController(recycling)):
        outcome = tasks.run(llm, chat, temperature=0, max_tokens=256, ignore_eos=True)
    assert outcome.tokens / outcome.count("passes") >= 1.1


def test_unseeded_requests_draft_with_the_measured_costs(llm):
    outcome, _ = run(llm, "edit")
    assert outcome.count("accepted") >= outcome.tokens / 4


def test_concurrent_requests_compute_their_system_prompt_once(llm):
    outcome, steps = run(llm, "burst")
    prompts = [result.usage.prompt_tokens for result in outcome.results]
    cached = sorted(result.usage.cached_tokens for result in outcome.results)
    assert cached[0] == 0
    assert cached[1] >= 0.9 * min(prompts)
    assert sum(work.tokens for step in steps for work in step.work if work.is_prefill) == sum(prompts) - sum(cached)


def test_a_second_turn_computes_only_what_is_new(llm):
    messages = TASKS["burst"].messages("Is there a day pass?")
    first = llm.chat(messages, max_tokens=8, temperature=0, cache_salt="turns")
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And a yearly one?"}]
    second = llm.chat(messages, max_tokens=1, cache_salt="turns")
    assert second.usage.cached_tokens >= first.usage.prompt_tokens


def test_the_kernels_take_every_matmul_and_attention_node(llm):
    if not build.runnable_builds():
        pytest.skip("this machine cannot run them")
    executor = llm.runtime.engine._stepper.runner.context.executor
    before = {kind: count.taken for kind, count in executor.counts().items()}
    _, steps = run(llm, "json")
    counts = executor.counts()
    assert [str(kind) for kind, count in counts.items() if count.declined] == []
    taken = sum(count.taken - before.get(kind, 0) for kind, count in counts.items() if "row" not in str(kind))
    # A layer has seven matmuls and one attention, and the output head is one matmul more.
    assert taken == len(steps) * (8 * llm.model.n_layer + 1)
