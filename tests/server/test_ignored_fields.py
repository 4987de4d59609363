"""Unknown and advisory fields: they fail no request, and are reported in a header and once in the log."""

import logging
from urllib.parse import unquote

import httpx
import pytest
from openai.types import EmbeddingCreateParams
from openai.types.completion_create_params import CompletionCreateParamsBase

from llamasrv import LLM
from llamasrv.errors import RequestError
from llamasrv.server.protocol import ignored, validation
from llamasrv.server.routes.openai.completions import CompletionBody
from llamasrv.server.routes.openai.embeddings import EmbeddingBody
from tests.server.forcing import HELLO
from tests.support.servers import serving
from tests.support.tiny_models import TEMPLATE, write_tiny_model

CHAT = "/v1/chat/completions"
ASK = {"messages": HELLO, "max_tokens": 1}
ORIGIN = "https://page.example"
# It thinks, and knows one level of effort.
ONLY_HIGH = (
    "{% if reasoning_effort is defined and reasoning_effort != 'high' %}{{ raise_exception('Bad effort') }}{% endif %}"
    "{% for m in messages %}{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}\n{% endfor %}assistant:<think>"
)


@pytest.fixture(scope="module")
def tiny_path(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("fields") / "tiny.gguf")


@pytest.fixture(scope="module")
def tiny(tiny_path):
    with LLM(tiny_path, n_ctx=256, n_threads=1, chat_template=TEMPLATE) as llm:
        yield llm


@pytest.fixture(scope="module")
def http(tiny):
    with serving(tiny, cors_origins=ORIGIN) as url, httpx.Client(base_url=url, timeout=None) as client:
        yield client


def listed(response, status=200):
    assert response.status_code == status, response.text
    header = response.headers.get(ignored.HEADER)
    return header.split(", ") if header else []


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, ASK),
        (CHAT, ASK | {"stream": True}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 1}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 1}),
        ("/v1/messages", ASK | {"stream": True}),
        ("/extras/tokenize", {"input": "a"}),
    ],
)
def test_an_unknown_field_is_listed_unless_it_is_null(http, route, body):
    assert listed(http.post(route, json=body | {"novel": {"a": [1]}, "absent": None})) == ["novel"]
    assert listed(http.post(route, json=body)) == []


@pytest.mark.parametrize("padding", [0, 40_000], ids=["small", "large"])
def test_nested_fields_are_listed_by_path_and_the_rest_still_counts(http, padding):
    schema = {"name": "n", "schema": {"const": "a", "x-note": 1}, "novel": 1}
    body = {
        "messages": [{"role": "user", "content": "a", "prefix": True, "annotations": []}] * 2,
        "response_format": {"type": "json_schema", "json_schema": schema | {"strict": False}, "absent": None},
        "stream_options": {"continuous_usage_stats": True},
        "user": " " * padding,
    }
    response = http.post(CHAT, json=body)
    names = ["messages[].prefix", "response_format.json_schema.novel", "stream_options.continuous_usage_stats"]
    assert sorted(listed(response)) == names
    assert response.json()["choices"][0]["message"]["content"] == '"a"'


def test_an_unknown_field_hides_no_error_and_is_listed_beside_a_later_one(http):
    assert http.post(CHAT, json={"novel": 1, **ASK, "top_p": 2}).json()["error"]["param"] == "top_p"
    assert listed(http.post(CHAT, json=ASK | {"novel": 1, "messages": []}), 400) == ["novel"]


def test_a_clean_body_is_validated_once(http, monkeypatch):
    monkeypatch.delattr(validation, "_lenient_validator")
    assert [http.post(CHAT, json=ASK | {"top_p": top_p}).status_code for top_p in (1, 2)] == [200, 400]


def test_an_allowed_page_can_read_the_header(http):
    headers = http.post(CHAT, json=ASK | {"novel": 1}, headers={"origin": ORIGIN}).headers
    assert {ignored.HEADER, "X-Request-Id"} <= set(headers.get_list("access-control-expose-headers", split_commas=True))


def test_each_name_is_logged_once_with_a_near_miss(http, caplog):
    for _ in range(2):
        http.post(CHAT, json=ASK | {"temprature": 0, "stream_options": {"includeUsage": True}, "zebra": "secret"})
    assert sorted(record.getMessage() for record in caplog.records if record.levelno == logging.WARNING) == [
        "Ignoring the field stream_options.includeUsage. Did you mean include_usage?",
        "Ignoring the field temprature. Did you mean temperature?",
        "Ignoring the field zebra.",
    ]


