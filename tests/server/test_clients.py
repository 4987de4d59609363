"""Third-party clients against the server. They are large, so they are installed in a cached virtual environment."""

import json

import pytest
from huggingface_hub import snapshot_download

from llamasrv import LLM
from tests.conftest import SMALL_MODEL
from tests.server.forcing import strict_client
from tests.server.isolation import PROGRAMS, python_with, run_isolated
from tests.support.servers import serving

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

QUIET = {
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",  # Or it loads any .env file above it.
}


@pytest.fixture(scope="module")
def python():
    return python_with(PROGRAMS / "requirements.txt")


@pytest.fixture
def run(python, url, tmp_path):
    def run(program, *arguments):
        run_isolated([python, PROGRAMS / "run.py", PROGRAMS / program, url, *arguments], tmp_path, QUIET)

    return run


def test_langchain_with_tools(run):
    run("with_langchain.py")


def test_litellm_recognizes_a_context_overflow(run):
    run("with_litellm.py")


def test_lm_eval_scores_and_generates(run):
    run("with_lm_eval.py", snapshot_download(SMALL_MODEL, allow_patterns=["config.json", "tokenizer*.json"]))


def test_a_model_chooses_a_tool_and_uses_its_result():
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": parameters}
    ask = {"model": "any", "tools": [{"type": "function", "function": function}], "temperature": 0, "max_tokens": 48}
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    with (
        LLM("HuggingFaceTB/SmolLM2-1.7B-Instruct", n_ctx=512) as llm,
        serving(llm) as url,
        strict_client(url) as client,
    ):
        asking = client.chat.completions.create(messages=messages, **ask).choices[0]
        assert asking.finish_reason == "tool_calls", asking
        (call,) = asking.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
        messages += [asking.message, {"role": "tool", "tool_call_id": call.id, "content": "17 degrees and raining"}]
        answer = client.chat.completions.create(messages=messages, **ask).choices[0].message
    assert not answer.tool_calls, answer
    assert "17" in answer.content
