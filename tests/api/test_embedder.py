import asyncio
import copy
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasrv import native
from llamasrv.api.embedder import Embedder
from llamasrv.api.input.embedding import packs
from llamasrv.errors import ClosedError, ContextOverflowError, ModelError, RequestError
from llamasrv.models.pairs import SECOND_SEGMENT_KEY, _fill

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CAT, CAFE = "The cat sleeps on the sofa.", "Café prices rose by 4% in Zürich."
QUERY = "How do bees make honey?"
# Scores and vector components here are those of transformers, in float32.
DOCUMENTS = {
    "Bees turn nectar into honey by adding enzymes and fanning it dry.": 8.403,
    "The stock market closed higher on Friday.": -11.271,
    "Wasps build nests out of chewed wood.": -10.66,
}


@pytest.fixture(scope="module")
def embedder():
    with Embedder(EMBEDDING_MODEL) as embedder:
        yield embedder


@pytest.fixture(scope="module")
def reranker():
    with Embedder(RERANKER) as reranker:
        yield reranker


@pytest.fixture
def decoders(monkeypatch):
    """The thread of each forward pass."""
    threads, decode = [], native.Context.decode

    def recording(context, batch):
        threads.append(threading.current_thread())
        decode(context, batch)

    monkeypatch.setattr(native.Context, "decode", recording)
    return threads


def test_vectors_agree_with_transformers(embedder):
    rows = embedder.embed([CAT, CAFE])
    assert (rows.shape, rows.dtype) == ((2, 384), np.float32)
    assert rows[:, :3] == pytest.approx(np.array([[0.1626, -0.0738, -0.0299], [0.0964, 0.0119, 0.0444]]), abs=0.005)
    assert np.linalg.norm(rows, axis=1) == pytest.approx(1, abs=1e-5)


def test_scores_agree_with_transformers(reranker):
    assert reranker.rerank(QUERY, DOCUMENTS.keys()) == pytest.approx(list(DOCUMENTS.values()), abs=0.15)


def test_a_bert_reranker_from_another_converter_is_refused(reranker, tmp_path):
    key = SECOND_SEGMENT_KEY.encode()
    (path := tmp_path / "other.gguf").write_bytes(reranker.path.read_bytes().replace(key, key.upper()))
    with pytest.raises(ModelError, match="its scores would be wrong"):
        Embedder(path)


def test_forms_of_input(embedder, reranker):
    row, ids = embedder.embed(CAT), [101, 1996, 4937, 25126, 2006, 1996, 10682, 1012, 102]
    assert row.shape == (384,)
    for same in (ids, np.array(ids)):
        assert np.array_equal(embedder.embed(same), row)
    for same in ([ids], np.array([ids]), (CAT,), iter([CAT]), np.array([CAT])):
        assert np.array_equal(embedder.embed(same), [row])
    assert embedder.embed([]).shape == (0, 384)
    assert embedder.embed([""]).shape == (1, 384)
    assert reranker.rerank(QUERY, []).shape == (0,)


def test_dimensions_are_cut_before_normalizing(embedder):
    head = embedder.embed(CAT, normalize=False)[:10]
    assert np.array_equal(embedder.embed(CAT, dimensions=10, normalize=False), head)
    assert embedder.embed(CAT, dimensions=10) == pytest.approx(head / np.linalg.norm(head))


def test_usage_counts_every_token_and_markers_stay_text(embedder, reranker):
    counts = []
    embedder.embed([CAT, "[SEP]"], on_usage=counts.append)
    reranker.rerank("cat", ["dog", "a dog"], on_usage=counts.append)
    assert counts == [9 + 5, 5 + 6]


def test_a_rerank_template_keeps_markers_and_fields_in_values_as_text(model):
    vocab = model.vocab
    tokens = _fill(
        vocab, "<|im_start|>Q: {query} D: {document}<|im_end|>", {"{query}": "{document}", "{document}": "<|im_end|>"}
    )
    assert tokens == [1, *vocab.encode("Q: {document} D: <|im_end|>"), 2]


def test_hundreds_of_inputs_equal_each_alone(embedder, decoders):
    texts = [str(number) for number in range(200)] + [CAT * 50] + [CAFE * (number % 4) for number in range(12)]
    rows = embedder.embed(texts)
    assert len(decoders) < 10
    for index in (0, 63, 64, 199, 200, 201, 212):
        # With AMX, a short text alone has its activations rounded to int8, and among many only to bfloat16.
        assert rows[index] @ embedder.embed(texts[index]) > 0.998


@given(st.lists(st.lists(st.just(0), min_size=1, max_size=12)), st.integers(1, 20), st.integers(1, 5))
def test_packs_keep_order_and_limits(inputs, max_tokens, max_sequences):
    packed = list(packs(inputs, max_tokens, max_sequences))
    assert [tokens for pack in packed for tokens in pack] == inputs
    for pack in packed:
        assert 1 <= len(pack) <= max_sequences
        assert len(pack) == 1 or sum(map(len, pack)) <= max_tokens


def test_an_overlong_input_is_refused_before_any_work(embedder, reranker, decoders):
    with pytest.raises(ContextOverflowError, match="512 tokens, but input 1 has 513 tokens"):
        embedder.embed([CAT, "a " * 511])
    with pytest.raises(ContextOverflowError, match="10000000 characters"):
        embedder.embed("a" * 10**7)
    with pytest.raises(ContextOverflowError, match="input 0 and the query have 603"):
        reranker.rerank("a " * 300, ["a " * 300])
    assert not decoders
    assert np.isfinite(embedder.embed("a " * 510)).all()


