"""Runs tiny models, and compares a reply with one that no cache or batch took part in."""

import random

import numpy as np
import pytest

from llamasrv import LLM, native

# In logprob. The cache holds half-precision floats, and a wrong state is off by a hundred times as much.
TOLERANCE = 0.01
GREEDY = {"max_tokens": 24, "temperature": 0, "logprobs": 0, "ignore_eos": True}


def words(seed, count):
    return random.Random(seed).choices(range(3, 280), k=count)


def assert_as_uncached(path, prompt, choice):
    with native.Model(path) as model, model.context(n_ctx=max(2048, len(prompt) + 256), n_threads=1) as context:
        slot, expected = context.slot(), []
        logits = slot.eval(prompt)
        for token in choice.tokens:
            expected.append(logits[token] - np.log(np.exp(logits).sum()))
            logits = slot.eval([token])
    assert len(expected) == GREEDY["max_tokens"]
    assert [entry.logprob for entry in choice.logprobs] == pytest.approx(expected, abs=TOLERANCE)


def open_llm(path, **options):
    return LLM(path, **{"n_ctx": 2048, "n_batch": 64, "n_threads": 1, "draft": "none", **options})
