"""What needs a GPU, real or in software. `profiling/gpu.py` runs these, and elsewhere they are skipped."""

import json
import os

import httpx
import numpy as np
import pytest

from llamasrv import LLM, native, profiling
from llamasrv.loading import fitting
from llamasrv.native.devices import machine, trials
from llamasrv.native.kernels import timing
from tests.support.scripts import run_script
from tests.support.servers import serving
from tests.support.tiny_runs import GREEDY, TOLERANCE, assert_as_uncached, words


@pytest.fixture(autouse=True)
def gpu():
    return next(iter(machine.preferred(machine.gpus())), None) or pytest.skip("this build sees no GPU")


@pytest.mark.parametrize("kind", ["attention", "moe", "window", "recurrent", "lfm2", "qwen35"])
def test_logits_are_the_cpus(tiny, kind):
    def logits(**options):
        with native.Model(tiny(kind), **options) as model, model.context(n_ctx=256) as context:
            assert bool(model.gpus) != bool(options)
            slot = context.slot()
            return np.array([slot.eval(words(0, 40)), slot.eval([7])])

    # A GPU multiplies in half precision.
    assert logits() == pytest.approx(logits(device="none"), abs=5 * TOLERANCE)


@pytest.mark.parametrize(("options", "overlaps"), [({}, True), ({"n_gpu_layers": 2}, False), ({"n_cpu_moe": 1}, False)])
def test_the_host_works_during_a_pass_only_if_no_layer_needs_it(tiny, options, overlaps):
    steps = []
    with LLM(tiny("moe"), n_ctx=512, stream_interval=0, **options) as llm, llm.runtime.engine.observed(steps.append):
        result = llm.complete(words(1, 20), **GREEDY)
    assert {step.overlap > 0 for step in steps} == {overlaps}
    assert_as_uncached(tiny("moe"), words(1, 20), result)


@pytest.mark.usefixtures("our_kernels")
@pytest.mark.parametrize(
    ("options", "kind", "count"),
    [({"n_gpu_layers": 3}, "f16 attention", 2), ({"n_cpu_moe": 3}, "f32 expert matmul", 9), ({}, "f32 matmul", 0)],
)
def test_our_kernels_compute_what_is_left_on_the_cpu(tiny, options, kind, count):
    def logits(**options):
        with native.Model(tiny("moe"), **options) as model, model.context(n_ctx=256) as context:
            row = context.slot().eval(words(0, 5))
            return row, {str(kind): count.taken for kind, count in context.executor.counts().items()}

    row, taken = logits(**options)
    assert taken.get(kind, 0) == count
    assert row == pytest.approx(logits(device="none")[0], abs=5 * TOLERANCE)


@pytest.mark.parametrize("cpu_share", [0, 0.5])
def test_the_expert_cache_changes_no_reply(tiny, cpu_share):
    with LLM(tiny("moe"), n_ctx=256, n_cpu_moe=-1, moe_cache_size=1, moe_cache_cpu_share=cpu_share) as llm:
        assert llm.options["mmap"] is False
        assert_as_uncached(tiny("moe"), words(1, 20), llm.complete(words(1, 20), **GREEDY))


def test_the_plan_gives_copies_of_quantized_weights_to_a_gpu_that_gains(tiny, gpu, tmp_path, monkeypatch):
    native.quantize(tiny(), path := tmp_path / "Q8_0.gguf", "Q8_0")
    monkeypatch.setattr(timing, "ratio", lambda *_: 2)
    with LLM(path, n_ctx=256) as llm, LLM(path, n_ctx=256, bf16_copies=0) as without:
        copies = llm.runtime.engine._stepper.context.weight_copies
        copies.wait()
        assert copies.n_bytes == llm.runtime.plan.copy_bytes[gpu.device] > 0
        assert without.runtime.engine._stepper.context.weight_copies is None
        found, expected = (one.complete(words(1, 100), **GREEDY).logprobs[0].logprob for one in (llm, without))
    assert expected != found == pytest.approx(expected, abs=0.1)


def test_the_gpu_multiplies_rightly_and_can_be_timed_against_the_cpu(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trials, "LARGE_SHAPE", (256, 256))
    trials.check_results(gpu)
    assert 0 < trials.speedup_over_cpu.__wrapped__(gpu.address, ("any", "card")) < 1000


def test_a_mixture_that_does_not_fit_moves_experts_by_itself(tiny, gpu, monkeypatch):
    monkeypatch.setattr(machine, "gpus", lambda: [gpu])
    with LLM(tiny("moe"), n_ctx=256) as whole:
        monkeypatch.setattr(fitting, "GPU_MARGIN", gpu.free_bytes - whole.runtime.plan.need.gpu + 1000)
    with LLM(tiny("moe"), n_ctx=256) as llm:
        # The first layer's experts free as much as a long batch then copies back.
        assert (llm.options["n_gpu_layers"], llm.options["n_cpu_moe"]) == (-1, 2)
        assert_as_uncached(tiny("moe"), words(1, 20), llm.complete(words(1, 20), **GREEDY))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_refused_the_gpu_instead_of_hanging(tiny):
    script = """
        import warnings; warnings.simplefilter("ignore")
        native.Model(path).close()
        if not (child := os.fork()):
            try:
                LLM(path)
            except errors.ClosedError as error:
                print("spawn" in str(error), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
    """
    assert run_script(tiny(), script) == ["True"]


def test_the_profiler_sees_the_device(tiny, gpu, tmp_path):
    device = profiling.trace(tiny(), n_ctx=512, max_tokens=20, requests=2, out=tmp_path)["device"]
    [in_use] = device["memory"]
    assert 0 < device["idle_share"] < 1
    assert device["overlap_ms"] > 0
    assert (in_use["device"], in_use["total_bytes"]) == (gpu.device, gpu.total_bytes)
    assert json.loads((tmp_path / "trace.json").read_text())["device"] == device
    assert "The GPU sat idle" in (tmp_path / "report.html").read_text()
    [host] = [found for found in profiling.doctor(tiny())["findings"] if found["check"] == "host"]
    assert "The GPU sat idle" in host["detail"]


def test_the_server_reports_its_memory(tiny, gpu):
    with LLM(tiny(), n_ctx=256) as llm, serving(llm) as url:
        assert f'llamasrv_gpu_memory_used_bytes{{device="{gpu.device}"}}' in httpx.get(f"{url}/metrics").text