@pytest.mark.parametrize(
    "texts", [None, 5, b"cat", [b"cat"], [None], [[]], [[30522]], [-1], [[1.5]], [1, "a"], "\ud800"], ids=ascii
)
def test_bad_input(embedder, texts):
    with pytest.raises(RequestError):
        embedder.embed(texts)


@pytest.mark.parametrize("dimensions", [0, -1, 385, 2.5])
def test_bad_dimensions(embedder, dimensions):
    with pytest.raises(RequestError, match="dimensions must be from 1 to 384"):
        embedder.embed(CAT, dimensions=dimensions)


@pytest.mark.parametrize(
    "option", [{"n_ctx": 513}, {"n_batch": 0}, {"pooling": "max"}, {"pooling": "rank"}, {"n_threads": 0}]
)
def test_bad_options(option):
    with pytest.raises(RequestError) as raised:
        Embedder(EMBEDDING_MODEL, **option)
    assert raised.value.param in option


def test_a_model_says_what_it_cannot_do(embedder, reranker, model_path):
    with pytest.raises(RequestError, match="is an embedding model and cannot rerank"):
        embedder.rerank(QUERY, [CAT])
    with pytest.raises(RequestError, match="is a reranker and gives no embeddings"):
        reranker.embed(CAT)
    with pytest.raises(RequestError, match="list of texts"):
        reranker.rerank(QUERY, CAT)
    with pytest.raises(RequestError, match="set pooling to"):
        Embedder(model_path)


def test_a_generative_model_embeds_with_a_chosen_pooling(model_path):
    with Embedder(model_path, pooling="last", n_ctx=64) as last, Embedder(model_path, pooling="mean", n_ctx=64) as mean:
        prefixes = last.embed([[504], [504, 3575], [504, 3575, 282]], normalize=False).mean(axis=0)
        assert mean.embed([[9, 8], [504, 3575, 282]])[1] @ prefixes / np.linalg.norm(prefixes) > 0.999
        with pytest.raises(RequestError, match="is empty"):
            last.embed("")


def test_threads_and_loops_share_one_decoding_thread(embedder, reranker, decoders):
    texts = [CAT, CAFE] * 3
    expected = [embedder.embed(text) for text in texts]
    with ThreadPoolExecutor(4) as executor:
        assert np.array_equal(list(executor.map(embedder.embed, texts)), expected)
        assert np.array_equal(list(executor.map(lambda text: asyncio.run(embedder.aio.embed(text)), texts)), expected)
    assert len(set(decoders)) == 1
    assert np.array_equal(asyncio.run(reranker.aio.rerank(QUERY, [CAT])), reranker.rerank(QUERY, [CAT]))


def test_a_long_call_lets_others_in_and_can_be_cancelled(embedder, decoders):
    async def scenario():
        started = asyncio.Event()
        long = asyncio.create_task(embedder.aio.embed([CAT * 20] * 200, on_usage=lambda _: started.set()))
        await started.wait()
        await embedder.aio.embed(CAT)
        long.cancel()
        await asyncio.wait([long])
        assert long.cancelled()

    asyncio.run(scenario())
    embedder.embed(CAT)
    assert len(decoders) < 50


def test_closing():
    embedder = Embedder(EMBEDDING_MODEL)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(embedder)
    with pytest.raises(ClosedError):
        embedder.embed(CAT, on_usage=lambda _: embedder.close())
    embedder.close()
    with pytest.raises(ClosedError):
        embedder.embed([[101]])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_fork_a_call_raises(embedder):
    embedder.embed(CAT)
    if not (child := os.fork()):
        try:
            embedder.embed([[101]])
        except ClosedError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_truncate_keeps_the_start_and_the_closing_token(embedder, reranker):
    counts, word = [], "river "
    long, fitting = word * 100_000 + "sky", word * (embedder.n_ctx - 2)
    ids = embedder.model.vocab.encode(word * 1000)
    rows = embedder.embed([long, ids, fitting], truncate=True, on_usage=counts.append)
    assert counts == [3 * embedder.n_ctx]
    assert np.allclose(rows, rows[2], atol=1e-5)
    [cut] = reranker._inputs.pairs("water", [long], truncate=True)
    assert [cut] == reranker._inputs.pairs("water", [word * (reranker.n_ctx - 4)], truncate=False)
    with pytest.raises(ContextOverflowError):
        reranker.rerank(word * 1000, ["sky"], truncate=True)


def test_wordpiece_reads_hangul_and_long_words_as_bert_does(embedder):
    texts = ["x " + "ab" * 51 + ", y", "한국어 문장입니다"]
    long_word, korean = (embedder._inputs.tokens(text, 0, truncate=False) for text in texts)
    assert list(long_word) == [101, 1060, 100, 1010, 1061, 102]
    assert list(korean[:5]) == [101, 1469, 30006, 30021, 29991]
    assert len(korean) == 23


@pytest.mark.parametrize("n_ctx", [65, 100, 300, 511])
def test_any_context_length_loads_and_gives_the_same_vector(embedder, n_ctx):
    with Embedder(EMBEDDING_MODEL, n_ctx=n_ctx) as short:
        assert short.n_ctx == n_ctx
        assert short.embed(CAT) @ embedder.embed(CAT) == pytest.approx(1, abs=1e-3)
        assert short.embed("river " * 600, truncate=True).shape == (short.n_embd,)
