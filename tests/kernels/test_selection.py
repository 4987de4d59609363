"""Which nodes the kernels get: the check against ggml, the measurement, and repacking."""

import json
import logging

import pytest

from llamasrv import LLM, Embedder, native
from llamasrv.native import raw
from llamasrv.native.kernels import build, selection, self_check, timing
from llamasrv.native.kernels.executor import NodeKind

pytestmark = pytest.mark.usefixtures("our_kernels")

Q4_K, Q8_0 = raw.GGML_TYPE_Q4_K, raw.GGML_TYPE_Q8_0


@pytest.fixture
def library(monkeypatch):
    """The default build, with no check or measurement cached for it in this process."""
    fresh = build.KernelLibrary(build.runnable_builds()[0])
    fresh.load_types([Q4_K])
    monkeypatch.setattr(build, "default_library", lambda: fresh)
    return fresh


def counts_of_one_pass(model):
    with model.context(n_ctx=8) as context:
        context.slot().eval([1])
        return {str(kind): count for kind, count in context.executor.counts().items()}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * index) for index, name in enumerate(build.runnable_builds())]
)
def test_every_kind_of_node_agrees_with_ggml(name):
    library = build.KernelLibrary(name)
    types = library.load_types(range(raw.GGML_TYPE_COUNT))
    kinds = [NodeKind(op, type_) for op in selection.MATMUL_OPS for type_ in types]
    kinds += [NodeKind(raw.GGML_OP_FLASH_ATTN_EXT, type_) for type_ in selection.CACHE_TYPES]
    kinds += [NodeKind(op, raw.GGML_TYPE_F32) for op in (raw.GGML_OP_GATED_DELTA_NET, raw.GGML_OP_RMS_NORM)]
    assert len(types) == 21
    assert [str(kind) for kind in kinds if not self_check.agrees_with_ggml(library, kind)] == []


@pytest.mark.parametrize(
    ("right", "wrong", "kind", "counts"),
    [
        ("read_32(reader, 2, block", "read_32(reader, 1, block", "q8_0 matmul", [(0, 211), (30, 0), (212, 0)]),
        ("if (!attention->sinks) return", "if (true) return", "f16 attention", [(211, 0), (0, 30), (212, 0)]),
        ("silu(load(gates + i))", "load(gates + i)", "f32 row operation", [(211, 0), (30, 0), (0, 212)]),
    ],
)
@pytest.mark.slow
def test_a_wrong_kernel_is_caught_at_load(model_path, tmp_path, monkeypatch, caplog, right, wrong, kind, counts):
    for source in build.SOURCES.rglob("*.[ch]"):
        copy, text = tmp_path / source.relative_to(build.SOURCES), source.read_text()
        copy.parent.mkdir(exist_ok=True)
        copy.write_text(text.replace(right, wrong))
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(tmp_path / "cache"))
    faulty = build.KernelLibrary(build.runnable_builds()[0])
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
        assert counts_of_one_pass(model) == {
            "q8_0 matmul": (0, 211),
            "f16 attention": (30, 0),
            "f32 row operation": (212, 0),
        }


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
    assert selection.covers_most({Q4_K: 60, raw.GGML_TYPE_IQ1_S: 30, raw.GGML_TYPE_F32: 1})
    assert not selection.covers_most({Q4_K: 30, raw.GGML_TYPE_IQ1_S: 60})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "is_repacked"),
    [({}, False), ({"own_kernels": False}, True), ({"repack": True}, True), ({"own_kernels": 0, "repack": 0}, False)],
)
def test_weights_are_repacked_only_for_ggmls_kernels(model_path, options, is_repacked):
    with LLM(model_path, n_ctx=8, **options) as llm, Embedder(model_path, pooling="mean", n_ctx=8, **options) as other:
        assert llm.model._is_repacked == other.model._is_repacked == is_repacked
