import json
import subprocess
import sys

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv import LLM, Embedder
from llamasrv.models import resolve
from llamasrv.server.protocol.fields import ChatBody
from tests.models.checkpoints import checkpoint, save
from tests.support.servers import serving

CHECKS = "not_a_server_error,status_code_conformance,response_schema_conformance,ignored_auth"
TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}>"
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "text", "1"]), inner),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Random weights and a short context, so that whatever a valid request asks for is soon done."""
    folder = tmp_path_factory.mktemp("tiny")
    save(folder / "checkpoint", checkpoint())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLAMASRV_CACHE_DIR", str(folder))
        path = resolve(folder / "checkpoint")
    with LLM(path, n_ctx=64, n_threads=1, chat_template=TEMPLATE) as llm:
        yield llm


def schemathesis(model, folder, examples):
    with serving(model, api_key="key") as url:
        flags = (
            f"--checks {CHECKS} --max-examples {examples} --seed 1 --suppress-health-check all --request-timeout 120"
        )
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/openapi.json", *flags.split()]
        command += ["--phases", "examples,coverage,fuzzing", "--header", "Authorization: Bearer key"]
        result = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_reference_in_the_document_resolves(url):
    response = httpx.get(f"{url}/openapi.json")
    names = {part.partition('"')[0] for part in response.text.split('"#/components/schemas/')[1:]}
    assert {"ChatBody", "Error"} <= names <= response.json()["components"]["schemas"].keys()
    assert "#/$defs" not in response.text


def test_any_value_in_any_field_is_served_or_refused(tiny):
    valid = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    with serving(tiny) as url, httpx.Client(base_url=url, headers={"content-type": "application/json"}) as http:

        @settings(max_examples=300)
        @given(st.sampled_from(sorted(ChatBody.__annotations__)), VALUES, st.integers(0, 1000))
        def answered(name, value, length):
            response = http.post("/v1/chat/completions", content=json.dumps(valid | {name: value})[: 1000 - length])
            assert response.status_code == 200 or response.json()["error"]["type"] == "invalid_request_error"

        answered()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_schemathesis_finds_nothing_in_front_of_a_generating_model(tiny, tmp_path):
    schemathesis(tiny, tmp_path, 50)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_schemathesis_finds_nothing_in_front_of_an_embedding_model(tmp_path):
    with Embedder("sentence-transformers/all-MiniLM-L6-v2") as embedder:
        schemathesis(embedder, tmp_path, 20)


def test_every_example_is_valid(tiny):
    # These ask for what another kind of model does, or for a recording that is under way.
    unsuited = ("cannot embed", "fill", "cannot be unloaded", "Nothing is being recorded")
    with serving(tiny) as url, httpx.Client(base_url=url) as http:
        for path, operations in http.get("/openapi.json").json()["paths"].items():
            if body := operations.get("post", {}).get("requestBody"):
                response = http.post(path, json=body["content"]["application/json"]["example"])
                assert response.status_code == 200 or any(text in response.text for text in unsuited), response.text
