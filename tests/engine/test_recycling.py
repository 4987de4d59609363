"""Token recycling: its table, whose text it may draft from, and how the shared table is filled and kept."""

import threading
from array import array

import numpy as np
import pytest

from llamasrv import LLM, native
from llamasrv.api import table_filling
from llamasrv.engine import table_filler
from llamasrv.engine.spec.table_file import TableFile
from llamasrv.errors import RequestError
from llamasrv.native.devices.activity import Activity
from llamasrv.native.speculative.recycling import Predictor, Table
from tests.engine.drafting import make_drafts_free
from tests.engine.test_memory_kinds import words
from tests.servers import eventually

GREEDY = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}


@pytest.fixture(autouse=True)
def own_cache(tiny, tmp_path, monkeypatch):
    LLM(tiny(), n_threads=1).close()  # Loads the compiled libraries from the usual cache.
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(table_filler, "MAX_TOKENS", 3000)


@pytest.fixture
def idle_machine(monkeypatch):
    monkeypatch.setattr(table_filler, "IDLE_SECONDS", 0.02)
    monkeypatch.setattr(Activity, "is_busy", lambda _: False)
    monkeypatch.setattr(Activity, "is_on_battery", lambda _: False)
    monkeypatch.setattr("llamasrv.native.internals.has_own_matmul", lambda _: True)


def progress(llm):
    return llm._engine._stepper.speculation.proposers[-1].progress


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
            return predictor.predict(table, None, array("i", tokens), 4, 0)

        learn([7], {20: 0.9, 21: 0.1})
        learn([7], {20: 0.5, 22: 0.5})
        # The mean, weighted by a count of 2 against 1.5 for the shorter context.
        assert predict(7) == [(20, pytest.approx(0.7 * 2 / 3.5, abs=1e-3))]
        learn([5, 6, 7], {30: 1})
        learn([30], {31: 1})
        assert [token for token, _ in predict(5, 6, 7)] == [30, 31]
        assert [token for token, _ in predict(4, 4, 7)] == [20]
        assert predict(99) == []
        for token in range(100, 280):
            learn([token], {40: 1})
        assert predict(7)[0][0] == 20, "a context that was seen often outlasts those seen once"


def test_earlier_candidates_are_drafted_but_not_across_salts_nor_for_a_seed(tiny):
    with LLM(tiny(), n_threads=1, draft="recycle") as llm:
        make_drafts_free(llm)
        first, again, apart = (llm.complete(words(1, 9), **GREEDY, cache_salt=salt) for salt in "aab")
        seeded = llm.complete(words(1, 9), **GREEDY, cache_salt="a", seed=1)
    assert first.tokens == again.tokens == apart.tokens == seeded.tokens
    assert again.timings.accepted > 25 > 2 * apart.timings.accepted
    assert not seeded.timings.drafted


def test_a_filled_table_is_kept_and_holds_nothing_of_users(tiny):
    def accepted(**options):
        with LLM(tiny(), n_threads=1, draft="recycle", **options) as llm:
            result = make_drafts_free(llm).batch([f"Question {n}" for n in range(6)], **GREEDY)
            return sum(one.timings.accepted for one in result), TableFile(llm.model).path, progress(llm).tokens

    _, path, n_tokens = accepted()
    assert (path.exists(), n_tokens) == (False, 0)
    accepted(fill_table="now", defaults={"system_prompt": "A secret"})
    saved = path.read_bytes()
    assert accepted(fill_table="now")[2] == accepted()[2] >= 3000
    assert path.read_bytes() == saved
    with LLM(tiny(), n_threads=1, draft="recycle") as llm:
        assert make_drafts_free(llm).chat("Hello", max_tokens=4, temperature=0).timings.drafted
    for damaged in (b"", saved[: len(saved) // 2], saved[:9000] + b"\xff" * 64 + saved[9064:]):
        path.write_bytes(damaged)
        assert accepted()[2] == 0


def test_an_idle_engine_fills_the_table_and_leaves_no_trace(tiny, idle_machine):
    steps, prompt = [], words(1, 600)
    with LLM(tiny(), n_threads=1, fill_table="idle") as llm, llm._engine.observed(steps.append):
        first = llm.complete(prompt, **GREEDY)
        used = llm._engine.stats().kv_used
        eventually(lambda: progress(llm).tokens >= 3000)
        llm._engine.wait_for_step()
        assert (llm._engine.stats().kv_used, len(steps)) == (used, first.timings.passes)
        again = llm.complete(prompt, **GREEDY)
    assert (again.tokens, again.usage.cached_tokens) == (first.tokens, 599)


def test_a_request_interrupts_the_filling(tiny, idle_machine, monkeypatch):
    monkeypatch.setattr(table_filler, "MAX_TOKENS", 2**40)
    steps = []
    with LLM(tiny(), n_threads=1, fill_table="idle") as llm, llm._engine.observed(steps.append):
        eventually(lambda: progress(llm).tokens > 200)
        assert llm._engine.stats().running == 0
        llm.complete(words(1, 9), **GREEDY)
        before = progress(llm).tokens
        eventually(lambda: progress(llm).tokens > before)
    assert {len(step.work) for step in steps} == {1}


@pytest.mark.parametrize("reason", ["is_busy", "is_on_battery"])
def test_a_machine_with_other_concerns_is_left_alone(tiny, idle_machine, monkeypatch, reason):
    asked = threading.Semaphore(0)
    monkeypatch.setattr(Activity, reason, lambda _: asked.release() or True)
    with LLM(tiny(), n_threads=1, fill_table="idle") as llm:
        assert all(asked.acquire(timeout=10) for _ in range(3))
        assert progress(llm).tokens == 0


def test_filling_now_needs_the_table_in_use(tiny):
    with pytest.raises(RequestError, match="draft does not include recycle"):
        LLM(tiny(), draft="ngram", fill_table="now")


def test_no_prompt_comes_twice_before_all_have_come():
    forms, topics = table_filling._lists()
    assert len(set(map(table_filling.prompt, range(len(forms) * len(topics))))) == len(forms) * len(topics)
