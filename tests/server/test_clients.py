"""Programs that people point at the server. They are large, so they live in an environment of their own."""

import hashlib
import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from source import CACHE

from llamasrv import LLM
from tests.conftest import SMALL_MODEL
from tests.server.forcing import strict_client
from tests.servers import serving

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

PROGRAMS = Path(__file__).with_name("clients")
QUIET = {
    "DO_NOT_TRACK": "1",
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
    requirements = PROGRAMS / "requirements.txt"
    home = CACHE / f"clients-{hashlib.sha256(requirements.read_bytes() + sys.version.encode()).hexdigest()[:12]}"
    if not (home / "ready").exists():
        venv.create(home, clear=True, symlinks=True, with_pip=True)
        subprocess.run(
            [home / "bin/python", "-m", "pip", "install", "-q", "--no-compile", "-r", requirements], check=True
        )
        (home / "ready").touch()
    return home / "bin/python"


@pytest.fixture
def run(python, url, tmp_path):
    def run(program, *arguments):
        # A bare environment has no proxy, key or tracing setting of the developer's.
        environment = {"PATH": os.defpath, "HOME": str(tmp_path), **QUIET}
        command = [python, PROGRAMS / "run.py", PROGRAMS / program, url, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]

    return run


def test_langchain_with_tools(run):
    run("with_langchain.py")


def test_litellm_and_its_reading_of_overflow(run):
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
