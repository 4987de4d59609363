"""A seeded request repeats bit for bit on an idle engine, and costs neither itself nor others their cached prefixes."""

import pytest

from llamasrv import native
from tests.engine.drafting import make_drafts_free
from tests.support.tiny_runs import open_llm, words

SEEDED = {"seed": 1, "max_tokens": 12, "logprobs": 1, "ignore_eos": True}
UNSEEDED = {"max_tokens": 12, "ignore_eos": True}


@pytest.fixture(params=["attention", "window", "wide", "recurrent", "lfm2", "qwen35"])
def path(request, tiny):
    return tiny(request.param)


def uncached(llm, prompt):
    return llm.complete(prompt, cache_salt=str(prompt[-20:]), **SEEDED).logprobs


@pytest.mark.parametrize("seed", [-1, 0xFFFFFFFF])
def test_the_seeds_that_llama_cpp_reads_as_random(tiny, seed):
    with open_llm(tiny()) as llm:
        results = [llm.complete(words(1, 40), seed=seed, **UNSEEDED) for _ in range(2)]
        assert results[0].tokens != results[1].tokens
        assert results[1].usage.cached_tokens == 39
        samplers = [native.Sampler(llm.model.vocab, seed=seed) for _ in range(2)]
        flat = [0.0] * llm.model.vocab.size
        assert len({tuple(sampler.sample(flat) for _ in range(20)) for sampler in samplers}) == 2


@pytest.mark.parametrize(("length", "cached"), [(300, 256), (268, 256), (260, 192)])
def test_it_repeats_from_its_cached_prefix_whatever_ran_between(path, length, cached):
    prompt = words(1, length)
    with open_llm(path, n_ctx=1024) as llm:
        first = llm.complete(prompt, **SEEDED)
        for between in ([], [words(2, 90), [*prompt, 5]], [words(3, 900)]):
            if between:
                llm.complete(between, **UNSEEDED)
            again = llm.complete(prompt, **SEEDED)
            assert again.logprobs == first.logprobs
            assert again.usage.cached_tokens >= cached


def test_each_turn_of_a_seeded_conversation_reuses_the_last(path):
    with open_llm(path, n_batch=512, own_kernels=False) as llm:
        first = words(1, 540)
        second = first + llm.complete(first, **SEEDED).tokens + words(2, 240)
        results = [llm.complete(prompt, **SEEDED) for prompt in (second, [*second, 7], first[:300])]
        assert [result.usage.cached_tokens for result in results] == [512, 768, 256]
        assert results[1].logprobs == uncached(llm, [*second, 7])
        assert results[2].logprobs == uncached(llm, first[:300])


def test_other_conversations_keep_their_prefixes(path):
    prompts = [words(1, 400) + words(2, 50), words(1, 400) + words(3, 50), words(4, 100)]
    with open_llm(path) as llm:
        turns = [prompt + llm.complete(prompt, **UNSEEDED).tokens + [5] for prompt in prompts]
        llm.complete(words(5, 100), **SEEDED)
        assert [len(turn) - llm.complete(turn, **UNSEEDED).usage.cached_tokens for turn in turns] == [2, 2, 2]


def test_beside_another_seeded_request_it_finds_its_prefix_in_the_host_cache(path):
    with open_llm(path) as llm:
        first = words(1, 200)
        second = first + llm.complete(first, **SEEDED).tokens
        with llm.stream_complete(words(2, 10), **SEEDED | {"max_tokens": 1500}) as other:
            events = other.events()
            next(events)
            assert llm.complete(second, **SEEDED).usage.cached_tokens >= 192


def test_it_repeats_without_room_for_checkpoints(path):
    with open_llm(path, cache_ram=0) as llm:
        first = llm.complete(words(1, 300), **SEEDED)
        llm.complete([words(2, 400), words(3, 70)], **UNSEEDED)
        assert llm.complete(words(1, 300), **SEEDED).logprobs == first.logprobs


@pytest.mark.usefixtures("our_kernels")
@pytest.mark.parametrize("kind", ["attention", "moe"])
def test_on_invariant_kernels_it_reuses_any_prefix_takes_every_draft_and_still_repeats(tiny, kind):
    first, options = words(1, 333), SEEDED | {"max_tokens": 90, "temperature": 0.1}
    with open_llm(tiny(kind), device="none", draft=f"ngram,recycle,{tiny(kind)}") as llm:
        reply = make_drafts_free(llm).complete(first, **options)
        llm.complete([words(2, 90), [*first, 5]], **UNSEEDED)
        second = first + reply.tokens + words(3, 50)
        warm = llm.complete(second, **SEEDED)
    with open_llm(tiny(kind), device="none", n_batch=100, n_threads=2) as llm:
        assert reply.logprobs == llm.complete(first, **options, cache_salt="a").logprobs
        assert warm.logprobs == llm.complete(second, **SEEDED).logprobs
    assert (reply.timings.accepted > 30, warm.usage.cached_tokens) == (True, 333 + 89)
