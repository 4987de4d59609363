"""Hybrid models take rejected draft tokens back from llama.cpp's snapshots, and their state stays right."""

import random

import pytest

from llamasrv import LLM, native
from llamasrv.native.memory import SequenceMemory
from llamasrv.native.speculative.contexts import TargetContext
from tests.engine.drafting import draft_from
from tests.support.tiny_runs import GREEDY, assert_as_uncached, open_llm, words


@pytest.fixture(params=["lfm2", "qwen35"])
def path(request, tiny):
    return tiny(request.param)


def test_a_rejected_draft_is_neither_copied_nor_computed_again(path, monkeypatch):
    prompt, steps = words(1, 12), []
    with open_llm(path, max_rollback=7) as llm:
        plain = llm.complete(prompt, **GREEDY)
        monkeypatch.setattr(SequenceMemory, "read_state", None)
        with llm.runtime.engine.observed(steps.append):
            result = draft_from(llm, plain.tokens).complete(prompt, **GREEDY, cache_salt="apart")
    assert 0 < result.timings.accepted < result.timings.drafted
    assert {step.work[0].tokens for step in steps[1:]} == {1}
    assert_as_uncached(path, prompt, result)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_sequences_that_come_and_go_keep_their_states(path, seed):
    """Prompts of many lengths arrive beside drafting streams, so that llama.cpp keeps moving their states."""
    choose = random.Random(seed)
    prompts = [words(index, choose.choice([2, 5, 9, 40, 90, 200])) for index in range(12)]
    options = {"max_rollback": choose.choice([3, 7]), "n_parallel": choose.choice([3, 5, 8]), "own_kernels": seed > 0}
    with open_llm(path, **options) as llm:
        outputs = {tuple(prompt): llm.complete(prompt, **GREEDY).tokens for prompt in prompts}
        result = draft_from(llm, outputs).complete(prompts, **GREEDY, cache_salt="apart")
    assert 0 < result.timings.accepted < result.timings.drafted
    for prompt, choice in zip(prompts, result.choices, strict=True):
        assert_as_uncached(path, prompt, choice)


def test_a_state_that_was_just_rolled_back_can_be_shared(path):
    with native.Model(path) as model, TargetContext(model, 7, n_threads=1) as context:
        sequences, batch = SequenceMemory(context), native.Batch(context)

        def decode(tokens, seq, position):
            batch.clear()
            batch.add(tokens, seq=seq, position=position)
            context.decode(batch)
            return context.logits()

        expected = decode([5, 9], 2, 0)
        decode([5, 6, 7], 1, 0)
        assert sequences.roll_back(1, 1)
        sequences.copy(1, 0)
        for seq in (0, 1):
            assert decode([9], seq, 1) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(("kind", "max_rollback"), [("window", 0), ("recurrent", 0), ("lfm2", 31), ("attention", 0)])
def test_small_states_allow_as_many_sequences_as_other_models(tiny, kind, max_rollback):
    with LLM(tiny(kind), n_threads=1, device="none") as llm:
        assert (llm.options["n_parallel"], llm.options["max_rollback"]) == (32, max_rollback)
