"""A real vision model, against llama-server on the same files."""

import pytest
from openai import OpenAI

from llamasrv import LLM, Choices
from llamasrv.models.projectors import find_projector
from llamasrv.profiling import servers
from tests.images.drawing import noise, shape, sign, user
from tests.support.baseline import NEEDS_BASELINE, baseline  # noqa: F401
from tests.support.servers import serving

pytestmark = NEEDS_BASELINE
NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOUR = user(shape("circle", "red"), "What colour is the circle?")


@pytest.fixture(scope="module")
def smolvlm():
    """Its projector comes with it."""
    with LLM(NAME, n_ctx=4096) as llm:
        yield llm


@pytest.fixture(scope="module")
def both(smolvlm, baseline):  # noqa: F811
    files = ["--model", str(smolvlm.model.path), "--mmproj", str(find_projector(NAME, smolvlm.model.path, None))]
    command = [str(baseline / "llama-server"), "--port", "{port}", "--threads", str(smolvlm.options["n_threads"])]
    with serving(smolvlm) as url, servers.serving("llama-server", command + files) as (_, native):
        yield [OpenAI(base_url=f"{root}/v1", api_key="k") for root in (url, "http://{}:{}".format(*native._address))]


@pytest.mark.parametrize(
    ("message", "word"), [(COLOUR, "red"), (user("What does the sign say?", sign("LLAMA")), "llama")], ids=["1", "2"]
)
def test_it_answers_as_llama_server_does(both, message, word):
    ours, theirs = (
        client.chat.completions.create(model="m", messages=[message], max_tokens=16, temperature=0, logprobs=True)
        for client in both
    )
    assert word in ours.choices[0].message.content.lower()
    assert ours.choices[0].message.content == theirs.choices[0].message.content
    assert ours.usage.prompt_tokens == theirs.usage.prompt_tokens
    first, expected = (reply.choices[0].logprobs.content[0].logprob for reply in (ours, theirs))
    assert first == pytest.approx(expected, abs=0.15)


def test_an_image_among_text_requests_and_under_a_constraint(smolvlm):
    chats = ["Is grass red, green or blue?", [COLOUR], [user(shape("circle", "blue"), "What colour is the circle?")]]
    results = smolvlm.batch(chats, output=Choices([" Red", " Green", " Blue"]), temperature=0)
    assert [result.parsed for result in results[1:]] == [" Red", " Blue"]
    assert results[0].finish_reason == "stop"


def test_the_thinnest_image_that_is_allowed(smolvlm):
    assert smolvlm.chat([user(noise(0, (200, 1)), "Describe it.")], max_tokens=1).usage.prompt_tokens > 64
