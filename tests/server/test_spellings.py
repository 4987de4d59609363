"""llama-server's and vLLM's spellings of fields."""

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv import LLM
from llamasrv._options import INT32_MAX
from llamasrv.errors import RequestError
from llamasrv.native.sampling.options import BANNED_BIAS
from llamasrv.server.protocol.fields import ChatBody
from llamasrv.server.protocol.spellings import respell
from tests.server.forcing import HELLO, literal
from tests.support.servers import serving
from tests.support.tiny_models import TEMPLATE, TOKENS, write_tiny_model

SCHEMA = {"const": "a"}
FORMAT = {"response_format": {"type": "json_object", "schema": SCHEMA}}
N_CTX = 256


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    path = write_tiny_model(tmp_path_factory.mktemp("spellings") / "tiny.gguf")
    with (
        LLM(path, n_ctx=N_CTX, n_threads=1, chat_template=TEMPLATE) as llm,
        serving(llm) as url,
        httpx.Client(base_url=url, timeout=None) as client,
    ):
        yield client


def chat(http, **fields):
    return http.post("/v1/chat/completions", json={"messages": HELLO, **fields}).json()


def complete(http, **fields):
    return http.post("/v1/completions", json={"prompt": "abc", **fields}).json()


@pytest.mark.parametrize(
    ("theirs", "ours", "ignored"),
    [
        ({"n_predict": 3, "max_tokens": 3, "max_completion_tokens": 9}, {"max_tokens": 3}, ["max_completion_tokens"]),
        ({"n_predict": -1}, {"max_tokens": INT32_MAX}, []),
        ({"max_completion_tokens": -1}, {"max_completion_tokens": INT32_MAX}, []),
        ({"repetition_penalty": 1.2, "n_cmpl": 2}, {"repeat_penalty": 1.2, "n": 2}, []),
        ({"repetition_penalty": 1.2, "repeat_penalty": 1.1}, {"repeat_penalty": 1.1}, ["repetition_penalty"]),
        ({"thinking_token_budget": 5}, {"reasoning_budget": 5}, []),
        ({"reasoning_budget_tokens": -1}, {}, []),
        ({"json_schema": SCHEMA, "response_format": {"type": "json_object"}}, FORMAT, []),
        ({"guided_json": '{"const": "a"}', "guided_grammar": ""}, FORMAT, []),
        (
            {"structured_outputs": {"json": SCHEMA, "regex": None, "whitespace_pattern": " "}},
            FORMAT,
            ["structured_outputs.whitespace_pattern"],
        ),
        (
            {"enable_thinking": True, "chat_template_kwargs": {"a": 1}},
            {"chat_template_kwargs": {"a": 1, "enable_thinking": True}},
            [],
        ),
        ({"documents": [{"text": "a"}]}, {"chat_template_kwargs": {"documents": [{"text": "a"}]}}, []),
        ({"logit_bias": [[1, 2], [1, 0.5], [2, False]]}, {"logit_bias": {1: 2.5, 2: BANNED_BIAS}}, []),
        ({"logit_bias": {"1": False, "2": 0}}, {"logit_bias": {"1": BANNED_BIAS, "2": 0}}, []),
        ({"continue_final_message": "content", "add_generation_prompt": False}, {"continue_final_message": True}, []),
        ({"add_generation_prompt": True, "bad_words": [], "lora": [], "min_tokens": 0}, {}, []),
        ({"min_tokens": 4, "max_tokens": 4}, {"max_tokens": 4, "ignore_eos": True}, []),
        ({"min_tokens": 2, "max_tokens": 4}, {"max_tokens": 4}, ["min_tokens"]),
    ],
)
def test_translations(theirs, ours, ignored):
    fields = dict(theirs)
    assert (respell(fields, ChatBody.__annotations__).ignored, fields) == (ignored, ours)


def test_a_route_keeps_the_spellings_that_it_declares():
    fields = {"n_predict": 1, "json_schema": SCHEMA, "lora": [1], "novel": 1}
    respell(kept := dict(fields), {*ChatBody.__annotations__, "n_predict", "json_schema", "lora"})
    assert kept == fields


@settings(max_examples=150)
@given(
    st.dictionaries(
        st.sampled_from(
            [
                *("n_predict", "max_tokens", "min_tokens", "json_schema", "structured_outputs", "guided_choice"),
                *("response_format", "enable_thinking", "chat_template_kwargs", "logit_bias", "add_generation_prompt"),
            ]
        ),
        st.sampled_from([True, -1, 1.5, "", "{", [], [[1]], [[1, 10**400]], [None], {}, {"json": []}, {"regex": 1}]),
    )
)
def test_any_value_is_translated_or_refused(fields):
    names = set(fields)
    try:
        respell(fields, ChatBody.__annotations__)
    except RequestError as error:
        assert error.param.partition(".")[0].partition("[")[0] in names  # noqa: PT017


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"json_schema": SCHEMA, "grammar": ""}, '"a"'),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, '"a"'),
        ({"guided_regex": "ab"}, "ab"),
        ({"structured_outputs": {"choice": ["no"]}}, "no"),
        ({"guided_grammar": literal("yes"), "stop_token_ids": [TOKENS.index("</s>")]}, "yes"),
        ({"logit_bias": [[TOKENS.index("q"), 100]], "n_predict": 2, "top_k": -1, "repeat_last_n": -1}, "qq"),
    ],
)
def test_the_reply_follows_them(http, fields, text):
    assert chat(http, **fields)["choices"][0]["message"]["content"] == text


def test_minus_one_lifts_the_default_limit_of_completions(http):
    assert complete(http, max_tokens=-1, ignore_eos=True)["usage"]["total_tokens"] == N_CTX


def test_cache_prompt_false_computes_the_whole_prompt(http):
    usages = [chat(http, max_tokens=1, top_n_sigma=1, cache_prompt=reuses)["usage"] for reuses in (True, True, False)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages[1:]] == [True, False]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n_predict": -2}, "n_predict"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_regex": "a", "structured_outputs": {"regex": "b"}}, "structured_outputs.regex"),
        ({"json_schema": SCHEMA, **FORMAT}, "json_schema"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"enable_thinking": "no"}, "enable_thinking"),
        ({"logit_bias": [["Hello", 1]]}, "logit_bias[0]"),
        ({"stop_token_ids": [TOKENS.index("q")]}, "stop_token_ids"),
        ({"bad_words": ["a"]}, "bad_words"),
        ({"lora": [{"id": 0, "scale": 1}]}, "lora"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_the_clients_name(http, fields, param):
    error = chat(http, **fields)["error"]
    assert (error["param"], param in error["message"]) == (param, True)
