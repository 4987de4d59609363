"""Our kernels against NumPy on nodes made here, and against ggml's on a real model."""

import ctypes
import logging
import mmap
import shutil

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv import LLM, Embedder, native
from llamasrv.native import _kernels, machine, raw
from llamasrv.profiling import tasks

pytestmark = pytest.mark.skipif(bool(_kernels.why_unsuited()), reason="this machine cannot run them")

Q8_0 = gguf.GGMLQuantizationType.Q8_0
TYPES = {"float32": raw.GGML_TYPE_F32, "float16": raw.GGML_TYPE_F16, "int32": raw.GGML_TYPE_I32}
TEXT = "The harbour froze in January, and the ferry stayed in port until the ice broke up in March. " * 6
# Where a text repeats, the model is sure of nearly every token, and the one or two others decide a divergence.
PROSE = " ".join(prompt for task in tasks.load() for prompt in task.prompts)
seeds, thread_counts = st.integers(0, 2**32), st.integers(1, 7)


@pytest.fixture(scope="module", params=_kernels.runnable_builds())
def kernels(request):
    return _kernels.load(request.param)


class Custom(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)),
        ("threads", ctypes.c_int),
        ("argument", ctypes.c_void_p),
    )


def fenced(array):
    """A copy that ends at a page which cannot be touched, so that going past its end would crash the test."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def tensor(array, op=raw.GGML_OP_NONE, sources=()):
    """Bytes stand for Q8_0 blocks."""
    made = raw.ggml_tensor(type=TYPES.get(array.dtype.name, raw.GGML_TYPE_Q8_0), data=array.ctypes.data, op=op)
    spare = 4 - array.ndim
    made.ne[:], made.nb[:] = [*array.shape[::-1], *[1] * spare], [*array.strides[::-1], *[array.nbytes] * spare]
    if array.dtype == np.uint8:
        made.ne[0], made.nb[0] = made.ne[0] // 34 * 32, 34
    for index, source in enumerate(sources):
        made.src[index] = None if source is None else ctypes.pointer(tensor(source))
    made.array = array
    return made


def is_taken(kernels, node):
    assert kernels(node, True, None) is False
    return node.op == raw.GGML_OP_CUSTOM


def computed(kernels, node, threads):
    assert is_taken(kernels, node)
    custom = Custom.from_buffer(node.op_params)
    for thread in reversed(range(threads)):
        custom.kernel(ctypes.addressof(node), thread, threads, custom.argument)
    return node.array


def product(weights, inputs):
    result = fenced(np.full((*inputs.shape[:-1], len(weights)), np.nan, np.float32))
    return tensor(result, raw.GGML_OP_MUL_MAT, [fenced(weights), fenced(inputs)])


def operands(seed, rows, width, tokens):
    random = np.random.default_rng(seed)
    weights = gguf.quantize(random.normal(size=(rows, width)).astype(np.float32), Q8_0)
    weights[0, 2:4] = 128, 127  # The extremes of a byte. Files may hold -128, though rounding never gives it.
    inputs = random.normal(size=(tokens, width)) * 10 ** random.uniform(-2, 3, (tokens, 1))
    inputs[0, :32] = 0
    return weights, inputs.astype(np.float32)


def rounded(inputs):
    blocks = inputs.reshape(len(inputs), -1, 32)
    largest = np.abs(blocks).max(axis=2, keepdims=True)
    levels = np.rint(blocks * (np.float32(127) / np.where(largest, largest, 1)))
    return (levels * (largest / 127).astype(np.float16).astype(float)).reshape(inputs.shape)


@settings(max_examples=60)
@given(seeds, st.integers(1, 9), st.sampled_from([1, 2, 3, 18, 64, 450]), st.integers(1, 150), thread_counts)
def test_products_are_right_and_the_same_in_any_batch(kernels, seed, panels, blocks, tokens, threads):
    weights, inputs = operands(seed, 16 * panels, 32 * blocks, tokens)
    result, exact = computed(kernels, product(weights, inputs), threads), gguf.dequantize(weights, Q8_0).astype(float)
    magnitude = np.einsum("tk,rk->tr", np.abs(inputs), np.abs(exact))
    assert np.all(np.abs(result - np.einsum("tk,rk->tr", rounded(inputs), exact)) <= 1e-6 * magnitude)
    assert np.array_equal(result[-1:], computed(kernels, product(weights, inputs[-1:]), 1))


def test_the_largest_products_do_not_saturate(kernels):
    weights = gguf.quantize(np.full((16, 32), 127, np.float32), Q8_0)
    weights[8:, 2:] = 128
    inputs = np.float32([[127] * 32, [-127] * 32])
    expected = 32 * np.outer([127, -127], [127] * 8 + [-128] * 8)
    assert np.array_equal(computed(kernels, product(weights, inputs), 1), expected)


def test_products_that_they_do_not_suit_are_left_to_ggml(kernels):
    weights, inputs = operands(0, 32, 64, 2)
    rearranged, strided = product(weights, inputs), product(weights, inputs)
    rearranged.src[0].contents.extra = 8
    strided.src[1].contents.nb[1] *= 2
    others = [(weights[:20], inputs), (weights, inputs.astype(np.float16)), (np.zeros((32, 64), np.float16), inputs)]
    others += [(weights.reshape(2, 16, -1), inputs)]
    assert not any(is_taken(kernels, node) for node in [rearranged, strided, *(product(*pair) for pair in others)])


def attention(queries, keys, values, mask, cells=None):
    """Each array is by slice, head, row and width, as ggml has them."""
    slices, heads, tokens, _ = queries.shape
    result = fenced(np.full((slices, tokens, heads, values.shape[-1]), np.nan, np.float32))
    # In llama.cpp's cache a row holds all heads.
    cache = [fenced(part.swapaxes(1, 2)).swapaxes(1, 2) for part in (keys, values)]
    sources = [fenced(queries), *cache, fenced(mask), None, None if cells is None else fenced(cells)]
    node = tensor(result, raw.GGML_OP_FLASH_ATTN_EXT, sources)
    node.op_params[0] = np.float32(0.125).view(np.int32)
    return node


def attention_operands(seed, slices=1, cache_heads=1, sharing=1, tokens=1, widths=(64, 64), columns=256, seen=0.5):
    random = np.random.default_rng(seed)
    queries = random.normal(0, 10 ** random.uniform(-1, 1.5), (slices, cache_heads * sharing, tokens, widths[0]))
    keys, values = (random.normal(size=(1, cache_heads, columns, width)).astype(np.float16) for width in widths)
    shape = slices, 1, tokens, columns
    mask = np.where(random.random(shape) < seen, random.normal(size=shape), -np.inf)
    return queries.astype(np.float32), keys, values, mask.astype(np.float16)


@settings(max_examples=80)
@given(
    seed=seeds,
    threads=thread_counts,
    has_cells=st.booleans(),
    slices=st.integers(1, 3),
    cache_heads=st.integers(1, 3),
    sharing=st.integers(1, 9),
    tokens=st.integers(1, 12) | st.just(70),
    widths=st.sampled_from([(64, 64), (128, 128), (192, 128), (256, 256)]),
    columns=st.sampled_from([16, 48, 256, 400]),
    seen=st.sampled_from([0.01, 0.5, 1]),
)
def test_attention_is_right(kernels, seed, threads, has_cells, **shape):
    queries, keys, values, mask = attention_operands(seed, **shape)
    order = np.tile(np.arange(shape["columns"], dtype=np.int32), (shape["slices"], 1))
    order = np.random.default_rng(seed).permuted(order, axis=1) if has_cells else order
    by_column = [part[0][:, order].swapaxes(0, 1).repeat(shape["sharing"], 1).astype(float) for part in (keys, values)]
    scores = 0.125 * np.einsum("shtw,shcw->shtc", queries, by_column[0]) + mask
    weights = np.exp(scores - scores.max(axis=3, keepdims=True, initial=-1e9))
    weights /= np.maximum(weights.sum(axis=3, keepdims=True), 1)
    # Cells that nobody sees may hold anything.
    unseen = np.setdiff1d(order, order[np.isfinite(mask).any(axis=(1, 2))])
    keys[:, :, unseen] = values[:, :, unseen] = np.nan
    result = computed(kernels, attention(queries, keys, values, mask, order if has_cells else None), threads)
    np.testing.assert_allclose(result, np.einsum("shtc,shcw->sthw", weights, by_column[1]), atol=2e-4)


def test_attention_that_they_do_not_suit_is_left_to_ggml(kernels):
    queries, keys, values, mask = usual = attention_operands(0)
    alibi, softcap, sinks = (attention(*usual) for _ in range(3))
    alibi.op_params[1] = softcap.op_params[2] = np.float32(8).view(np.int32)
    sinks.src[4] = sinks.src[0]
    others = [attention_operands(0, widths=(96, 96)), attention_operands(0, columns=20)]
    others += [(queries, keys.astype(np.float32), values, mask), (queries, keys, values.astype(np.float32), mask)]
    assert not any(is_taken(kernels, node) for node in [alibi, softcap, sinks, *(attention(*one) for one in others)])


def logprobs(model, **options):
    """Within a prompt, after single tokens, and for a ragged batch of two sequences that share cells."""
    tokens, rows = model.vocab.encode(PROSE), []
    with model.context(n_ctx=512, **options) as context:
        batch = native.Batch(context)
        for runs in [(0, 0, 90)], [(0, 90, 1)], [(0, 91, 1)], [(0, 92, 5), (1, 92, 2)], [(0, 97, 3), (1, 94, 3)]:
            batch.clear()
            wanted = [batch.add(tokens[at : at + n], seq=seq, position=at, outputs=min(n, 64)) for seq, at, n in runs]
            context.decode(batch)
            rows += [context.logits(index) for indices in wanted for index in indices]
            if context.length(0) == 92:
                context.copy(0, 1)
    return np.array(rows) - np.logaddexp.reduce(rows, axis=1, keepdims=True)


def test_a_real_model_differs_from_ggmls_kernels_no_more_than_they_do_among_themselves(model):
    def divergence(one):
        return (np.exp(exact) * (exact - one)).sum(axis=1).mean()

    exact = logprobs(model, own_kernels=False, flash_attn=False, type_k="f32", type_v="f32")
    ours, theirs = logprobs(model), logprobs(model, own_kernels=False)
    assert not np.array_equal(ours, theirs)
    assert divergence(ours) < min(2 * divergence(theirs), 0.01)


@pytest.mark.parametrize("kind", ["attention", "moe", "wide", "recurrent", "lfm2", "qwen35", "mrope"])
def test_each_architecture_gives_ggmls_logits(tiny, tmp_path, kind):
    def rows(**options):
        with model.context(n_ctx=256, n_threads=1, **options) as context, context.slot() as slot:
            return np.array([slot.eval(list(range(3, 3 + count))) for count in (70, 1, 1, 5)])

    native.quantize(tiny(kind), tmp_path / "q8.gguf", "Q8_0")
    with native.Model(tmp_path / "q8.gguf") as model:
        ours, theirs = rows(), rows(own_kernels=False)
    assert np.abs(ours - theirs).mean() < 0.05 * theirs.std()


def test_a_sequences_logits_are_the_same_however_it_is_cut_into_passes(model):
    def last_row(sizes):
        with model.context(n_ctx=256) as context, context.slot() as slot:
            return [slot.eval(tokens[len(slot) :][:size]) for size in sizes][-1]

    tokens = model.vocab.encode(TEXT * 2)
    with model.context(n_ctx=8) as context:
        if not context._has_own_products:
            pytest.skip("ggml multiplies these weights")
    assert np.array_equal(last_row([140]), last_row([70, 50, 1, 2, 3, 13, 1]))


def test_an_embedder_can_do_without_them(model_path):
    def embedded(**options):
        with Embedder(model_path, pooling="mean", n_ctx=128, **options) as embedder:
            return embedder.embed([TEXT[:90]])[0]

    ours, theirs = embedded(), embedded(own_kernels=False)
    assert not np.array_equal(ours, theirs)
    assert ours @ theirs > 0.999


def test_without_a_compiler_ggmls_serve_and_the_log_says_why(model_path, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(_kernels, "callback", _kernels.callback.__wrapped__)
    with caplog.at_level(logging.WARNING), LLM(model_path, n_ctx=64) as llm:
        assert llm.complete("1, 2, 3,", max_tokens=2, temperature=0).text == " 4"
    assert "C compiler" in caplog.text


@pytest.mark.parametrize(
    ("flags", "builds"),
    [
        ("avx2 f16c fma avx512f avx512bw avx512_vnni", ["AVX-512", "AVX2"]),
        ("avx2 f16c fma avx512f avx512bw", ["AVX2"]),
        ("avx f16c fma", []),
    ],
)
def test_a_processor_gets_the_builds_that_it_can_run(monkeypatch, flags, builds):
    monkeypatch.setattr(machine, "cpu_flags", lambda: set(flags.split()))
    assert _kernels.runnable_builds() == builds


def test_an_image_gets_every_build_and_then_needs_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setattr(_kernels, "FOLDER", shutil.copytree(_kernels.FOLDER, tmp_path / "kernels"))
    _kernels.preinstall()
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CC", "no-such-compiler")
    assert all(map(_kernels.load, _kernels.BUILDS))


def test_they_need_no_writable_cache_folder(monkeypatch):
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", "/proc/none")
    assert is_taken(_kernels.load("AVX2"), product(*operands(0, 16, 32, 1)))
