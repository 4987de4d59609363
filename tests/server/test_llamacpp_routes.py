"""llama-server's own routes."""

import json

import httpx
import pytest

from llamasrv import LLM
from llamasrv.server.routes.llamacpp.line_limits import LineLimits
from tests.support.servers import serving

COUNT = {"prompt": "1, 2, 3,", "temperature": 0, "n_predict": 6}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def http(url):
    with httpx.Client(base_url=url, timeout=None) as client:
        yield client


def post(http, path, **body):
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    if body.get("stream"):
        return [json.loads(line[5:]) for line in response.text.splitlines() if line.startswith("data:")]
    return response.json()


@pytest.mark.parametrize("path", ["/completion", "/v1/completions", "/v1/chat/completions"])
def test_a_stream_reports_its_prompts_progress_when_asked(http, path):
    text = f"{path} " + "one two three " * 200
    body = {"messages": [{"role": "user", "content": text}]} if "chat" in path else {"prompt": text}
    lines = http.post(path, json={**body, "max_tokens": 2, "stream": True, "return_progress": True}).text.splitlines()
    reports = [json.loads(line[5:])["prompt_progress"] for line in lines if "prompt_progress" in line]
    assert reports[0].keys() == {"total", "cache", "processed", "time_ms"}
    assert reports[0]["processed"] < reports[-1]["processed"] == reports[-1]["total"] > 600
    assert "prompt_progress" not in http.post(path, json={**body, "max_tokens": 2, "stream": True}).text


def test_a_completion_whole_streamed_and_stopped(http):
    whole = post(http, "/completion", **COUNT, n_probs=2, return_tokens=True)
    assert (whole["content"], whole["stop_type"], whole["tokens_predicted"]) == (" 4, 5,", "limit", 6)
    assert [entry["id"] for entry in whole["completion_probabilities"]] == whole["tokens"]
    chunks = post(http, "/completion", **COUNT, stream=True)
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"]
    assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    fields = ["content", "stop_type", "stopping_word", "generation_settings/n_predict"]
    assert list(post(http, "/completion", **COUNT, stop=["5"], response_fields=fields).values()) == [
        " 4, ",
        "word",
        "5",
        6,
    ]


def test_prompts_may_mix_text_and_tokens_or_be_several(http):
    tokens = post(http, "/tokenize", content="1, 2,")["tokens"]
    assert post(http, "/detokenize", tokens=tokens) == {"content": "1, 2,"}
    assert post(http, "/completion", **COUNT | {"prompt": [*tokens, " 3,"]})["content"] == " 4, 5,"
    replies = post(http, "/completion", **COUNT | {"prompt": ["1, 2, 3,", "3, 4, 5,"]})
    assert [reply["content"] for reply in replies] == [" 4, 5,", " 6, 7,"]


def test_an_applied_template_is_the_prompt_of_a_chat(http, llm):
    prompt = post(http, "/apply-template", messages=HELLO)["prompt"]
    assert post(http, "/tokenize", content=prompt, add_special=True)["tokens"] == llm.prompt_tokens(HELLO)
    usage = post(http, "/chat/completions", messages=HELLO, max_tokens=1)["usage"]
    assert usage["prompt_tokens"] == len(llm.prompt_tokens(HELLO))


def test_props(http, llm):
    props = http.get("/props").json()
    assert props["default_generation_settings"]["n_ctx"] == llm.n_ctx
    assert (props["chat_template"], props["eos_token"]) == (llm.model.chat_template, "<|im_end|>")


def test_infill_drops_the_oldest_files_that_do_not_fit(tiny):
    markers = {f"tokenizer.ggml.fim_{name}_token_id": 200 + index for index, name in enumerate(("pre", "suf", "mid"))}
    files = [{"filename": "old", "text": "x" * 500}, {"filename": "new", "text": "y"}]
    with LLM(tiny(), n_ctx=256, n_threads=1, override_kv=markers) as llm, serving(llm) as url:
        expected = llm.complete("ab", suffix="c", infill_context=files[1:], temperature=0, max_tokens=4)
        body = {"input_prefix": "a", "prompt": "b", "input_suffix": "c", "input_extra": files, "return_tokens": True}
        response = httpx.post(f"{url}/infill", json=body | {"temperature": 0, "n_predict": 4}, timeout=None)
    assert response.headers["x-ignored-fields"] == "input_extra[0]"
    assert (response.json()["tokens_evaluated"], response.json()["tokens"]) == (
        expected.usage.prompt_tokens,
        expected.tokens,
    )


def test_a_completion_ends_at_a_line_with_less_indentation():
    limits = LineLimits(4, 0)
    assert [limits.feed(text) for text in ("a\n    b\n", "  ", "c")] == [
        ("a\n    b\n", False),
        ("  ", False),
        ("", True),
    ]
