"""Ollama's API. test_agents.py runs its real client."""

import json

import httpx
import numpy as np
import pytest

from llamasrv import Embedder
from tests.server.scripted import scripted_server, tool_call
from tests.support.servers import eventually, hosting, serving

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"options": {"temperature": 0, "num_predict": 8}, "stream": False}
WEATHER = {"name": "get_weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}


@pytest.fixture(scope="module")
def http(url):
    with httpx.Client(base_url=url, timeout=None) as client:
        yield client


def post(http, path, **body):
    response = http.post(f"/api/{path}", content=json.dumps(body))  # Ollama's examples send no content type.
    assert response.status_code == 200, response.text
    return [json.loads(line) for line in response.text.splitlines()] if body.get("stream") else response.json()


def test_chat_and_generate_give_the_answer_of_the_python_api(http, llm):
    expected = llm.chat("Hello", temperature=0, max_tokens=8)
    whole = post(http, "chat", messages=HELLO, **GREEDY)
    assert whole["message"] == {"role": "assistant", "content": expected.text}
    assert (whole["prompt_eval_count"], whole["eval_count"]) == (expected.usage.prompt_tokens, len(expected.tokens))
    *parts, last = post(http, "generate", prompt="Hello", **GREEDY | {"stream": True})
    assert "".join(part["response"] for part in parts) == expected.text
    assert ([part["done"] for part in parts], last["done"]) == ([False] * len(parts), True)


def test_a_raw_prompt_has_no_template_and_a_context_continues_the_chat(http, llm):
    assert post(http, "generate", prompt="1, 2, 3,", raw=True, **GREEDY)["response"].startswith(" 4, 5")
    first = post(http, "generate", prompt="Hello", **GREEDY)
    beyond = {"options": {"temperature": -1, "top_p": 1.5, "num_predict": 8}}
    assert post(http, "generate", prompt="Hello", **GREEDY | beyond)["response"] == first["response"]
    second = post(http, "generate", prompt="Go on", context=first["context"], **GREEDY)
    chat = [*HELLO, {"role": "assistant", "content": first["response"]}, {"role": "user", "content": "Go on"}]
    assert second["prompt_eval_count"] == len(llm.prompt_tokens(chat))


def test_a_format_is_enforced_and_a_last_assistant_message_is_continued(http):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    reply = post(http, "chat", messages=HELLO, format=schema, stream=False, options={"temperature": 0})
    assert json.loads(reply["message"]["content"]) == {"a": 1}
    chat = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2, 3,"}]
    assert post(http, "chat", messages=chat, **GREEDY)["message"]["content"].startswith(" 4, 5")


def test_calls_come_whole_with_arguments_as_an_object(model_path):
    with scripted_server(model_path) as server, httpx.Client(base_url=server.url, timeout=None) as http:
        server.replies.append(tool_call("get_weather", city="Oslo"))
        lines = post(http, "chat", messages=HELLO, tools=[{"type": "function", "function": WEATHER}], stream=True)
    [call] = [call for line in lines for call in line["message"].get("tool_calls", ())]
    assert call["function"] == {"index": 0, "name": "get_weather", "arguments": {"city": "Oslo"}}


def test_the_model_is_listed_and_described(http, llm):
    [listed], [loaded] = http.get("/api/tags").json()["models"], http.get("/api/ps").json()["models"]
    assert listed["name"] == loaded["name"] == "test/model:latest"
    assert (listed["details"]["family"], listed["details"]["quantization_level"]) == ("llama", "Q8_0")
    shown = post(http, "show", model="TEST/model:latest")
    assert shown["model_info"]["llama.context_length"] == loaded["context_length"] == llm.n_ctx
    assert {"completion", "tools"} <= set(shown["capabilities"])
    assert http.get("/api/version").json()["version"].startswith("0.")


def test_what_is_not_followed_is_reported_or_refused_in_ollamas_format(http):
    body = {"messages": HELLO, "keep_alive": "5m", "think": True, "options": {"num_ctx": 9, "num_predict": 1}}
    ignored = http.post("/api/chat", json=body).headers["x-ignored-fields"]
    assert set(ignored.split(", ")) == {"keep_alive", "options.num_ctx", "think"}
    for path, body, status, words in [
        ("generate", {"prompt": "a", "template": "{{ .System }}"}, 400, "Go's syntax"),
        ("generate", {"prompt": "a", "context": [1, 2]}, 400, "context must be"),
        ("generate", {"prompt": "a", "suffix": "b"}, 400, "fill-in-the-middle"),
        ("chat", {"messages": HELLO, "options": {"temperature": "hot"}}, 400, "temperature"),
        ("push", {"model": "a"}, 501, "--model"),
    ]:
        response = http.post(f"/api/{path}", json=body)
        assert (response.status_code, words in response.json()["error"]) == (status, True), response.text


def test_embeddings_are_those_of_the_python_api_and_need_the_key(tiny_embedder):
    with Embedder(tiny_embedder) as embedder, serving(embedder, api_key="k") as url:
        with httpx.Client(base_url=url, timeout=None, headers={"authorization": "Bearer k"}) as http:
            rows = post(http, "embed", input=["a", "b c"])["embeddings"]
            assert np.allclose(rows, embedder.embed(["a", "b c"]), atol=1e-3)
            assert post(http, "embed", input="a " * 100_000)["prompt_eval_count"] == embedder.n_ctx
            raw = post(http, "embeddings", prompt="a")["embedding"]
            assert np.allclose(raw, embedder.embed("a", normalize=False), atol=1e-3)
            assert len(post(http, "embeddings", prompt="a " * 100_000, truncate=True)["embedding"]) == len(raw)
            [row] = http.post("/embedding", json={"content": "a"}).json()
            assert np.allclose(row["embedding"], rows[:1], atol=1e-3)
        for path in ("/api/embed", "/api/chat", "/completion", "/tokenize", "/chat/completions"):
            assert httpx.post(url + path, json={}).status_code == 401
        assert [httpx.get(url + path).status_code for path in ("/api/tags", "/props", "/models")] == [401] * 3


def test_a_program_finds_the_server_and_a_browser_the_page(http):
    assert http.get("/").text == "Ollama is running"
    assert "<title>" in http.get("/", headers={"accept": "text/html,*/*"}).text
    form = {"content-type": "application/x-www-form-urlencoded"}
    for agent, status in [("Mozilla/5.0 (Windows NT) WindowsPowerShell/5.1", 200), ("Mozilla/5.0 Firefox/9", 400)]:
        assert http.post("/api/show", content="{}", headers=form | {"user-agent": agent}).status_code == status


def test_listed_names_work_everywhere_and_keep_alive_decides_when_a_model_unloads(tiny):
    with hosting(model=[f"One={tiny()}", f"two={tiny(seed=1)}"], n_ctx=256) as registry:
        http, one = httpx.Client(base_url=registry.url, timeout=None), registry.names["One"]
        body = {"model": "one:latest", "messages": HELLO, "max_tokens": 1}
        assert http.post("/v1/chat/completions", json=body).json()["model"] == "One"
        assert http.get("/v1/models/One:latest").json()["meta"]["n_ctx"] == 256
        assert post(http, "pull", model="one", stream=True) == [{"status": "success"}]
        assert http.post("/api/pull", json={"model": "three"}).status_code == 404

        for given, seconds in [("1h30m", 5400), (90, 90), ("1.5m", 90), (-1, float("inf")), ("-1m", float("inf"))]:
            assert post(http, "generate", model="one", keep_alive=given)["done_reason"] == "load"
            assert one.idle_seconds == seconds
        assert http.post("/api/generate", json={"model": "one", "keep_alive": "soon"}).status_code == 400
        assert post(http, "generate", model="one", keep_alive=0)["done_reason"] == "unload"
        assert not one.instance
        for soon in (0, "300ms"):
            assert post(http, "chat", model="one", messages=HELLO, keep_alive=soon, **GREEDY)["eval_count"]
            eventually(lambda: not one.instance)
        assert (one.loads, one.idle_seconds) == (3, 600)
        http.close()
