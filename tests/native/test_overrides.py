"""`override_kv` and the RoPE options reach llama.cpp, and all that is derived from a model's metadata."""

import numpy as np
import pytest

from llamasrv import LLM, native
from llamasrv._options import checked
from llamasrv.errors import ModelError, RequestError
from llamasrv.native.weights import ModelOptions
from tests.support.plans import context_size, planned
from tests.support.tiny_models import write_tiny_model

TOKENS = list(range(3, 60))
YARN = {"rope_scaling": "yarn", "rope_freq_scale": 0.25}


def logits(path, override_kv=None, **options):
    with native.Model(path, override_kv=override_kv) as model, model.context(n_ctx=64, n_threads=1, **options) as ctx:
        batch = native.Batch(ctx)
        batch.add(TOKENS, seq=0, position=0, outputs=1)
        ctx.decode(batch)
        return ctx.logits()


@pytest.mark.parametrize(
    "given",
    [
        "a.b=int:4, a.c=float:0.5,d=bool:True,e=str:x, y",
        ["a.b=int:4", "a.c=float:.5", "d=bool:true", "e=str:x, y"],
        {"a.b": 4, "a.c": 0.5, "d": True, "e": "x, y"},
        {"a": {"b": "int:4", "c": 0.5}, "d": True, "e": "str:x, y"},
    ],
)
def test_every_spelling_gives_the_same_overrides(given):
    options = checked(ModelOptions, {"override_kv": given})
    assert options["override_kv"] == {"a.b": "int:4", "a.c": "float:0.5", "d": "bool:true", "e": "str:x, y"}
    assert checked(ModelOptions, options) == options


@pytest.mark.parametrize(
    "given",
    ["a=4", "a", "a=int:x", "a=bool:1", "=int:1", "a=float:nan", {"a": 2**63}, {"a": [1]}, {"a": "é" * 64}, 4],
)
def test_a_malformed_override_is_refused(given):
    with pytest.raises(RequestError, match="override_kv"):
        checked(ModelOptions, {"override_kv": given})


def test_an_override_acts_as_if_the_file_had_it(tiny, tmp_path):
    changed = {"llama.rope.freq_base": 50.0}
    stored = logits(write_tiny_model(tmp_path / "stored.gguf", metadata=changed))
    assert np.array_equal(logits(tiny(), changed), stored)
    assert np.abs(logits(tiny()) - stored).max() > 0.01


def test_overrides_reach_the_metadata_and_the_defaults_that_follow_from_it(tiny):
    changed = {"llama.context_length": 300, "tokenizer.ggml.add_bos_token": False, "general.sampling.top_k": 1}
    with LLM(tiny(), override_kv=changed, n_threads=1) as llm:
        assert (llm.n_ctx, llm.model.metadata["llama.context_length"], llm.model.vocab.adds_bos) == (300, "300", False)
        assert llm.complete("a", max_tokens=8).tokens == llm.complete("a", max_tokens=8, temperature=0).tokens


def test_overrides_reach_the_memory_estimate(tiny):
    def size(window):
        return context_size(tiny("window"), 1, override_kv={"gemma3.attention.sliding_window": f"int:{window}"}).cache(
            8192
        )

    # Two of its layers have the window, and a cell of each takes 256 bytes.
    assert size(2048) - size(1024) == pytest.approx(1024 * 2 * 256, rel=0.02)


def test_an_override_that_llama_cpp_would_skip_is_reported(tiny, caplog):
    with pytest.raises(ModelError, match=r"llama\.rope\.freq_base the type int, and it must be float"):
        native.Model(tiny(), override_kv={"llama.rope.freq_base": 50})
    with pytest.raises(ModelError, match="override_kv may be the cause"):
        native.Model(tiny(), override_kv={"llama.block_count": 9})
    native.Model(tiny(), override_kv={"lama.context_length": 9, "llama.rope.freq_base": 50.0}).close()
    assert [message for message in caplog.messages if "no effect" in message] == [
        "override_kv has no effect on lama.context_length: this model reads no single value of that name."
    ]


def test_yarn_options_act_as_if_the_file_had_them(tiny, tmp_path, caplog):
    scaling = {"type": "yarn", "factor": 4.0}
    path = write_tiny_model(tmp_path / "y.gguf", metadata={f"llama.rope.scaling.{k}": v for k, v in scaling.items()})
    yarn = logits(tiny(), **YARN)
    assert np.array_equal(logits(path), yarn)
    assert np.array_equal(logits(path, rope_scaling="none"), logits(tiny()))
    changes = [{"rope_scaling": "linear"}, {"yarn_orig_ctx": 64}, {"yarn_beta_fast": 300}, {"yarn_beta_slow": 20}]
    changes += [{"yarn_ext_factor": 0.5}, {"yarn_ext_factor": 0, "yarn_attn_factor": 2}]
    assert len({yarn.tobytes(), *(logits(tiny(), **YARN | change).tobytes() for change in changes)}) == 7
    assert "no effect" not in caplog.text


@pytest.mark.parametrize(
    ("others", "name"),
    [(YARN, "yarn_attn_factor"), ({}, "yarn_beta_fast"), ({"rope_scaling": "none"}, "rope_freq_scale")],
)
def test_a_rope_option_that_has_no_effect_is_reported(tiny, caplog, others, name):
    assert np.array_equal(logits(tiny(), **others, **{name: 3}), logits(tiny(), **others))
    assert caplog.text.count(f"{name} has no effect") == 1


def test_yarn_extends_the_default_context(tiny):
    assert planned(tiny(), **YARN).layout.n_ctx == 4 * 2048
    assert planned(tiny(), **YARN, yarn_orig_ctx=1024).layout.n_ctx == 4096
    assert planned(tiny(), rope_freq_scale=0.25).layout.n_ctx == 2048


@pytest.mark.parametrize(
    ("override_kv", "options"), [({"llama.rope.freq_base": 50.0}, {}), ({}, {"rope_scaling": "yarn"})]
)
def test_a_state_saved_under_other_settings_is_computed_again(tiny, override_kv, options):
    def identity(override_kv, **options):
        with native.Model(tiny(), override_kv=override_kv) as model, model.context(n_ctx=8, **options) as context:
            return context._identity()

    assert identity({}) == identity({}) != identity(override_kv, **options)
