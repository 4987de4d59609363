"""Whatever route a sequence takes through the cache, it gets the logits of an uncached run."""

import pytest

from llamasrv import LLM, native
from llamasrv.errors import ModelError
from tests.engine.drafting import draft_from
from tests.support.tiny_runs import GREEDY, TOLERANCE, assert_as_uncached, open_llm, words


def test_a_second_turn_reuses_the_first(path):
    with open_llm(path) as llm:
        first = words(1, 400)
        second = first + llm.complete(first, **GREEDY).tokens + words(2, 30)
        result = llm.complete(second, **GREEDY)
    assert result.usage.cached_tokens == 400 + 23
    assert_as_uncached(path, second, result)


def test_a_turn_that_rewrites_the_last_reply_goes_back_to_a_checkpoint(path):
    with open_llm(path) as llm:
        first = words(1, 400)
        llm.complete(first, **GREEDY | {"max_tokens": 700})
        second = first[:-3] + words(2, 30)
        result = llm.complete(second, **GREEDY)
    assert result.usage.cached_tokens >= 400 - 8
    assert_as_uncached(path, second, result)


def test_without_room_for_checkpoints_it_recomputes(path):
    with open_llm(path, cache_ram=0) as llm:
        llm.complete(words(1, 900), **GREEDY)
        second = words(1, 900)[:100] + words(2, 30)
        result = llm.complete(second, **GREEDY)
    assert result.usage.cached_tokens in (0, 100)
    assert_as_uncached(path, second, result)


def test_prompts_that_arrive_together_share_their_prefix(path):
    prompts = [words(1, 300) + words(seed, 5 + seed) for seed in range(2, 8)]
    with open_llm(path) as llm:
        result = llm.complete(prompts, **GREEDY)
    assert result.usage.cached_tokens >= 5 * 300
    for prompt, choice in zip(prompts, result.choices, strict=True):
        assert_as_uncached(path, prompt, choice)


@pytest.mark.parametrize("cache_ram", [0, 64])
def test_preempted_sequences_resume(path, cache_ram):
    prompts = [words(seed, 108) for seed in range(3)]
    with open_llm(path, n_ctx=256, cache_ram=cache_ram) as llm:
        result = llm.complete(prompts, **GREEDY)
        assert llm._engine._stepper.scheduler.preemptions
    for prompt, choice in zip(prompts, result.choices, strict=True):
        assert_as_uncached(path, prompt, choice)


def test_an_evicted_conversation_comes_back_from_the_host_cache(path):
    with open_llm(path, n_ctx=512) as llm:
        first = words(1, 400)
        llm.complete(first, **GREEDY)
        llm.complete(words(2, 450), **GREEDY)
        second = first[:-3] + words(3, 20)
        result = llm.complete(second, **GREEDY)
    assert result.usage.cached_tokens >= 400 - 8
    assert_as_uncached(path, second, result)


def test_drafts_that_are_partly_wrong(path):
    prompt = words(1, 350)
    with open_llm(path) as llm:
        plain = llm.complete(prompt, **GREEDY)
        result = draft_from(llm, plain.tokens).complete(prompt, **GREEDY)
    assert 0 < result.timings.accepted < result.timings.drafted
    assert result.timings.passes < plain.timings.passes
    assert result.tokens == plain.tokens
    assert_as_uncached(path, prompt, result)


def test_a_slot_goes_back_by_recomputing(path):
    with native.Model(path) as model, model.context(n_batch=64, n_threads=1) as context:
        slot, cold = context.slot(), context.slot()
        slot.eval(words(1, 900))
        slot.truncate(50)
        assert slot.eval([7]) == pytest.approx(cold.eval([*words(1, 50), 7]), abs=TOLERANCE)


def test_forks_may_fill_the_whole_cache(path):
    with native.Model(path) as model, model.context(n_ctx=4096, n_batch=64, n_threads=1) as context:
        slot = context.slot()
        slot.eval(words(0, 400))
        for seed in range(1, 9):
            with slot.fork() as other, slot.fork() as third:
                other.eval(words(seed, 200))
                third.eval(words(seed + 10, 200))
                expected = slot.eval(words(seed, 201))
                assert other.eval(words(seed, 201)[-1:]) == pytest.approx(expected, abs=TOLERANCE)


def test_an_encoder_decoder_model_is_refused_by_name(tiny):
    with pytest.raises(ModelError, match="encoder-decoder model"):
        LLM(tiny("encoder-decoder"))
