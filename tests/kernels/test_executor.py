"""Whole graphs on the executor: ggml's operations as tasks, fusion, and the waits that are left."""

import ctypes
import importlib.util
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv import native
from llamasrv.errors import DecodeError
from llamasrv.native import raw
from llamasrv.native.kernels import build
from llamasrv.native.kernels.executor import Executor, NodeKind
from llamasrv.native.kernels.graph import Graph
from tests.kernels.nodes import node, seeds, tensor, thread_counts

pytestmark = pytest.mark.usefixtures("our_kernels")

F32, F16 = raw.GGML_TYPE_F32, raw.GGML_TYPE_F16
few = st.integers(1, 3)


def assert_as_ggml(graph, result, threads, tolerance=1e-5):
    """Compute a node with no kernel of ours, so that the executor has to cut it into ggml's slices."""
    with Graph(threads, Executor(build.default_library(), [])) as sliced:
        expected = graph.compute(result)
        np.testing.assert_allclose(sliced.compute(result), expected, atol=tolerance * np.abs(expected).max())


@settings(max_examples=25)
@given(
    type_=st.sampled_from([F16, raw.GGML_TYPE_Q4_0, raw.GGML_TYPE_Q4_K]),
    rows=st.sampled_from([8, 72, 328]),
    tokens=st.sampled_from([1, 5, 70, 150]),
    matrices=st.tuples(few, few),
    repeats=st.tuples(few, few),
    threads=thread_counts,
)
def test_a_matmul_in_slices_is_ggmls(type_, rows, tokens, matrices, repeats, threads):
    with Graph() as graph:
        inputs = graph.random(F32, (512, tokens, *map(int, np.multiply(matrices, repeats))))
        assert_as_ggml(
            graph, graph.node(raw.ggml_mul_mat, graph.random(type_, (512, rows, *matrices)), inputs), threads
        )


@pytest.mark.parametrize("tokens", [1, 7, 200])
@pytest.mark.parametrize("type_", [raw.GGML_TYPE_Q4_0, raw.GGML_TYPE_Q4_K])
def test_repacked_weights_and_experts_can_be_sliced(type_, tokens):
    with Graph() as graph:
        layout = graph.repacking_buffer_type(type_, (512, 1040))
        if layout and raw.ggml_backend_buft_name(layout) != b"CPU_REPACK":
            pytest.skip("weights in this layout are never sliced")
        inputs = graph.random(F32, (512, tokens))
        # ggml rounds the inputs of its two repacked kernels in different ways, and a slice may get the other.
        assert_as_ggml(graph, graph.node(raw.ggml_mul_mat, graph.random(type_, (512, 1040), layout), inputs), 5, 0.01)
        ids = graph.tensor(np.arange(2 * tokens, dtype=np.int32) % 3, raw.GGML_TYPE_I32, (2, tokens))
        experts, inputs = graph.random(type_, (512, 336, 3), layout), graph.random(F32, (512, 1, tokens))
        assert_as_ggml(graph, graph.node(raw.ggml_mul_mat_id, experts, inputs, ids), 5, 0.01)


@settings(max_examples=25)
@given(seeds, few, few, few, st.sampled_from([1, 3, 20, 150]), st.sampled_from([0.0, 8.0]), thread_counts)
def test_attention_in_slices_is_ggmls(seed, slices, kv_heads, group, tokens, max_bias, threads):
    random, cells = np.random.default_rng(seed), 128
    with Graph() as graph:
        listed = random.integers(0, 200, (slices, cells), np.int32)
        result = graph.node(
            raw.ggml_flash_attn_ext_rows,
            graph.random(F32, (72, tokens, kv_heads * group, slices)),
            graph.random(F32, (72, 200, kv_heads)),
            graph.random(F32, (72, 200, kv_heads)),
            graph.random(F16, (cells, tokens, 1, slices)),
            graph.tensor(listed, raw.GGML_TYPE_I32, (cells, slices)),
            *(0.1, max_bias, 0.0),
        )
        raw.ggml_flash_attn_ext_add_sinks(result, graph.random(F32, (kv_heads * group,)))
        assert_as_ggml(graph, result, threads)


