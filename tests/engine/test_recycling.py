"""Token recycling: its table, and whose text it may draft from."""

from array import array

import numpy as np
import pytest

from llamasrv import LLM, native
from llamasrv.native.speculative.recycling import Predictor, Table
from tests.engine.drafting import make_drafts_free
from tests.support.tiny_runs import words

GREEDY = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}


def test_a_table_averages_rows_and_prefers_the_longest_context(tiny):
    table, predictor = Table(64), Predictor()
    with native.Model(tiny()) as model, model.context(n_threads=1) as context:
        context.slot().eval([3])

        def learn(tokens, probs):
            row = context.logits(copy=False)
            row[:] = -np.inf
            row[list(probs)] = np.log(list(probs.values()))
            table.learn(array("i", tokens), len(tokens), context, 0)

        def predict(*tokens):
            return predictor.predict(table, array("i", tokens), 4, 0)

        learn([7], {20: 0.9, 21: 0.1})
        learn([7], {20: 0.5, 22: 0.5})
        # The mean, weighted by a count of 2 against 0.75 for the shorter context.
        assert predict(7) == [(20, pytest.approx(0.7 * 2 / 2.75, abs=1e-3))]
        learn([5, 6, 7], {30: 1})
        learn([30], {31: 1})
        assert [token for token, _ in predict(5, 6, 7)] == [30, 31]
        assert [token for token, _ in predict(4, 4, 7)] == [20]
        assert predict(99) == []
        for token in range(100, 280):
            learn([token], {40: 1})
        assert predict(7)[0][0] == 20, "a context that was seen often outlasts those seen once"


def test_earlier_candidates_are_drafted_but_not_across_salts_nor_for_a_seed(tiny):
    with LLM(tiny(), n_threads=1, draft="recycle", own_kernels=False) as llm:
        make_drafts_free(llm)
        first, again, apart = (llm.complete(words(1, 9), **GREEDY, cache_salt=salt) for salt in "aab")
        seeded = llm.complete(words(1, 9), **GREEDY, cache_salt="a", seed=1)
    assert first.tokens == again.tokens == apart.tokens == seeded.tokens
    assert again.timings.accepted > 25 > 2 * apart.timings.accepted
    assert not seeded.timings.drafted