def test_any_name_is_safe_in_the_header_and_the_log(http, caplog):
    odd = ["a\r\nSet-Cookie: b", "é, 🦙", "\x1b[2J\0", "%s"]
    names = listed(http.post(CHAT, json=ASK | dict.fromkeys([*odd, "", "x" * 5000], 1)))
    assert list(map(unquote, names)) == [*odd, '""', "x" * ignored.MAX_NAME_LENGTH + "..."]
    assert all(message.isascii() and message.isprintable() for message in caplog.messages)


def test_the_header_and_the_log_are_bounded(http, caplog, monkeypatch):
    response = http.post(CHAT, json=ASK | {f"f{number}": 1 for number in range(60_000)})
    assert (listed(response)[0], listed(response)[-1]) == ("f0", "...")
    assert len(response.headers[ignored.HEADER]) <= ignored.MAX_HEADER_LENGTH
    caplog.clear()
    monkeypatch.setattr(ignored, "MAX_LOGGED_NAMES", 2)
    log = ignored.IgnoredLog()
    for name in "abcd":
        log.add(name, ())
    assert [message[:7] for message in caplog.messages if message != "request"] == ["Ignorin", "Ignorin", "No more"]


def test_strict_fields_refuses_unknown_fields_but_not_advice_or_other_spellings(tiny):
    with serving(tiny, strict_fields=True) as url, httpx.Client(base_url=url) as http:
        error = http.post(CHAT, json=ASK | {"temprature": 0}).json()["error"]
        assert error["message"] == "'temprature' is not supported. Did you mean 'temperature'?"
        assert http.post(CHAT, json=ASK | {"stream_options": {"a": 1}}).json()["error"]["param"] == "stream_options.a"
        advice = {"verbosity": "low", "reasoning_effort": "high", "n_predict": 1}
        assert listed(http.post(CHAT, json=ASK | advice)) == ["verbosity", "reasoning_effort"]


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"reasoning_effort": "high"}, ["reasoning_effort"]),
        ({"reasoning_effort": "unheard of"}, ["reasoning_effort"]),
        ({"reasoning_effort": "none", "enable_thinking": False, "verbosity": "medium"}, []),
        ({"reasoning_budget": 9, "enable_thinking": True}, ["reasoning_budget", "enable_thinking"]),
        ({"truncate_prompt_tokens": 9, "functions": [], "function_call": "auto"}, ["truncate_prompt_tokens"]),
    ],
)
def test_advice_does_not_fail_on_a_model_that_does_not_think(http, fields, names):
    assert listed(http.post(CHAT, json=ASK | fields)) == names


def test_an_effort_that_the_template_refuses_is_dropped_and_none_still_stops_thinking(tiny_path):
    ask = {"messages": HELLO, "choices": ["a"], "max_tokens": 24, "temperature": 0}
    with (
        LLM(tiny_path, n_ctx=256, n_threads=1, chat_template=ONLY_HIGH) as llm,
        serving(llm) as url,
        httpx.Client(base_url=url, timeout=None) as http,
    ):
        replies = {e: http.post(CHAT, json=ask | {"reasoning_effort": e}) for e in ("low", "high", "max", "none")}
        replies["off"] = http.post(CHAT, json=ask | {"enable_thinking": False})
    assert [listed(replies[effort]) for effort in ("high", "max", "none", "off")] == [[]] * 4
    assert listed(replies["low"]) in ([], ["reasoning_effort"])
    assert [replies[off].json()["choices"][0]["message"]["content"] for off in ("none", "off")] == ["a", "a"]


def test_python_calls_stay_strict(tiny):
    for options in ({"novel": 1}, {"reasoning_effort": "high"}, {"n_predict": 1}):
        with pytest.raises(RequestError):
            tiny.chat("a", **options)


def test_no_field_of_the_sdk_is_unknown():
    assert set(CompletionCreateParamsBase.__annotations__) <= set(CompletionBody.__annotations__)
    assert set(EmbeddingCreateParams.__annotations__) <= set(EmbeddingBody.__annotations__)
