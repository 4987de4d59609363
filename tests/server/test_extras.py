import httpx
import pytest


def test_text_goes_to_tokens_and_back(url, model):
    text = "Grüße   🦙\n"
    tokens = httpx.post(f"{url}/extras/tokenize", json={"input": text + "<|im_end|>"}).json()["tokens"]
    assert tokens == [*model.vocab.encode(text), model.vocab.markers["<|im_end|>"]]
    assert httpx.post(f"{url}/extras/tokenize/count", json={"input": text}).json() == {"count": len(tokens) - 1}
    assert httpx.post(f"{url}/extras/detokenize", json={"tokens": tokens}).json() == {"text": text}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("detokenize", {"tokens": [-1]}),
        ("detokenize", {"tokens": [2**70]}),
        ("tokenize", {"input": 1}),
        ("tokenize", {}),
    ],
)
def test_bad_input_is_a_400(url, route, body):
    reply = httpx.post(f"{url}/extras/{route}", json=body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
