"""Runs tiny models, and compares a reply with one that no cache or batch took part in."""

import random

import numpy as np
import pytest

from llamasrv import LLM, native
from tests.support.tiny_models import has_gpu

# In logprob. The cache holds half-precision floats, and a wrong state is off by a hundred times as much.
TOLERANCE = 0.01
# A GPU also multiplies in half precision, and differently for each shape of batch.
GPU_TOLERANCE = 0.1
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
    tolerance = GPU_TOLERANCE if has_gpu() else TOLERANCE
    assert [entry.logprob for entry in choice.logprobs] == pytest.approx(expected, abs=tolerance)


def assert_same_tokens(path, prompt, found, expected):
    """Two greedy replies are equal. On a GPU they may part, at two tokens that the CPU finds about as likely."""
    if not has_gpu() or found == expected:
        assert found == expected
        return
    at = next(index for index, (a, b) in enumerate(zip(found, expected, strict=False)) if a != b)
    with native.Model(path, device="none") as model, model.context(n_ctx=len(prompt) + at + 2) as context:
        logits = context.slot().eval([*prompt, *expected[:at]])
    assert logits[found[at]] == pytest.approx(logits[expected[at]], abs=GPU_TOLERANCE)


def open_llm(path, **options):
    return LLM(path, **{"n_ctx": 2048, "n_batch": 64, "n_threads": 1, "draft": "none", **options})
