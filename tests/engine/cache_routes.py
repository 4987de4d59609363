"""Routes that a sequence can take through the cache. Each checks its reply against an uncached run."""

from tests.engine.drafting import draft_from
from tests.support.tiny_runs import GREEDY, assert_as_uncached, assert_same_tokens, open_llm, words


def a_second_turn_reuses_the_first(path, **options):
    with open_llm(path, **options) as llm:
        first = words(1, 400)
        second = first + llm.complete(first, **GREEDY).tokens + words(2, 30)
        result = llm.complete(second, **GREEDY)
    assert result.usage.cached_tokens == 400 + 23
    assert_as_uncached(path, second, result)


def a_turn_that_rewrites_the_last_reply_goes_back_to_a_checkpoint(path, **options):
    with open_llm(path, **options) as llm:
        first = words(1, 400)
        llm.complete(first, **GREEDY | {"max_tokens": 700})
        second = first[:-3] + words(2, 30)
        result = llm.complete(second, **GREEDY)
    assert result.usage.cached_tokens >= 400 - 8
    assert_as_uncached(path, second, result)


def prompts_that_arrive_together_share_their_prefix(path, **options):
    prompts = [words(1, 300) + words(seed, 5 + seed) for seed in range(2, 8)]
    with open_llm(path, **options) as llm:
        result = llm.complete(prompts, **GREEDY)
    assert result.usage.cached_tokens >= 5 * 300
    for prompt, choice in zip(prompts, result.choices, strict=True):
        assert_as_uncached(path, prompt, choice)


def preempted_sequences_resume(path, cache_ram=64, **options):
    prompts = [words(seed, 108) for seed in range(3)]
    with open_llm(path, n_ctx=256, cache_ram=cache_ram, **options) as llm:
        result = llm.complete(prompts, **GREEDY)
        assert llm.runtime.engine._stepper.scheduler.preemptions
    for prompt, choice in zip(prompts, result.choices, strict=True):
        assert_as_uncached(path, prompt, choice)


def an_evicted_conversation_comes_back_from_the_host_cache(path, **options):
    with open_llm(path, n_ctx=512, **options) as llm:
        first = words(1, 400)
        llm.complete(first, **GREEDY)
        llm.complete(words(2, 450), **GREEDY)
        second = first[:-3] + words(3, 20)
        result = llm.complete(second, **GREEDY)
    assert result.usage.cached_tokens >= 400 - 8
    assert_as_uncached(path, second, result)


def drafts_that_are_partly_wrong(path, **options):
    prompt = words(1, 350)
    with open_llm(path, **options) as llm:
        plain = llm.complete(prompt, **GREEDY)
        result = draft_from(llm, plain.tokens).complete(prompt, **GREEDY)
    assert 0 < result.timings.accepted < result.timings.drafted
    assert result.timings.passes < plain.timings.passes
    assert_same_tokens(path, prompt, result.tokens, plain.tokens)
    assert_as_uncached(path, prompt, result)


SCENARIOS = [
    a_second_turn_reuses_the_first,
    a_turn_that_rewrites_the_last_reply_goes_back_to_a_checkpoint,
    prompts_that_arrive_together_share_their_prefix,
    preempted_sequences_resume,
    an_evicted_conversation_comes_back_from_the_host_cache,
    drafts_that_are_partly_wrong,
]
