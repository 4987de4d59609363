"""Whole models on our kernels, against ggml's."""

import numpy as np
import pytest

from llamasrv import LLM, Embedder, native
from llamasrv.models import resolve
from llamasrv.native.kernels import build
from llamasrv.profiling.bench import tasks
from tests.conftest import SMALL_MODEL

pytestmark = pytest.mark.usefixtures("our_kernels")

TEXT = "The harbour froze in January, and the ferry stayed in port until the ice broke up in March. " * 6
# Where a text repeats, the model is sure of nearly every token, and the one or two others decide the KL divergence.
PROSE = " ".join(prompt for task in tasks.load() for prompt in task.prompts)


@pytest.fixture
def model(model_path, our_kernels):
    with native.Model(model_path) as model:
        yield model


def declined(context):
    """Return the kinds of node that were left to ggml, other than row operations, some of which are on narrow rows."""
    counts = context.executor.counts()
    assert any(count.taken for count in counts.values())
    return {str(kind) for kind, count in counts.items() if count.declined} - {"f32 row operation"}


def logprobs(model, **options):
    """Return logprobs from prefill, from single-token decoding, and from ragged batches of two forked sequences."""
    tokens, rows = model.vocab.encode(PROSE), []
    with model.context(n_ctx=512, **options) as context:
        batch = native.Batch(context)
        for chunks in [(0, 0, 90)], [(0, 90, 1)], [(0, 91, 1)], [(0, 92, 5), (1, 92, 2)], [(0, 97, 3), (1, 94, 3)]:
            batch.clear()
            wanted = [batch.add(tokens[at : at + n], seq=seq, position=at, outputs=min(n, 64)) for seq, at, n in chunks]
            context.decode(batch)
            rows += [context.logits(index) for indices in wanted for index in indices]
            if context.length(0) == 92:
                context.copy(0, 1)
    return np.array(rows) - np.logaddexp.reduce(rows, axis=1, keepdims=True)


def kl_divergence(exact, other):
    return (np.exp(exact) * (exact - other)).sum(axis=1).mean()


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_kl_divergence_on_a_real_model_is_close_to_that_of_ggml_kernels(model, cache):
    exact = logprobs(model, own_kernels=False, flash_attn=False, type_k="f32", type_v="f32")
    ours, theirs = (logprobs(model, own_kernels=own, type_k=cache, type_v=cache) for own in (True, False))
    assert not np.array_equal(ours, theirs)
    assert kl_divergence(exact, ours) < min(2 * kl_divergence(exact, theirs), 0.01)


@pytest.mark.parametrize("quantization", ["Q8_0", "Q4_0", "F16"])
@pytest.mark.parametrize("kind", ["attention", "moe", "window", "wide", "recurrent", "lfm2", "qwen35", "mrope"])
def test_each_architecture_gives_ggmls_logits(tiny, tmp_path, kind, quantization):
    def rows(context):
        with context.slot() as slot:
            return np.array([slot.eval(list(range(3, 3 + count))) for count in (70, 1, 1, 5, 2, 2, 3, 9, 9)])

    native.quantize(tiny(kind), tmp_path / "model.gguf", quantization)
    with native.Model(tmp_path / "model.gguf") as model:
        context = model.context(n_ctx=256, n_threads=2)
        ours, theirs = rows(context), rows(model.context(n_ctx=256, n_threads=1, own_kernels=False))
        taken = {str(kind) for kind, count in context.executor.counts().items() if count.taken}
        # Mamba's matrix for the time step is only four wide.
        assert declined(context) == ({"f16 matmul"} if kind == "recurrent" else set())
    assert f"{quantization.lower()} matmul" in taken
    assert (f"{quantization.lower()} expert matmul" in taken) == (kind == "moe")
    assert ("f32 delta net" in taken) == (kind == "qwen35")
    assert ("f16 attention" in taken) == (kind != "recurrent")
    # Rounding can tip a router's near-tie, which sends that token to another expert. ggml's own does so too.
    average = np.median if kind == "moe" else np.mean
    assert average(np.abs(ours - theirs).mean(axis=1)) < 0.05 * theirs.std()


def test_logits_do_not_depend_on_how_a_prompt_is_chunked(model):
    def last_row(sizes):
        with model.context(n_ctx=512) as context, context.slot() as slot:
            return [slot.eval(tokens[len(slot) :][:size]) for size in sizes][-1]

    tokens = model.vocab.encode(TEXT * 3)
    small = [1, 2, 3, 13, 30, 1]
    if build.default_library().build == "AMX":  # It has one kernel for small batches, and one for large ones.
        assert np.array_equal(last_row([25] * 4), last_row([32, 18, *small]))
        assert np.array_equal(last_row([300]), last_row([170, 80, 50]))
    else:
        assert np.array_equal(last_row([300]), last_row([170, 80, *small]))


@pytest.mark.slow
def test_a_q4_k_m_model_uses_the_kernels_by_default():
    with LLM(resolve(f"{SMALL_MODEL}:Q4_K_M"), n_ctx=256) as llm:
        assert "Paris" in llm.chat("What is the capital of France?", max_tokens=16, temperature=0).text
        context = llm.runtime.engine._stepper.runner.context
        assert context.has_own_matmul
        assert declined(context) == set()
        assert {"q4_K matmul", "q6_K matmul", "q5_0 matmul"} < set(map(str, context.executor.counts()))


def test_an_embedder_can_turn_the_kernels_off(model_path):
    def embedded(**options):
        with Embedder(model_path, pooling="mean", n_ctx=128, **options) as embedder:
            return embedder.embed([TEXT[:90]])[0]

    ours, theirs = embedded(), embedded(own_kernels=False)
    assert not np.array_equal(ours, theirs)
    assert ours @ theirs > 0.999
