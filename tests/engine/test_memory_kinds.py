"""Whatever route a sequence takes through the cache, it gets the logits of an uncached run."""

import pytest

from llamasrv import LLM, native
from llamasrv.errors import ModelError
from tests.engine.cache_routes import SCENARIOS, preempted_sequences_resume
from tests.support.tiny_runs import GREEDY, TOLERANCE, assert_as_uncached, open_llm, words


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_route_through_the_cache_equals_an_uncached_run(path, scenario):
    scenario(path)


def test_preempted_sequences_resume_without_a_host_cache(path):
    preempted_sequences_resume(path, cache_ram=0)


def test_without_room_for_checkpoints_it_recomputes(path):
    with open_llm(path, cache_ram=0) as llm:
        llm.complete(words(1, 900), **GREEDY)
        second = words(1, 900)[:100] + words(2, 30)
        result = llm.complete(second, **GREEDY)
    assert result.usage.cached_tokens in (0, 100)
    assert_as_uncached(path, second, result)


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
