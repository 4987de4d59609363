import ctypes

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv import native
from llamasrv._options import checked
from llamasrv.errors import DecodeError
from llamasrv.native import raw
from llamasrv.native.sampling.options import BANNED_BIAS, SamplingOptions, recommended_sampling
from llamasrv.native.sampling.sampler import CANDIDATE, BatchSampler, _dry_stage, _stages, top_token_ids
from tests.native.logits import rows


@given(st.integers(0, 99), st.integers(1, 6000), st.integers(0, 700), st.sampled_from([0, 0.5, 0.999]))
def test_the_shortlist_holds_the_likeliest(seed, size, count, masked):
    random = np.random.default_rng(seed)
    logits = np.where(random.random(size) < masked, -np.inf, random.normal(size=size).round(1)).astype(np.float32)
    found = np.sort(logits[top_token_ids(logits, count)])[::-1]
    expected = np.sort(logits[np.isfinite(logits)])[::-1][: count or None]
    assert np.isfinite(found).all()
    assert found[: len(expected)].tolist() == expected.tolist()


choices = {
    "temperature": [0, 0.7, 1.5],
    "top_k": [0, 1, 5, 40],
    "top_p": [0.5, 1],
    "min_p": [0, 0.2],
    "typical_p": [0.8],
    "top_n_sigma": [0, 0.5, 2],
    "repeat_penalty": [0.5, 3],
    "frequency_penalty": [-2, 2],
    "repeat_last_n": [0, 4, -1],
    "dry_multiplier": [5],
    "dry_sequence_breakers": [[]],
    "xtc_probability": [0.5],
    "mirostat": [1, 2],
}


@pytest.mark.slow
@settings(max_examples=40)
@given(st.fixed_dictionaries({}, optional={k: st.sampled_from(v) for k, v in choices.items()}), st.integers(0, 9))
def test_the_shortcuts_sample_what_llama_cpp_samples_from_the_whole_vocabulary(model, options, seed):
    vocab, options = model.vocab, {**options, "seed": seed}
    ours, chain = native.Sampler(vocab, **options), raw.llama_sampler_chain_init(raw.llama_sampler_chain_params())
    fresh = BatchSampler(vocab, **options | {"seed": None}).fresh(seed)
    options = checked(SamplingOptions, options)
    for stage in _stages(vocab, options, _dry_stage(vocab, options)):
        raw.llama_sampler_chain_add(chain, stage)
    for logits in rows(seed, vocab.size):
        every = np.zeros(vocab.size, CANDIDATE)
        every["id"], every["logit"] = range(vocab.size), logits
        array = raw.llama_token_data_array(every.ctypes.data_as(ctypes.POINTER(raw.llama_token_data)), vocab.size, -1)
        raw.llama_sampler_apply(chain, array)
        raw.llama_sampler_accept(chain, expected := array.data[array.selected].id)
        assert ours.sample(logits) == fresh.sample(logits) == expected
    raw.llama_sampler_free(chain)


@pytest.mark.parametrize("n_banned", [0, 1, 20])
def test_top_n_sigma_keeps_the_logits_near_the_highest_whatever_is_banned(model, n_banned):
    row = np.resize(np.float32([-1, 1]), model.vocab.size)  # A standard deviation of 1.
    row[100:103] = 6, 5.5, 4
    banned = dict.fromkeys(range(n_banned), BANNED_BIAS)
    sampler = native.Sampler(model.vocab, top_n_sigma=1, temperature=50, top_p=1, min_p=0, seed=0, logit_bias=banned)
    assert {sampler.sample(row) for _ in range(20)} == {100, 101}
    assert sampler.sample(np.where(np.arange(row.size) == 0, row, -np.inf)) == 0


def test_no_seed_is_fresh_and_zero_is_a_seed(model):
    def draws(**options):
        sampler = native.Sampler(model.vocab, temperature=2, min_p=0, **options)
        return [sampler.sample(row) for row in rows(0, model.vocab.size)]

    assert draws() != draws()
    for seed in (0, -2, 2 * (2**32 - 1), 2**63):
        assert draws(seed=seed) == draws(seed=seed)


@pytest.mark.parametrize("temperature", [0, 1])
def test_bias_reaches_any_token_and_leaves_the_row_alone(model, temperature):
    row = rows(0, model.vocab.size)[0]
    before, worst = row.copy(), int(row.argmin())
    assert native.Sampler(model.vocab, temperature=temperature, logit_bias={worst: 100}).sample(row) == worst
    assert (row == before).all()


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 0}, {"mirostat": 2}])
@pytest.mark.parametrize("value", [-np.inf, np.inf, np.nan])
def test_a_row_with_no_choice_is_an_error(model, options, value):
    with pytest.raises(DecodeError):
        native.Sampler(model.vocab, **options).sample(np.full(model.vocab.size, value))


def test_a_models_recommended_settings_are_read():
    given = {"temp": "0.600000", "top_k": "20", "mirostat": "2", "top_p": "7", "sequence": "top_k;temp"}
    metadata = {f"general.sampling.{key}": value for key, value in given.items()}
    assert recommended_sampling(metadata) == {"temperature": 0.6, "top_k": 20, "mirostat": 2}


@pytest.mark.parametrize("rows", [1, 3])
def test_a_view_gives_the_token_that_its_copy_does(model, rows):
    with model.context(n_ctx=32) as context:
        batch = native.Batch(context)
        indices = batch.add(model.vocab.encode("Once upon a time"), seq=0, position=0, outputs=rows)
        context.decode(batch)
        views, copies = (
            [
                native.Sampler(model.vocab, seed=n).sample(context.logits(i, copy=copy))
                for i in indices
                for n in range(9)
            ]
            for copy in (False, True)
        )
    assert views == copies
    assert len(set(views)) > 1
