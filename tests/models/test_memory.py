"""Memory estimates, and the defaults that are fitted to them."""

import logging
import re

import pytest

from llamasrv import LLM, native
from llamasrv._options import checked
from llamasrv.errors import ModelError
from llamasrv.models import memory
from llamasrv.native.devices import machine
from llamasrv.native.dry_run import ModelFile
from llamasrv.server.registry.budget import Budget
from llamasrv.server.registry.specs import model_specs
from llamasrv.server.settings import ServerOptions

MIB = 2**20


def cache_size(model, **options):
    return memory.cache_size(ModelFile.of(model), options)


def test_the_estimate_is_what_llama_cpp_stores(model):
    with model.context(n_ctx=256) as context, context.slot() as slot:
        slot.eval([5] * 20)
        assert len(slot.save()) / 20 == pytest.approx(cache_size(model).at(256) / 256, rel=0.01)


@pytest.mark.parametrize("kind", ["attention", "moe", "window", "recurrent", "lfm2", "qwen35", "uneven"])
@pytest.mark.parametrize(
    ("n_ctx", "n_seq", "options"),
    [(300, 4, {}), (8192, 64, {"type_k": "q8_0", "type_v": "q4_0", "n_batch": 64}), (2048, 16, {"flash_attn": False})],
)
def test_the_estimate_is_what_llama_cpp_allocates(tiny, caplog, kind, n_ctx, n_seq, options):
    with native.Model(tiny(kind)) as model, caplog.at_level(logging.DEBUG, "llamasrv.native"):
        model.context(n_ctx=n_ctx, n_seq=n_seq, n_threads=1, **options).close()
        allocated = sum(map(float, re.findall(r"(?:KV|RS) buffer size = +([\d.]+) MiB", caplog.text))) * MIB
        assert allocated > 0
        assert cache_size(model, n_parallel=n_seq, **options).at(n_ctx) == pytest.approx(allocated, rel=0.05)


@pytest.mark.slow
def test_gemma_4_grows_only_by_its_layers_of_full_attention(upstream):
    with native.Model(upstream / "models" / "ggml-vocab-gemma-4.gguf", vocab_only=True) as model:
        cache = cache_size(model)
    assert (cache.at(2**17) - cache.at(2**16)) / 2**16 == 20_480
    # 25 layers keep a window of 1024 tokens for each of 4 sequences, and a batch.
    assert cache.at(2**16) - 2**16 * 20_480 == 25 * 8192 * (4 * 1024 + 512)


@pytest.mark.parametrize("kind", ["dream", "encoder-decoder"])
def test_kinds_without_a_usual_cache_pass_the_estimate(tiny, monkeypatch, kind):
    monkeypatch.setattr(machine, "gpus", lambda: [machine.Gpu("CUDA", "card", 8192 * MIB, 8192 * MIB)])
    assert memory.layers_that_fit(tiny(kind), None) == -1


def test_an_encoder_decoder_model_is_refused_by_name(tiny):
    with pytest.raises(ModelError, match="encoder-decoder model"):
        LLM(tiny("encoder-decoder"))


def test_a_model_that_does_not_load_without_its_tokenizer_is_measured_with_it(tiny):
    with native.Model(tiny(), vocab_only=True) as model:
        assert memory.cache_size(ModelFile.of(model)._replace(n_vocab=7), {}).at(256) == 256 * 1024


def test_each_layer_brings_its_own_kind_of_memory_to_its_device(tiny):
    with native.Model(tiny("qwen35"), vocab_only=True) as model:
        cache = cache_size(model)
    assert cache.at(4096, [0, 1, 0, 0]) == 4096 * 256
    assert cache.at(4096, [1, 0, 0, 0]) == cache.at(256, [1, 0, 0, 0]) > 0


def test_a_recurrent_model_keeps_its_whole_context_in_little_memory(tiny, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 2 * MIB)
    with native.Model(tiny("recurrent")) as model:
        assert memory.fitted_context(model, {"n_ctx": 2**26}) == 2**26
        with pytest.raises(ModelError, match="needs"):
            memory.fitted_context(model, {"n_ctx": 512, "n_parallel": 256})


def test_a_quantized_cache_lets_more_layers_fit(model_path, monkeypatch):
    monkeypatch.setattr(machine, "gpus", lambda: [machine.Gpu("CUDA", "card", (1024 + 115) * MIB, 8192 * MIB)])
    assert memory.layers_that_fit(model_path, None, {"type_k": "q4_0", "type_v": "q4_0"}) == 20


@pytest.mark.parametrize("kind", ["window", "lfm2"])
def test_the_servers_budget_counts_the_same_cache(tiny, monkeypatch, kind):
    monkeypatch.setattr(machine, "gpus", list)
    given = {"n_ctx": 2**16, "type_k": "q8_0", "n_parallel": 8, "max_rollback": 3}
    [spec] = model_specs(checked(ServerOptions, {"model": str(tiny(kind)), "cache_ram": 0, **given}))
    with native.Model(tiny(kind), vocab_only=True) as model:
        expected = memory.WORKING_BYTES + tiny(kind).stat().st_size + cache_size(model, **given).at(2**16)
    assert Budget(1).plan(spec).need == (expected, 0)


@pytest.mark.parametrize(("free", "n_ctx"), [(4096, 8192), (340, 4608), (150, 2048)])
def test_the_default_context_fits_memory(model, monkeypatch, free, n_ctx):
    monkeypatch.setattr(machine, "available_memory", lambda: free * MIB)
    assert memory.fitted_context(model, {}) == n_ctx


def test_a_context_that_cannot_fit_is_refused_with_the_sizes(model_path):
    with pytest.raises(ModelError, match=r"needs 1440\.0 GiB, but only [\d.]+ GiB"):
        LLM(model_path, n_ctx=2**26)


# The output goes first and takes 28.7 MiB; each layer takes 6.6 MiB with its cache.
@pytest.mark.parametrize(("free", "layers"), [(8000, -1), (1024 + 115, 14), (500, 0)])
def test_as_many_layers_as_fit_go_on_a_gpu(model_path, monkeypatch, free, layers):
    monkeypatch.setattr(machine, "gpus", lambda: [machine.Gpu("CUDA", "card", free * MIB, 8192 * MIB)])
    assert memory.layers_that_fit(model_path, None) == layers


@pytest.mark.parametrize(("free", "cache_ram"), [(800, 100), (2**20, 4096)])
def test_the_default_host_cache_is_an_eighth_of_ram_up_to_a_limit(free, cache_ram):
    assert memory.default_cache_ram(free * MIB) == cache_ram
