"""BF16 copies, on a GPU if there is one. Otherwise the CPU's backend is wrapped, which takes the same path."""

import threading
from contextlib import contextmanager

import gguf
import numpy as np
import pytest

from llamasrv import LLM, native
from llamasrv.errors import ModelError
from llamasrv.loading import build
from llamasrv.native import raw
from llamasrv.native.devices import machine
from llamasrv.native.kernels import timing, weight_copies
from llamasrv.native.kernels.graph import Graph
from llamasrv.native.kernels.weight_copies import WeightCopies
from llamasrv.native.speculative.contexts import TargetContext
from tests.support.tiny_models import INNER, LAYERS, TOKENS, WIDTH, write_tiny_adapter
from tests.support.tiny_runs import words

LAYER_BYTES = 2 * (4 * WIDTH * WIDTH + 3 * WIDTH * INNER)
ALL_BYTES = LAYERS * LAYER_BYTES + 2 * WIDTH * len(TOKENS)


@pytest.fixture(scope="module")
def quantized(tiny, tmp_path_factory):
    native.quantize(tiny(), path := tmp_path_factory.mktemp("copies") / "Q8_0.gguf", "Q8_0")
    return path


@pytest.fixture
def device():
    gpus = machine.preferred(machine.gpus())
    return gpus[0].address if gpus else raw.ggml_backend_dev_by_type(raw.GGML_BACKEND_DEVICE_TYPE_CPU)


@pytest.fixture
def speedups(monkeypatch):
    """What the timing gives, by the tokens in a pass."""
    table = dict.fromkeys(weight_copies.WIDTHS, 2.0)
    monkeypatch.setattr(timing, "ratio", lambda first, *_: table.get(first[1].contents.ne[1], 1))
    return table


@contextmanager
def copying(path, device, max_bytes=ALL_BYTES):
    with native.Model(path, repack=False) as model:
        copies = WeightCopies(model, {device: max_bytes})
        context = TargetContext(model, 0, copies, n_ctx=256, n_threads=1, own_kernels=False)
        logits(context, 2)
        yield copies, context


def logits(context, n_tokens):
    context.clear()
    with context.slot() as slot:
        return slot.eval(words(0, n_tokens))


def test_wide_passes_use_the_copies_and_narrow_ones_do_not(quantized, device, speedups):
    speedups[48] = 1.0
    with copying(quantized, device) as (copies, context):
        narrow, wide = logits(context, 63), logits(context, 64)
        copies.start()
        copies.wait()
        assert copies.n_bytes == ALL_BYTES
        # llama.cpp reuses the last graph, so these also change one that it has already run.
        copied = logits(context, 64)
        assert 0 < np.abs(copied - wide).max() < 0.1
        copies.enable(False)
        assert np.array_equal(logits(context, 64), wide)
        copies.enable(True)
        assert np.array_equal(logits(context, 64), copied)
        assert np.array_equal(logits(context, 63), narrow)


def test_a_copy_has_the_dequantized_weights(quantized, device, monkeypatch):
    monkeypatch.setattr(weight_copies, "PART_WEIGHTS", 7 * 256)
    values = np.random.default_rng(0).normal(size=(30, 256)).astype(np.float32)
    rows = gguf.quantize(values, gguf.GGMLQuantizationType.Q5_1)
    with copying(quantized, device) as (copies, _), Graph(device=device) as graph:
        copy = copies._dequantized(graph, graph.tensor(rows, raw.GGML_TYPE_Q5_1, (256, 30)))
        found = np.empty((30, 512), np.uint8)
        raw.ggml_backend_tensor_get(copy, found.ctypes.data, 0, found.nbytes)
    exact = gguf.dequantize(rows, gguf.GGMLQuantizationType.Q5_1)
    assert np.array_equal(found, gguf.quantize(exact, gguf.GGMLQuantizationType.BF16))


@pytest.mark.parametrize(
    ("speedup", "max_bytes", "expected"),
    [(1.29, ALL_BYTES, 0), (1.3, 2 * LAYER_BYTES + 100, 2 * LAYER_BYTES), (2, 1, 0)],
)
def test_as_many_as_fit_are_made_and_only_if_they_measure_faster(
    quantized, device, speedups, speedup, max_bytes, expected
):
    speedups[512] = speedup
    with copying(quantized, device, max_bytes) as (copies, _):
        copies.start()
        copies.wait()
        assert copies.n_bytes == expected


def test_the_real_timing_gives_one_of_the_widths_or_none(device):
    with Graph(device=device) as graph:
        weights, copy = (graph.random(type_, (256, 64)) for type_ in (raw.GGML_TYPE_Q4_K, raw.GGML_TYPE_BF16))
        assert weight_copies.narrowest_gain(graph, weights, copy) in (None, *weight_copies.WIDTHS)


def test_running_out_of_memory_keeps_those_that_are_ready(quantized, device, speedups, monkeypatch, caplog):
    with copying(quantized, device) as (copies, context):
        wide, empty = logits(context, 64), Graph.empty

        def scarce(*given):
            if copies.n_bytes >= LAYER_BYTES:
                raise ModelError("no room")
            return empty(*given)

        monkeypatch.setattr(Graph, "empty", scarce)
        copies.start()
        copies.wait()
        assert (copies.n_bytes, "no room" in caplog.text) == (LAYER_BYTES, True)
        assert logits(context, 64) == pytest.approx(wide, abs=0.1)


@pytest.fixture
def planned_copies(device, speedups, monkeypatch):
    """Gives each `LLM` room for all its copies, which its plan would not on a CPU."""
    monkeypatch.setattr(build, "_weight_copies", lambda _, model: WeightCopies(model, {device: ALL_BYTES}))


@pytest.mark.usefixtures("planned_copies")
def test_adapters_apply_and_seeded_requests_repeat(quantized, tiny, tmp_path):
    def logprobs(**options):
        result = llm.complete(words(1, 100), max_tokens=1, temperature=0, logprobs=5, cache_salt=next(salts), **options)
        return [entry.logprob for entry in result.logprobs[0].top]

    adapter, salts = write_tiny_adapter(tmp_path / "a.gguf", tiny()), map(str, range(100))
    with LLM(quantized, n_ctx=512, repack=False, own_kernels=False, lora={"a": adapter}) as llm:
        copies = llm.runtime.engine._stepper.context.weight_copies
        copies.wait()
        with_copies, adapted, seeded = logprobs(), logprobs(lora="a"), logprobs(seed=1)
        copies.enable(False)
        copies.enable = lambda _: None
        assert logprobs(seed=1) == seeded != with_copies == pytest.approx(seeded, abs=0.1)
        assert logprobs(lora="a") == pytest.approx(adapted, abs=0.1) != with_copies


@pytest.mark.usefixtures("planned_copies")
def test_closing_stops_the_copying_and_frees_the_copies(quantized, monkeypatch):
    closed, started = [], threading.Event()
    monkeypatch.setattr(
        WeightCopies, "_dequantized", lambda self, *_: started.set() or (self._should_stop.wait() and None)
    )
    with LLM(quantized, n_ctx=256, repack=False, own_kernels=False) as llm:
        copies = llm.runtime.engine._stepper.context.weight_copies
        copies._buffers.callback(closed.append, "copies")
        assert started.wait(60)
    assert "copies" in closed
    assert not copies._thread.is_alive()
