import logging

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv import LLM, native
from llamasrv.native.sampling import parallel_sampler
from llamasrv.native.sampling.options import BANNED_BIAS
from llamasrv.native.sampling.parallel_sampler import NO_CHOICE, ParallelSampler
from llamasrv.native.sampling.sampler import MAX_PARALLEL_SHORTLIST, BatchSampler
from tests.native.logits import rows

N_ROWS = 12
choices = {
    "temperature": [0, 0.7, 1.5],
    "top_k": [1, 5, 40, MAX_PARALLEL_SHORTLIST - 64],
    "top_p": [0.5, 1],
    "min_p": [0, 0.2],
    "typical_p": [0.8],
    "repeat_penalty": [3],
    "frequency_penalty": [2],
    "xtc_probability": [0.5],
    "logit_bias": [{3: 9, 4: BANNED_BIAS}, dict.fromkeys(range(16), 6), dict.fromkeys(range(100), 5)],
}
options = st.fixed_dictionaries(
    {"seed": st.integers(0, 99)}, optional={k: st.sampled_from(v) for k, v in choices.items()}
)


@pytest.fixture(scope="module", params=[1, 3], ids="{} threads".format)
def context(request, model):
    with model.context(n_ctx=32, n_threads=request.param) as context:
        batch = native.Batch(context)
        batch.add([5] * N_ROWS, seq=0, position=0, outputs=N_ROWS)
        context.decode(batch)
        yield context


def sample(context, logits, sequences):
    """`sequences` are pairs of a sampler and a draft, which take the rows of `logits` in order."""
    together, index = ParallelSampler.of(context), 0
    for row, values in enumerate(logits):
        context.logits(row, copy=False)[:] = values
    for sampler, draft in sequences:
        together.add(sampler.address, index, draft)
        index += 1 + len(draft)
    return together.sample().tolist()


@settings(max_examples=15)
@given(st.lists(options, min_size=N_ROWS, max_size=N_ROWS), st.integers(0, 9))
def test_each_row_gets_the_token_that_its_own_sampler_draws_alone(context, all_options, seed):
    vocab = context.model.vocab
    ours, alone = ([kind(vocab, **given) for given in all_options] for kind in (BatchSampler, native.Sampler))
    for step in range(3):
        logits = np.roll(rows(seed, vocab.size), step, axis=0)
        expected = [sampler.sample(row) for sampler, row in zip(alone, logits, strict=True)]
        assert sample(context, logits, [(sampler, []) for sampler in ours]) == expected


@settings(max_examples=15)
@given(options, st.integers(0, N_ROWS - 2))
def test_nothing_is_drawn_after_a_draft_token_that_was_wrong(context, given, wrong):
    vocab = context.model.vocab
    logits, ours, alone = rows(0, vocab.size), BatchSampler(vocab, **given), native.Sampler(vocab, **given)
    expected = [alone.sample(row) for row in logits[: wrong + 1]]
    draft = [*expected[:-1], expected[-1] + 1, *[0] * N_ROWS][: N_ROWS - 1]
    assert sample(context, logits, [(ours, draft)])[: wrong + 1] == expected
    assert [ours.sample(row) for row in logits] == [alone.sample(row) for row in logits]


@pytest.mark.parametrize("temperature", [0, 1])
def test_any_token_can_win_and_a_row_with_no_choice_fails_alone(context, temperature):
    size = context.model.vocab.size
    logits = np.full((8, size), -np.inf, np.float32)
    logits[[0, 1, 2, 3], [0, 63, 64, size - 1]] = 1
    logits[4:7] = 0
    logits[4, size // 2], logits[5, size - 1], logits[6, 5] = np.nan, np.inf, 50
    samplers = [(BatchSampler(context.model.vocab, temperature=temperature), []) for _ in logits]
    assert sample(context, logits, samplers) == [0, 63, 64, size - 1, NO_CHOICE, NO_CHOICE, 5, NO_CHOICE]


@pytest.mark.parametrize("slow", [{"top_k": 0}, {"top_k": 5000}, {"dry_multiplier": 1}, {"mirostat": 2}])
def test_settings_that_may_be_slow_are_left_to_be_timed(model, slow):
    assert not BatchSampler(model.vocab, **slow).fresh(0).address


def test_without_a_compiler_the_replies_are_the_same(tiny, monkeypatch, tmp_path, caplog):
    def replies():
        with LLM(tiny(), n_ctx=512, own_kernels=False) as llm:
            result = llm.complete([5, 6, 7], n=4, seed=1, max_tokens=30, repeat_penalty=1.5)
            return [choice.tokens for choice in result.choices], llm.runtime.engine._stepper.runner._sampler

    expected, sampler = replies()
    assert sampler
    assert len(set(map(tuple, expected))) == 4
    monkeypatch.setattr(parallel_sampler, "_library", parallel_sampler._library.__wrapped__)
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(tmp_path))
    with caplog.at_level(logging.WARNING):
        assert replies() == (expected, None)
    assert "one sequence at a time" in caplog.text


@pytest.mark.usefixtures("our_kernels")
@pytest.mark.parametrize(("own_kernels", "expected"), [(True, [1, 1, 3, 16]), (False, [1, 1, 1, 1])])
def test_beside_a_gpu_only_threads_with_enough_rows_are_woken(model, monkeypatch, own_kernels, expected):
    with model.context(n_ctx=32, n_threads=16, own_kernels=own_kernels) as context:
        monkeypatch.setattr(model, "is_wholly_on_gpus", True)
        together = ParallelSampler.of(context)
        assert [together.threads_for(count, 4 * count) for count in (1, 8, 32, 256)] == expected
