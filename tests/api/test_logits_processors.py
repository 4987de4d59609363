import asyncio

import numpy as np
import pytest

from llamasrv import LLM, Choices
from llamasrv.errors import RequestError


@pytest.fixture(scope="module")
def small(tiny):
    with LLM(tiny(), n_ctx=512, max_tokens=12) as llm:
        yield llm


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_processor_sees_every_token_and_decides_the_next(small, temperature):
    seen = []

    def cycle(tokens, logits):
        seen.append(list(tokens))
        logits[100 + len(tokens) % 2] = np.inf
        return logits

    # The prompt repeats as the reply does, so that there are drafts.
    prompt = [100, 101] * 8
    result = small.complete(prompt, logits_processor=cycle, temperature=temperature)
    assert result.tokens == [100, 101] * 6
    assert seen == [[100, 101] * (length // 2) + [100] * (length % 2) for length in range(16, 28)]


def test_processors_run_in_order_and_under_a_grammar(small):
    a, b = (small.model.vocab.encode(letter, add_special=False)[-1] for letter in "ab")

    def prefer(token):
        return lambda _, logits: np.where(np.arange(logits.size) == token, 100, 0)

    for first, last, text in [(a, b, "b"), (b, a, "a")]:
        options = {"logits_processor": [prefer(first), prefer(last)], "output": Choices(["a", "b"]), "n": 2}
        assert [choice.text for choice in asyncio.run(small.aio.chat("Hi", **options)).choices] == [text] * 2


class OwnError(Exception):
    def __init__(self, *, code):
        super().__init__(code)


def fail(*_):
    raise OwnError(code=1)


def test_an_error_in_a_processor_reaches_its_caller_alone(small):
    neighbour = small.stream("Hi", ignore_eos=True)
    with pytest.raises(OwnError):
        small.chat("Hi", logits_processor=fail, ignore_eos=True)
    for processor, cause in [
        (lambda *_: None, "must return"),
        (lambda *_: small.chat("Hi"), "own model"),
        (1, "function"),
    ]:
        with pytest.raises(RequestError, match=cause):
            list(small.stream("Hi", logits_processor=processor))
    assert len(neighbour.result.tokens) == 12
