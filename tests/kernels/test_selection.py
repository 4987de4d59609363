"""Which nodes the kernels get: the check against ggml, the measurement, and repacking."""

import ctypes
import json
import logging

import numpy as np
import pytest

from llamasrv import LLM, Embedder, native
from llamasrv.native import raw
from llamasrv.native.kernels import build, selection, self_check, timing
from llamasrv.native.kernels.dispatcher import Dispatcher, NodeKind
from llamasrv.native.kernels.graph import Graph
from tests.kernels.nodes import dispatcher_for_all

pytestmark = pytest.mark.usefixtures("our_kernels")

Q4_K, Q8_0 = raw.GGML_TYPE_Q4_K, raw.GGML_TYPE_Q8_0


@pytest.fixture
def library(monkeypatch):
    """The default build, with no check or measurement cached for it in this process."""
    fresh = build.load(build.runnable_builds()[0])
    monkeypatch.setattr(build, "default_library", lambda: fresh)
    return fresh


def counts_of_one_pass(model):
    with model.context(n_ctx=8) as context:
        context.slot().eval([1])
        return {str(kind): count for kind, count in context.dispatcher.counts().items()}


@pytest.mark.parametrize("name", build.runnable_builds())
def test_every_kind_of_node_agrees_with_ggml(name):
    library = build.load(name)
    types = list(filter(library.has_matmul_for, range(raw.GGML_TYPE_COUNT)))
    kinds = [NodeKind(op, type_) for op in selection.MATMUL_OPS for type_ in types]
    kinds += [NodeKind(raw.GGML_OP_FLASH_ATTN_EXT, type_) for type_ in selection.CACHE_TYPES]
    assert len(types) == 11
    assert [str(kind) for kind in kinds if not self_check.agrees_with_ggml(library, kind)] == []


@pytest.mark.parametrize(
    ("right", "wrong", "kind", "counts"),
    [
        ("read_32(reader, 2, quads)", "read_32(reader, 1, quads)", "q8_0 matmul", [(0, 211), (30, 0)]),
        ("if (!attention->sinks) return", "if (true) return", "f16 attention", [(211, 0), (0, 30)]),
    ],
)
@pytest.mark.slow
def test_a_wrong_kernel_is_caught_at_load(model_path, tmp_path, monkeypatch, caplog, right, wrong, kind, counts):
    for source in build.SOURCES.rglob("*.[ch]"):
        copy, text = tmp_path / source.relative_to(build.SOURCES), source.read_text()
        copy.parent.mkdir(exist_ok=True)
        copy.write_text(text.replace(right, wrong) if source.name in ("block32.h", "flash_attn.h") else text)
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(tmp_path / "cache"))
    faulty = build.load(build.runnable_builds()[0])
    monkeypatch.setattr(build, "default_library", lambda: faulty)
    with caplog.at_level(logging.WARNING), LLM(model_path, n_ctx=64) as llm:
        assert llm.complete("1, 2, 3,", max_tokens=2, temperature=0).text == " 4"
        assert list(counts_of_one_pass(llm.model).values()) == counts
    assert f"{kind} kernel differs" in caplog.text


def test_where_ggml_measures_faster_its_matmul_and_repacking_are_used(model_path, monkeypatch):
    monkeypatch.setattr(selection, "MIN_SPEEDUP", 0.9)
    monkeypatch.setattr(timing, "speedup", lambda *_: 0.8)
    with native.Model(model_path) as model:
        assert model._is_repacked
        assert counts_of_one_pass(model) == {"q8_0 matmul": (0, 211), "f16 attention": (30, 0)}


def test_a_measurement_is_cached_and_a_damaged_one_is_repeated(library, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(tmp_path))
    measured = timing.speedup.__wrapped__(library, Q4_K)
    [path] = timing.folder().glob("q4_K-*.json")
    assert json.loads(path.read_text()) == {"version": 1, "speedup": measured}
    monkeypatch.setattr(timing, "measure_speedup", lambda *_: 1234.0)
    assert timing.speedup.__wrapped__(library, Q4_K) == measured > 0
    path.write_text("{")
    assert timing.speedup.__wrapped__(library, Q4_K) == 1234
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", "/proc/none")
    assert timing.speedup.__wrapped__(library, Q4_K) == 1234


@pytest.mark.parametrize(("attempts", "kept"), [([0.3, 2.0], 2.0), ([0.5, 0.7, 0.6], 0.7)])
def test_a_slower_measurement_counts_only_if_it_repeats(library, tmp_path, monkeypatch, attempts, kept):
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(tmp_path))
    results = iter(attempts)
    monkeypatch.setattr(timing, "measure_speedup", lambda *_: next(results))
    assert timing.speedup(library, Q4_K) == kept


def test_repacking_follows_most_of_the_weights():
    assert selection.covers_most({Q4_K: 60, raw.GGML_TYPE_Q2_K: 30, raw.GGML_TYPE_F32: 1})
    assert not selection.covers_most({Q4_K: 30, raw.GGML_TYPE_Q2_K: 60})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "is_repacked"),
    [({}, False), ({"own_kernels": False}, True), ({"repack": True}, True), ({"own_kernels": 0, "repack": 0}, False)],
)
def test_weights_are_repacked_only_for_ggmls_kernels(model_path, options, is_repacked):
    with LLM(model_path, n_ctx=8, **options) as llm, Embedder(model_path, pooling="mean", n_ctx=8, **options) as other:
        assert llm.model._is_repacked == other.model._is_repacked == is_repacked


def test_a_node_that_an_accelerator_supports_is_left_to_it(library, monkeypatch):
    """As with a BLAS build, such as a Mac's, where it takes batches of 32 tokens or more."""
    signature = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.POINTER(raw.ggml_tensor))
    supports_op = signature(lambda _, node: node.contents.ne[1] >= 32)
    with Graph() as graph:
        monkeypatch.setattr(raw, "ggml_backend_dev_by_type", lambda _: 8)
        monkeypatch.setattr(raw, "ggml_backend_dev_supports_op", supports_op)
        dispatcher, weights = dispatcher_for_all(library), graph.random(Q8_0, (32, 32))
        inputs = [graph.random(raw.GGML_TYPE_F32, (32, tokens)) for tokens in (31, 32)]
        assert [dispatcher.try_take(graph.node(raw.ggml_mul_mat, weights, one)) for one in inputs] == [True, False]


def test_more_threads_than_planned_for_give_the_same_result(library):
    with Graph(n_threads=3) as graph:
        operands = graph.random(Q4_K, (256, 300)), graph.random(raw.GGML_TYPE_F32, (256, 9))
        results = []
        for planned in (1, 2, 3):
            dispatcher = Dispatcher(library, [NodeKind(raw.GGML_OP_MUL_MAT, Q4_K)], planned)
            node = graph.node(raw.ggml_mul_mat, *operands)
            assert dispatcher.try_take(node)
            results.append(graph.compute(node))
    assert all(np.array_equal(results[0], other) for other in results)