@settings(max_examples=40)
@given(seeds, thread_counts)
def test_a_chain_of_row_operations_is_right_wherever_its_tensors_overlap(seed, threads):
    """ggml gives a node the memory of dead tensors, at any offset."""
    random, shape = np.random.default_rng(seed), (300, 64)
    memory, size = random.normal(size=4 * 300 * 64).astype(np.float32), 300 * 64
    expected = memory.copy()

    def at(offset, made):
        made.data = memory.ctypes.data + 4 * int(offset)
        return made

    last, offset = at(0, tensor(np.zeros(shape, np.float32))), 0
    for _ in range(6):
        # A result is either in place, or apart from its own sources.
        free = [start for start in range(0, 3 * size + 1, size // 4) if abs(start - offset) >= size or start == offset]
        target, values = random.choice(free), expected[offset : offset + size].reshape(shape)
        if random.random() < 0.5:
            result, last = (
                values / np.sqrt(np.square(values).mean(1, keepdims=True)),
                node(raw.GGML_OP_RMS_NORM, shape, [last]),
            )
        else:
            bias = random.normal(size=(1, 64)).astype(np.float32)
            result, last = values + bias, node(raw.GGML_OP_ADD, shape, [last, tensor(bias)])
        last, offset = at(target, last), target
        expected[offset : offset + size] = result.ravel()
    with Graph(threads, Executor(build.default_library(), [NodeKind(raw.GGML_OP_RMS_NORM, F32)])) as graph:
        graph.run(graph.prepare(ctypes.pointer(last)))
    np.testing.assert_allclose(memory, expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["attention", "moe", "wide", "recurrent", "lfm2", "qwen35", "mrope"])
def test_logits_do_not_depend_on_the_number_of_threads(tiny, kind):
    def rows(n_threads):
        with model.context(n_ctx=1024, n_threads=n_threads) as context, context.slot() as slot:
            return [slot.eval([3 + token % 250 for token in range(count)]) for count in (500, 1, 7, 100)]

    with native.Model(tiny(kind)) as model:
        ours = rows(5)
        assert np.array_equal(ours, rows(2))
        np.testing.assert_allclose(ours, rows(1), atol=1e-3)


@pytest.mark.parametrize(("experts", "limit"), [(0, 6), (64, 8)])
def test_the_waits_in_a_layer_for_one_token(tmp_path, experts, limit):
    spec = importlib.util.spec_from_file_location(
        "random_model", Path(__file__).parents[2] / "profiling/random_model.py"
    )
    spec.loader.exec_module(random_model := importlib.util.module_from_spec(spec))

    def waits(layers):
        shape = random_model.Shape(layers, 1024, 32, 4, 128, 256 if experts else 8192, experts, min(experts, 8))
        random_model.write(path := tmp_path / f"{layers}.gguf", shape)
        with native.Model(path) as model, model.context(n_ctx=2048, n_threads=16) as context, context.slot() as slot:
            # At this depth attention is split among the threads, and merging its parts is one more wait.
            slot.eval([5] * 1100)
            before = context.executor.waits
            slot.eval([5])
            return context.executor.waits - before

    assert limit - 1 <= waits(2) - waits(1) <= limit


def test_a_backend_that_another_library_makes_is_left_alone():
    executor = Executor(build.default_library(), [])
    with Graph(2, executor) as adopted, Graph(2) as other:
        result = other.node(raw.ggml_mul_mat, other.random(F32, (512, 512)), other.random(F32, (512, 8)))
        other.compute(result)
        assert executor.counts() == {}
        adopted.compute(result)
        assert executor.counts() == {NodeKind(raw.GGML_OP_MUL_MAT, F32): (0, 1)}


def test_llama_cpps_abort_callback_and_thread_count_still_apply(tiny):
    with native.Model(tiny()) as model, model.context(n_threads=3) as context, context.slot() as slot:
        raw.llama_set_n_threads(context, 1, 1)
        slot.eval([5] * 100)
        assert (context.executor.waits, context.executor.n_threads) == (0, 1)
        abort = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(lambda _: True)
        raw.llama_set_abort_callback(context, ctypes.cast(abort, ctypes.c_void_p), None)
        with pytest.raises(DecodeError, match="status 2"):
            slot.eval([5])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_threads_of_its_own(tiny):
    def logits():
        with native.Model(tiny()) as model, model.context(n_threads=2) as context:
            return context.slot().eval([5] * 100)

    expected = logits()
    if not (child := os.fork()):
        try:
            os._exit(not np.array_equal(logits(), expected))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
