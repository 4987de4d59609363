import pytest

from llamasrv import LLM
from llamasrv.errors import ModelError
from llamasrv.models import memory
from llamasrv.native import machine

MIB = 2**20


def test_the_estimate_is_what_llama_cpp_stores(model):
    with model.context(n_ctx=256) as context, context.slot() as slot:
        slot.eval([5] * 20)
        assert len(slot.save()) / 20 == pytest.approx(memory.kv_bytes_per_token(model.metadata), rel=0.01)


@pytest.mark.parametrize(("free", "n_ctx"), [(4096, 8192), (340, 4608), (150, 2048)])
def test_the_default_context_fits_memory(model, monkeypatch, free, n_ctx):
    monkeypatch.setattr(machine, "available_memory", lambda: free * MIB)
    assert memory.fitted_context(model, None, "f16", "f16", 0) == n_ctx


def test_a_context_that_cannot_fit_is_refused_with_the_figures(model_path):
    with pytest.raises(ModelError, match=r"needs 1440\.0 GiB, but only [\d.]+ GiB"):
        LLM(model_path, n_ctx=2**26)


# The output goes first and takes 28.7 MiB; each layer takes 6.6 MiB with its cache.
@pytest.mark.parametrize(("free", "layers"), [(8000, -1), (1024 + 115, 14), (500, 0)])
def test_as_many_layers_as_fit_go_on_a_gpu(model_path, monkeypatch, free, layers):
    monkeypatch.setattr(machine, "gpus", lambda: [machine.Gpu("CUDA", "card", free * MIB, 8192 * MIB)])
    assert memory.layers_that_fit(model_path, None) == layers
