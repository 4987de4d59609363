"""The defaults that depend on the devices. The GPUs here are only described to the estimator, and hold nothing."""

import logging

import httpx
import pytest

from llamasrv import LLM, native
from llamasrv._options import checked
from llamasrv.api import fitting
from llamasrv.api.options import LLMOptions
from llamasrv.errors import ContextOverflowError, ModelError, RequestError
from llamasrv.models.memory import GIB, GPU_MARGIN
from llamasrv.native import raw
from llamasrv.native.devices import attention, machine
from llamasrv.native.devices.placement import Placement
from llamasrv.native.runtime.gguf_header import tensor_bytes
from tests.engine.test_memory_kinds import words
from tests.servers import serving

# Those of SmolLM2-135M.
TRAINED, BYTES_PER_TOKEN = 8192, 23040


def card(free, backend="CUDA", **more):
    return machine.Gpu(backend, "card", int(free), 80 * GIB, device=f"{backend}0", **more)


@pytest.fixture
def fitted(model, monkeypatch):
    """Returns the sizes that `model` would get, were it on a GPU that has so much free."""

    def fit(gpu, usable=1, **given):
        monkeypatch.setattr(machine, "gpus", lambda: [gpu])
        monkeypatch.setattr(machine, "gpu", lambda _: gpu)
        monkeypatch.setattr(machine, "available_memory", lambda: 128 * GIB)
        monkeypatch.setattr(attention, "_supports_row_lists", lambda _: gpu.backend != "Vulkan")
        options = checked(LLMOptions, {"n_gpu_layers": -1, **given})
        monkeypatch.setattr(model, "_placement", Placement(options))
        monkeypatch.setattr(model, "_gpus", [gpu])
        fitting.fit_context(model, options, usable)
        return tuple(options[name] for name in ("n_ctx", "max_model_len", "n_parallel", "n_batch"))

    return fit


@pytest.mark.parametrize(
    ("gpu", "given", "expected"),
    [
        (card(70 * GIB), {}, (64 * TRAINED, TRAINED, 64, 2048)),
        (card(70 * GIB), {"n_parallel": 2}, (2 * TRAINED, TRAINED, 2, 2048)),
        (card(70 * GIB), {"max_model_len": 1000}, (64_000, 1000, 64, 2048)),
        (card(70 * GIB), {"n_ctx": 30_000, "n_batch": 256}, (30_000, None, 64, 256)),
        (card(70 * GIB), {"flash_attn": False}, (TRAINED, None, 64, 2048)),
        (card(70 * GIB), {"n_gpu_layers": 20}, (TRAINED, None, 32, 512)),
        (card(70 * GIB, "Vulkan"), {}, (TRAINED, None, 64, 2048)),
        (card(70 * GIB, "MTL"), {}, (TRAINED, None, 32, 512)),
        (card(70 * GIB, is_integrated=True), {}, (TRAINED, None, 32, 512)),
        (card(4 * GIB), {}, (TRAINED, None, 32, 512)),
    ],
)
def test_slots_batch_and_cache_follow_the_device(fitted, gpu, given, expected):
    assert fitted(gpu, **given) == expected


def test_a_grown_cache_and_its_mask_leave_a_quarter_of_the_memory_free(fitted):
    n_ctx, *_ = fitted(card(12 * GIB))
    assert n_ctx * (BYTES_PER_TOKEN + 2 * 2048) == pytest.approx(9 * GIB - 2 * GPU_MARGIN, rel=0.002)


def test_the_cpu_backend_is_found_to_attend_by_sequence():
    cpu = machine.gpu(raw.ggml_backend_dev_by_type(raw.GGML_BACKEND_DEVICE_TYPE_CPU))
    assert attention.has_per_sequence_attention(cpu)


def test_each_request_has_a_limit_of_its_own(tiny):
    with LLM(tiny(), n_ctx=512, max_model_len=100) as llm, serving(llm) as url:
        result = llm.complete([words(seed, 90) for seed in range(4)], ignore_eos=True)
        assert [(len(choice.tokens), choice.finish_reason) for choice in result.choices] == [(10, "length")] * 4
        assert llm._engine.stats().kv_used > 300
        with pytest.raises(ContextOverflowError, match="maximum context length is 100 tokens"):
            llm.complete(words(1, 100))
        assert llm.n_ctx == httpx.get(f"{url}/v1/models").json()["data"][0]["max_model_len"] == 100


def test_the_cache_holds_at_least_one_request(tiny):
    with pytest.raises(RequestError, match="max_model_len exceeds n_ctx"):
        LLM(tiny(), n_ctx=256, max_model_len=257)
    with LLM(tiny(), max_model_len=5000, n_parallel=1) as llm:
        assert llm.n_ctx == llm.options["n_ctx"] == 5000


@pytest.mark.parametrize(
    ("kind", "missing_layers", "given", "expected"),
    [
        ("moe", 0, {}, (-1, 0)),
        ("moe", 0.5, {}, (-1, 1)),
        ("moe", 2.5, {}, (-1, 3)),
        ("moe", 4.2, {}, (4, -1)),
        ("moe", 0.5, {"n_gpu_layers": 2}, (2, 0)),
        ("moe", 2.5, {"n_cpu_moe": 1}, (3, 1)),
        ("attention", 0.1, {}, (4, 0)),
    ],
)
def test_a_mixture_gives_up_experts_before_layers(tiny, monkeypatch, kind, missing_layers, given, expected):
    layer_experts, cache = 3 * 4 * 128 * 64 * 4, 256 * 4 * 2 * 64 * 2
    sizes = tensor_bytes(tiny(kind))
    needed = sum(sizes.values()) - ("output.weight" in sizes) * sizes["token_embd.weight"] + cache + 1000
    monkeypatch.setattr(machine, "gpus", lambda: [card(GPU_MARGIN + needed - missing_layers * layer_experts)])
    options = checked(LLMOptions, {"n_ctx": 256, **given})
    fitting.fit_weights(tiny(kind), options, 1)
    assert (options["n_gpu_layers"], options["n_cpu_moe"]) == expected


@pytest.mark.parametrize(
    ("given", "error", "attempts"),
    [
        ({}, "ggml: failed to allocate CUDA0 buffer", 5),
        ({"n_gpu_layers": -1}, "unable to allocate CUDA0 buffer", 1),
        ({"n_gpu_layers": 0}, "failed to allocate CPU buffer", 1),
        ({}, "the file is damaged", 1),
    ],
)
def test_a_load_is_tried_again_only_while_a_smaller_plan_could_help(monkeypatch, caplog, given, error, attempts):
    def load(options, usable):
        shares.append(usable)
        raise ModelError(error)

    shares = []
    monkeypatch.setattr(machine, "gpus", lambda: [card(GIB)])
    with caplog.at_level(logging.WARNING), pytest.raises(ModelError, match=error):
        fitting.load_within_memory(checked(LLMOptions, given), load)
    assert shares == sorted(set(shares), reverse=True)
    assert len(shares) == 1 + caplog.text.count("Trying a smaller plan") == attempts


def test_a_model_on_the_cpu_leaves_the_host_no_time(tiny):
    with native.Model(tiny(), device="none") as model:
        assert not model.is_wholly_on_gpus
        assert model.gpu_memory() == {}
