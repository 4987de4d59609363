"""Long runs of one character, on which some tokenizers would overflow the stack and crash the process."""

import pytest

from llamasrv import native
from llamasrv.errors import RequestError
from llamasrv.native.runtime.stack import MAX_RUN


@pytest.fixture(scope="module")
def vocab(upstream):
    with native.Model(upstream / "models" / "ggml-vocab-deepseek-llm.gguf", vocab_only=True) as model:
        yield model.vocab


@pytest.mark.parametrize("unit", ["a", " ", "1", "!", "\n", "中", " \t"])
def test_a_long_run_round_trips(vocab, unit):
    text = "Look: " + unit * (40_000 // len(unit)) + " there"
    assert vocab.decode(vocab.encode(text, add_special=False)) == text


def test_a_run_past_the_limit_is_refused(vocab):
    with pytest.raises(RequestError, match="in a row with no break"):
        vocab.encode("a" * (MAX_RUN + 1))
