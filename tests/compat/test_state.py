import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from llamasrv.compat import Llama
from llamasrv.errors import RequestError

PROMPT = "The quick brown fox jumps over the lazy dog. " * 2
RANDOM = {"max_tokens": 4, "temperature": 5, "min_p": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def llama(tiny):
    llama = Llama(tiny(), n_ctx=256, n_threads=1, seed=3, last_n_tokens_size=7)
    yield llama
    llama.close()


def text(reply):
    return reply["choices"][0]["text"]


def test_a_state_has_the_tokens_and_repeats_the_replies_that_followed(llama):
    tokens = llama.tokenize(PROMPT.encode())
    llama(PROMPT, **RANDOM)
    state = pickle.loads(pickle.dumps(llama.save_state()))
    assert (state.input_ids[: len(tokens)].tolist(), state.n_tokens) == (tokens, len(tokens) + 3)
    following = [text(llama("a", **RANDOM)) for _ in range(2)]
    for _ in range(2):
        llama.load_state(state)
        assert llama.save_state().input_ids.tolist() == state.input_ids.tolist()
        assert [text(llama("a", **RANDOM)) for _ in range(2)] == following
    llama.reset()
    empty = llama.save_state()
    llama.load_state(empty)
    assert empty.n_tokens == llama.save_state().n_tokens == 0


def test_another_model_computes_a_state_into_its_prefix_cache(llama, tiny):
    llama(PROMPT, max_tokens=1)
    state, other = llama.save_state(), Llama(tiny(seed=1), n_ctx=256, n_threads=1)
    other.load_state(replace(state, seed=None, seeds=None))
    assert other._backend.complete(PROMPT + "More", max_tokens=1).usage.cached_tokens == state.n_tokens
    other.close()


@pytest.mark.parametrize("foreign", [[5, 6, 7], [10**6]])
def test_a_state_of_another_vocabulary_is_tokenized_again(llama, foreign):
    llama.load_state(replace(llama.save_state(), input_ids=np.array(foreign), n_tokens=len(foreign), text="Hello"))
    assert llama.save_state().input_ids.tolist() == llama.tokenize(b"Hello")


def test_a_state_of_llama_cpp_python_loads(llama):
    llama.load_state(SimpleNamespace(input_ids=np.array([5, 6, -99]), n_tokens=2, seed=1, llama_state=b"ignored"))
    assert llama.save_state().input_ids.tolist() == [5, 6]


def test_what_is_not_a_usable_state_is_refused(llama):
    with pytest.raises(RequestError, match="upgrade llamasrv"):
        llama.load_state(replace(llama.save_state(), version=2))
    with pytest.raises(RequestError, match="what save_state returned"):
        llama.load_state(b"bytes")


def test_a_pickle_loads_the_model_again_with_its_settings(llama):
    llama.set_seed(11)
    copy = pickle.loads(pickle.dumps(llama))
    assert copy.context_params == llama.context_params == (256, 256, 256, 1, 1, False)
    assert text(copy("a", **RANDOM)) == text(llama("a", **RANDOM))
    copy.close()
    assert llama("a", max_tokens=1)["usage"]["completion_tokens"] == 1
