"""Loading follows the plan, and plans again if a device runs out of memory."""

import logging

import httpx
import pytest

from llamasrv import LLM, Embedder, native
from llamasrv._options import checked
from llamasrv.errors import ContextOverflowError, ModelError, RequestError
from llamasrv.loading import build
from llamasrv.loading.files import find
from llamasrv.loading.options import LoadOptions
from llamasrv.native import raw
from llamasrv.native.devices import attention, machine
from llamasrv.server.registry.budget import Budget
from llamasrv.server.registry.specs import model_specs
from llamasrv.server.settings import ServerOptions
from tests.support import sparse_models
from tests.support.plans import card
from tests.support.servers import serving
from tests.support.tiny_runs import words


def test_the_cpu_backend_is_found_to_attend_by_sequence():
    cpu = machine.gpu(raw.ggml_backend_dev_by_type(raw.GGML_BACKEND_DEVICE_TYPE_CPU))
    assert attention.has_per_sequence_attention(cpu)


def test_each_request_has_a_limit_of_its_own(tiny):
    with LLM(tiny(), n_ctx=512, max_model_len=100) as llm, serving(llm) as url:
        result = llm.complete([words(seed, 90) for seed in range(4)], ignore_eos=True)
        assert [(len(choice.tokens), choice.finish_reason) for choice in result.choices] == [(10, "length")] * 4
        assert llm.runtime.engine.stats().kv_used > 300
        with pytest.raises(ContextOverflowError, match="maximum context length is 100 tokens"):
            llm.complete(words(1, 100))
        assert llm.n_ctx == httpx.get(f"{url}/v1/models").json()["data"][0]["max_model_len"] == 100


def test_the_cache_holds_at_least_one_request(tiny):
    with pytest.raises(RequestError, match="max_model_len exceeds n_ctx"):
        LLM(tiny(), n_ctx=256, max_model_len=257)
    with LLM(tiny(), max_model_len=5000, n_parallel=1) as llm:
        assert llm.n_ctx == llm.options["n_ctx"] == 5000


def test_a_context_that_cannot_fit_is_refused_with_the_sizes(model_path):
    with pytest.raises(ModelError, match=r"needs 1440\.0 GiB, but only [\d.]+ GiB"):
        LLM(model_path, n_ctx=2**26)


@pytest.mark.parametrize("kind", ["window", "lfm2"])
def test_the_server_reserves_what_the_load_then_takes(tiny, kind):
    given = {"n_ctx": 2**16, "type_k": "q8_0", "n_parallel": 8, "max_rollback": 3, "cache_ram": 0}
    [spec] = model_specs(checked(ServerOptions, {"model": str(tiny(kind)), **given}))
    with LLM(tiny(kind), **given) as llm:
        assert Budget().plan(spec, 1).uses == llm.runtime.plan.uses


def test_an_embedder_has_a_plan_too(tiny):
    with Embedder(tiny(), pooling="mean", n_ctx=300) as embedder:
        assert embedder.plan.layout[2:5] == (300, 300, 64)


@pytest.mark.parametrize(
    ("given", "error", "attempts"),
    [
        ({}, "ggml: failed to allocate CUDA0 buffer", 5),
        ({"n_gpu_layers": -1, "n_ctx": 4096, "n_batch": 512, "n_parallel": 4}, "unable to allocate CUDA0 buffer", 1),
        ({"n_gpu_layers": 0}, "failed to allocate CPU buffer", 1),
        ({}, "the file is damaged", 1),
    ],
)
def test_a_load_is_tried_again_only_with_a_smaller_plan(tmp_path, monkeypatch, caplog, given, error, attempts):
    def load(plan):
        needs.append(plan.need.gpu)
        raise ModelError(error)

    needs, options = [], checked(LoadOptions, given)
    monkeypatch.setattr(machine, "gpus", lambda: [card(10)])
    monkeypatch.setattr(attention, "_supports_row_lists", lambda _: True)
    files = find(sparse_models.llama(tmp_path / "m.gguf", n_layer=16), options)
    with caplog.at_level(logging.WARNING), pytest.raises(ModelError, match=error):
        build.within_memory(files, options, load)
    assert needs == sorted(set(needs), reverse=True)
    assert len(needs) == 1 + caplog.text.count("ran out of memory") == attempts


def test_a_model_on_the_cpu_leaves_the_host_no_time(tiny):
    with native.Model(tiny(), device="none") as model:
        assert not model.is_wholly_on_gpus
        assert model.gpu_memory() == {}


@pytest.mark.parametrize("given", [{"moe_cache_size": 1}, {"moe_cache_cpu_share": 0.5}, {"bf16_copies": 1}])
def test_options_for_a_gpu_are_refused_without_one(tiny, given):
    with pytest.raises(RequestError, match=f"{next(iter(given))} has no effect"):
        LLM(tiny("moe"), n_ctx=256, device="none", **given)
