"""`score`, and `echo` with logprobs: both compute a common prefix once, and give the logprobs of an uncached run."""

import asyncio
from contextlib import contextmanager

import numpy as np
import pytest

from llamasrv.errors import ContextOverflowError, RequestError
from tests.support.tiny_runs import open_llm, words

SHOTS = "".join(f"text number {name} is about that very thing and has the label {name}\n" for name in "abc")
PROMPTS = [f"{SHOTS}{text} has the label" for text in ("one", "the second", "three", "a fourth", "five")]
LABELS = [" yes", " no", " maybe not"]
ECHO = {"echo": True, "logprobs": 2, "max_tokens": 1, "temperature": 0}


@contextmanager
def counting(llm):
    """Give a function that returns how many tokens were computed meanwhile."""
    steps = []
    with llm.runtime.engine.observed(steps.append):
        yield lambda: sum(work.tokens for step in steps for work in step.work)


def uncached(llm, tokens, start):
    """Return the logprobs of `tokens[start:]`, one token at a time."""
    with llm.model.context(n_ctx=1024, n_threads=1) as context:
        slot, found = context.slot(), []
        logits = slot.eval(tokens[:start])
        for token in tokens[start:]:
            found.append(logits[token] - np.logaddexp.reduce(logits))
            logits = slot.eval([token])
    return found


@pytest.mark.parametrize("kind", ["attention", "window", "qwen35"])
def test_texts_by_labels_compute_what_they_share_once(tiny, kind):
    with open_llm(tiny(kind), device="none") as llm:
        with counting(llm) as computed:
            scored = llm.score(PROMPTS, LABELS)
        encode = llm.model.vocab.encode
        for prompt, scores in zip(PROMPTS, scored, strict=True):
            for label, score in zip(LABELS, scores, strict=True):
                expected = uncached(llm, encode(prompt + label), len(encode(prompt)))
                assert [entry.logprob for entry in score.logprobs] == pytest.approx(expected, abs=0.01)
                assert score.logprob == pytest.approx(sum(expected), abs=0.05)
        # Each label also computes the prompt's last token, for its logits.
        own = sum(len(prompt) - len(SHOTS) + sum(len(label) + 1 for label in LABELS) for prompt in PROMPTS)
        assert computed() <= len(encode(SHOTS)) + own * (1 if kind == "attention" else 2)


def test_a_real_model_prefers_the_right_answer_after_text_and_after_messages(llm):
    cities = ["Paris", "Berlin", "Tokyo"]
    spaced, trailing = (
        llm.score("The capital of France is", [f" {city}" for city in cities]),
        llm.score("The capital of France is ", cities),
    )
    assert [score.logprob for score in trailing] == pytest.approx([score.logprob for score in spaced], abs=0.3)
    assert max(spaced, key=lambda score: score.logprob) is spaced[0]
    chats = [[{"role": "user", "content": f"What is the capital of {land}?"}] for land in ("France", "Japan")]
    replies = [f"The capital is {city}." for city in cities]
    for scored in llm.score(chats, replies), asyncio.run(llm.aio.score(chats, replies)):
        assert [int(np.argmax([score.logprob for score in scores])) for scores in scored] == [0, 2]
    [score] = llm.score(chats[0], ["<|im_end|>"], logprobs=3, system="Be brief.")
    assert (len(score.logprobs) > 1, len(score.logprobs[0].top)) == (True, 3)
    plain, shuffled = llm.score("", ["The sky is blue today.", "Blue today is the sky."])
    assert plain.logprob > shuffled.logprob


@pytest.mark.parametrize(
    ("prompt", "continuations", "options", "message"),
    [
        ("a", "b", {}, "list of 1 to"),
        ("a", [], {}, "list of 1 to"),
        ("a", ["b", ""], {}, "none empty"),
        (5, ["b"], {}, "takes text"),
        ("a", ["b"], {"temperature": 0}, "takes only"),
        ("a", ["b"], {"system": "c"}, "system"),
    ],
)
def test_bad_input_is_named(tiny, prompt, continuations, options, message):
    with open_llm(tiny()) as llm:
        with pytest.raises(RequestError, match=message):
            llm.score(prompt, continuations, **options)
        with pytest.raises(ContextOverflowError):
            llm.score("a", ["b" * 3000])
        assert llm.score([], ["b"]) == []


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("kind", ["attention", "window", "qwen35"])
def test_echo_reuses_the_logprobs_and_the_cells_of_a_common_prefix(tiny, kind, together):
    prompts = [words(1, 300) + words(seed, 10) for seed in range(2, 8)]
    with open_llm(tiny(kind), device="none") as llm:
        with counting(llm) as computed:
            choices = (
                llm.complete(prompts, **ECHO).choices if together else [llm.complete(one, **ECHO) for one in prompts]
            )
        for prompt, choice in zip(prompts, choices, strict=True):
            assert [entry.token for entry in choice.logprobs[:-1]] == prompt
            assert [entry.logprob for entry in choice.logprobs[1:-1]] == pytest.approx(
                uncached(llm, prompt, 1), abs=0.01
            )
        assert computed() <= 300 * (1 if kind == "attention" else 2) + 6 * 11


def test_echo_reuses_nothing_of_another_salt_or_number_of_alternatives(tiny):
    with open_llm(tiny()) as llm:
        llm.complete(words(1, 100), **ECHO)
        for more in ({"cache_salt": "x"}, {"logprobs": 3}, {"cache_prompt": False}):
            assert llm.complete(words(1, 100), **ECHO | more).usage.cached_tokens == 0
        assert llm.complete(words(1, 100), **ECHO).usage.cached_tokens == 99


@pytest.mark.usefixtures("our_kernels")
@pytest.mark.parametrize("own_kernels", [True, False])
def test_a_seeded_echo_reuses_only_what_is_exact(tiny, own_kernels):
    first, second = (words(1, 300) + words(seed, 10) for seed in (2, 3))
    with open_llm(tiny(), device="none", own_kernels=own_kernels) as llm:
        cold = llm.complete(second, **ECHO, seed=1, cache_salt="cold")
        llm.complete([words(4, 77), first], **ECHO)
        results = [llm.complete(prompt, **ECHO, seed=1) for prompt in (first, second)]
    assert [result.usage.cached_tokens for result in results] == [0, 299 * own_kernels]
    assert results[1].logprobs == cold.logprobs
