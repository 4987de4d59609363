"""A dry run gives the sizes that llama.cpp then allocates."""

import logging
import re

import pytest

from llamasrv import LLM, native
from llamasrv.errors import ModelError
from llamasrv.native import header
from tests.support import tiny_heads
from tests.support.plans import context_size

MIB = 2**20


def allocated(log, buffers):
    return sum(map(float, re.findall(rf"(?:{buffers}) buffer size = +([\d.]+) MiB", log))) * MIB


def test_the_estimate_is_what_llama_cpp_stores(model):
    with model.context(n_ctx=256) as context, context.slot() as slot:
        slot.eval([5] * 20)
        assert len(slot.save()) / 20 == pytest.approx(context_size(model.path).cache(256) / 256, rel=0.01)


@pytest.mark.parametrize("kind", ["attention", "moe", "window", "recurrent", "lfm2", "qwen35", "uneven"])
@pytest.mark.parametrize(
    ("n_ctx", "n_seq", "options"),
    [(300, 4, {}), (8192, 64, {"type_k": "q8_0", "type_v": "q4_0", "n_batch": 64}), (2048, 16, {"flash_attn": False})],
)
def test_the_estimate_is_what_llama_cpp_allocates(tiny, caplog, kind, n_ctx, n_seq, options):
    with native.Model(tiny(kind)) as model, caplog.at_level(logging.DEBUG, "llamasrv.native"):
        model.context(n_ctx=n_ctx, n_seq=n_seq, n_threads=1, **options).close()
    assert allocated(caplog.text, "KV|RS") > 0
    size = context_size(tiny(kind), n_seq, **options)
    assert size.cache(n_ctx) == pytest.approx(allocated(caplog.text, "KV|RS"), rel=0.05)


@pytest.mark.parametrize("options", [{}, {"n_batch": 4096}, {"flash_attn": False}, {"n_ctx": 100_000}], ids=str)
def test_a_plan_has_all_the_buffers_of_a_model_and_its_mtp_layers(tmp_path, caplog, options):
    with (
        caplog.at_level(logging.DEBUG, "llamasrv.native"),
        LLM(
            tiny_heads.write_mtp(tmp_path / "m.gguf"), **{"n_ctx": 8192, "n_threads": 1, "device": "none"} | options
        ) as llm,
    ):
        uses = llm.runtime.plan.uses
    contexts = caplog.text.split("llama_context: constructing")
    buffers = [float(re.search(r"compute buffer size = +([\d.]+)", log)[1]) * MIB for log in contexts[1:]]
    planned = sum(
        use.n_bytes for use in uses if use.what in ("KV cache", "recurrent state", "compute buffers", "mtp: context")
    )
    assert len(buffers) == 2
    assert planned == pytest.approx(allocated(caplog.text, "KV|RS") + sum(buffers), rel=0.05)


@pytest.mark.slow
def test_gemma_4_grows_only_by_its_layers_of_full_attention(upstream):
    cache = context_size(upstream / "models" / "ggml-vocab-gemma-4.gguf").cache
    assert (cache(2**17) - cache(2**16)) / 2**16 == 20_480
    # 25 layers keep a window of 1024 tokens for each of 4 sequences, and a batch.
    assert cache(2**16) - 2**16 * 20_480 == 25 * 8192 * (4 * 1024 + 512)


def test_an_encoder_decoder_model_is_refused_by_name(tiny):
    with pytest.raises(ModelError, match="encoder-decoder model"):
        LLM(tiny("encoder-decoder"))


def test_a_model_that_does_not_load_without_its_tokenizer_is_measured_with_it(tiny, monkeypatch):
    contents = header.read_contents(path := tiny(seed=7))
    monkeypatch.setattr(header, "read_contents", lambda _: contents._replace(n_vocab=7))
    assert context_size(path).cache(256) == 256 * 1024


def test_each_layer_brings_its_own_kind_of_memory_to_its_device(tiny):
    def on_device(n_ctx, shares):
        return sum(part.size(n_ctx) * part.fraction(shares) for part in context_size(tiny("qwen35")).parts)

    assert on_device(4096, [0, 1, 0, 0]) == 4096 * 256
    assert on_device(4096, [1, 0, 0, 0]) == on_device(256, [1, 0, 0, 0]) > 0
