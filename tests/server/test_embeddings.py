import base64

import httpx
import numpy as np
import openai
import pytest

from llamasrv import Embedder
from tests.server.forcing import HELLO, TOO_LONG, strict_client
from tests.support.servers import serving

TEXTS = ["A cat sleeps.", "Oslo is the capital of Norway.", "Stocks fell."]


@pytest.fixture(scope="module")
def embedder():
    with Embedder("sentence-transformers/all-MiniLM-L6-v2") as embedder:
        yield embedder


@pytest.fixture(scope="module")
def embedding_url(embedder):
    with serving(embedder) as url:
        yield url


@pytest.fixture(scope="module")
def rerank_url():
    with Embedder("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker, serving(reranker) as url:
        yield f"{url}/v1/rerank"


def test_floats_and_base64_match_the_python_api(embedder, embedding_url):
    expected = embedder.embed(TEXTS)
    floats = strict_client(embedding_url).embeddings.create(model="any", input=TEXTS, encoding_format="float")
    packed = httpx.post(f"{embedding_url}/v1/embeddings", json={"input": TEXTS, "encoding_format": "base64"}).json()
    # Unless told otherwise, the SDK asks for base64 and unpacks it.
    default = openai.OpenAI(base_url=f"{embedding_url}/v1", api_key="none").embeddings.create(model="any", input=TEXTS)
    np.testing.assert_allclose([item.embedding for item in floats.data], expected, atol=1e-6)
    np.testing.assert_allclose([item.embedding for item in default.data], expected, atol=1e-6)
    np.testing.assert_allclose(np.frombuffer(base64.b64decode(packed["data"][2]["embedding"]), "<f4"), expected[2])
    assert floats.usage.prompt_tokens == 6 + 9 + 5


def test_openais_token_ids_are_refused_with_the_fix(embedding_url):
    hello_world = [[15339, 1917]]
    refusal = httpx.post(f"{embedding_url}/v1/embeddings", json={"input": hello_world})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "input")
    assert "check_embedding_ctx_length=False" in refusal.text
    assert httpx.post(f"{embedding_url}/embedding", json={"content": hello_world}).status_code == 200


@pytest.mark.parametrize(
    ("given", "count"), [("a", 1), ([101, 1037, 102], 1), ([[101, 1037, 102]], 1), (["a"] * 200, 200)]
)
def test_each_form_of_input_with_dimensions(embedder, embedding_url, given, count):
    reply = strict_client(embedding_url).embeddings.create(
        model="m", input=given, dimensions=8, encoding_format="float"
    )
    assert [item.index for item in reply.data] == list(range(count))
    np.testing.assert_allclose(reply.data[-1].embedding, embedder.embed("a", dimensions=8), atol=0.02)


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"input": []}, "input", None),
        ({"input": [[]]}, "input", None),
        ({"input": ["a"] * 2049}, "input", None),
        ({"input": [100257]}, "input", None),
        ({"input": ["a", TOO_LONG]}, "input", "context_length_exceeded"),
        ({"dimensions": 385}, "dimensions", None),
        ({"encoding_format": "int8"}, "encoding_format", None),
    ],
)
def test_bad_input_is_a_400_that_names_the_field(embedding_url, fields, param, code):
    with pytest.raises(openai.BadRequestError) as caught:
        strict_client(embedding_url).embeddings.create(model="any", input="a", extra_body=fields)
    assert (caught.value.param, caught.value.code) == (param, code)


def test_rerank_puts_the_best_first(rerank_url):
    body = {"query": "Where is Oslo?", "documents": [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]]}
    every = httpx.post(rerank_url, json=body).json()["results"]
    assert httpx.post(rerank_url, json={**body, "top_n": 0}).json()["results"] == []
    tei = httpx.post(rerank_url, json={"query": body["query"], "texts": body["documents"]}).json()
    assert tei == [{"index": one["index"], "score": pytest.approx(one["relevance_score"], abs=0.1)} for one in every]
    (best,) = httpx.post(rerank_url, json={**body, "top_n": 1, "return_documents": True}).json()["results"]
    scores = [result["relevance_score"] for result in every]
    assert (len(scores), scores) == (3, sorted(scores, reverse=True))
    assert best == {"index": 1, "relevance_score": scores[0], "document": {"text": TEXTS[1]}}


def test_a_model_says_what_it_cannot_do(url, embedding_url, rerank_url):
    for address, body, words in [
        (f"{url}/v1/embeddings", {"input": "a"}, "cannot embed"),
        (f"{embedding_url}/v1/rerank", {"query": "a", "documents": ["b"]}, "cannot rerank"),
        (f"{embedding_url}/v1/chat/completions", {"messages": HELLO}, "cannot generate"),
        (rerank_url.replace("rerank", "embeddings"), {"input": "a"}, "gives no embeddings"),
    ]:
        reply = httpx.post(address, json=body)
        assert reply.status_code == 400
        assert words in reply.json()["error"]["message"]


def test_an_embedding_model_tokenizes_too(embedding_url):
    assert httpx.post(f"{embedding_url}/extras/tokenize", json={"input": "a"}).json() == {"tokens": [101, 1037, 102]}
