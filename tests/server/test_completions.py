import httpx
import numpy as np
import openai
import pytest

from tests.server.forcing import TOO_LONG, literal

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

PROMPT = "The capital of France is"


def post(url, **body):
    """The SDK's own types allow neither the null first score nor the null finish reason that OpenAI sends."""
    return httpx.post(f"{url}/v1/completions", json=body, timeout=None).raise_for_status().json()


@pytest.fixture
def lenient(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_sixteen_tokens_by_default(client):
    reply = client.completions.create(model="any", prompt=PROMPT, temperature=0, extra_body={"ignore_eos": True})
    assert reply.choices[0].text.startswith(" Paris")
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")


def test_echo_scores_each_token_from_the_position_before(url, model):
    tokens = model.vocab.encode(PROMPT)
    (choice,) = post(url, prompt=tokens, echo=True, logprobs=1, max_tokens=0)["choices"]
    scores = choice["logprobs"]
    assert choice["text"] == "".join(scores["tokens"]) == PROMPT
    assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
    assert scores["text_offset"] == [0, 3, 11, 14, 21]
    with model.context(n_ctx=64) as context:
        logits = context.slot().eval(tokens[:-1]).astype(np.float64)
    assert scores["token_logprobs"][-1] == pytest.approx(logits[tokens[-1]] - np.logaddexp.reduce(logits), abs=0.15)


def test_streamed_choices_add_up_to_the_unstreamed_ones(lenient):
    ask = {"model": "any", "prompt": ["a", "b"], "n": 2, "echo": True, "logprobs": 0, "temperature": 0}
    ask["extra_body"] = {"grammar": literal(" 🦙!")}
    whole = lenient.completions.create(**ask)
    *chunks, last = lenient.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    assert [choice.text for choice in whole.choices] == ["a 🦙!", "a 🦙!", "b 🦙!", "b 🦙!"]
    assert (last.choices, last.usage.prompt_tokens) == ([], 2)
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [at for part in parts for at in part.logprobs.text_offset] == choice.logprobs.text_offset
        assert [part.finish_reason for part in parts if part.finish_reason] == ["stop"]


def test_a_stop_string_is_left_out(client):
    (choice,) = client.completions.create(model="any", prompt=PROMPT, temperature=0, stop="ris").choices
    assert (choice.text, choice.finish_reason) == (" Pa", "stop")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"suffix": "x"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [10**9]}, "prompt"),
        ({"prompt": TOO_LONG}, "prompt"),
        ({"logprobs": -1}, "logprobs"),
    ],
)
def test_bad_input_is_a_400_that_names_the_field(client, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="any", prompt="a", stream=True, extra_body=fields)
    assert caught.value.param == param
