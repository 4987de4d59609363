"""Ordinary input that is easy to mangle: offers to upgrade, Unicode's line breaks, and cut surrogate pairs."""

import json
import socket

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasrv import LLM
from llamasrv.errors import RequestError
from llamasrv.server.protocol.bodies import parse_json
from tests.server.forcing import literal
from tests.support.servers import serving

JSON = {"content-type": "application/json"}
BREAKS = "a\u2028b\u2029c\x85d"


@pytest.fixture(scope="module")
def small(tiny):
    with LLM(tiny(), n_threads=1, n_ctx=512) as llm, serving(llm) as llm.url:
        yield llm


def post(llm, path, body):
    return httpx.post(llm.url + path, content=json.dumps(body), headers=JSON, timeout=60)


@pytest.mark.parametrize("protocol", ["h2c", "websocket"])
@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("step", [7, 10_000])
def test_an_offer_to_upgrade_is_declined_and_the_body_is_read(small, protocol, chunked, step):
    def request(text, connection):
        body = json.dumps({"input": text})
        framing = f"Content-Length: {len(body)}\r\n\r\n{body}"
        if chunked:
            framing = f"Transfer-Encoding: chunked\r\n\r\n{len(body):x}\r\n{body}\r\n0\r\n\r\n"
        offer = f"Connection: {connection}\r\nUpgrade: {protocol}\r\nHTTP2-Settings: AAMAAABk\r\n"
        head = "POST /extras/tokenize/count HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        return (head + offer + framing).encode()

    data = request("a", "Upgrade, HTTP2-Settings") + request("abc", "Upgrade, close")
    with socket.create_connection(("127.0.0.1", httpx.URL(small.url).port), timeout=60) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(data), step):
            client.sendall(data[start : start + step])
        replies = client.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    counts = [json.loads(reply.partition(b"\r\n\r\n")[2]) for reply in replies]
    assert counts == [{"count": len(small.model.vocab.encode(text))} for text in ("a", "abc")]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_no_stream_has_a_raw_line_break_in_its_data(small, path):
    schema = {"type": "json_schema", "schema": {"const": BREAKS}}
    asked = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 40}
    body = {
        "/v1/completions": {"prompt": "a", "max_tokens": 40, "grammar": literal(BREAKS), "logprobs": 1},
        "/v1/chat/completions": asked | {"grammar": literal(BREAKS)},
        "/v1/responses": {"input": "a", "instructions": BREAKS, "max_output_tokens": 1},
        "/v1/messages": asked | {"output_config": {"format": schema}},
    }[path]
    response = post(small, path, body | {"stream": True})
    assert response.status_code == 200, response.text
    lines = [line for line in response.iter_lines() if line and line != "data: [DONE]" and line[:6] != "event:"]
    events = json.dumps([json.loads(line.removeprefix("data: ")) for line in lines])
    assert all(escape in events for escape in ("\\u2028", "\\u2029", "\\u0085"))


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "🦙", '"', "한"])).map("".join))
def test_lone_surrogates_are_replaced_as_a_decoder_does(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse_json(bytearray(json.dumps({text: [text]}).encode())) == {expected: [expected]}


def test_an_unescaped_lone_surrogate_is_replaced_but_another_encoding_is_refused():
    assert parse_json(bytearray('{"a": "한\ud83d"}'.encode(errors="surrogatepass"))) == {"a": "한\ufffd"}
    with pytest.raises(RequestError, match="not valid JSON"):
        parse_json(bytearray('{"a": "é"}'.encode("latin-1")))


def test_a_tool_result_cut_in_half_an_emoji_is_served(small):
    def count(text):
        call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "1", "output": text}
        items = [{"role": "user", "content": "a"}, call, result]
        return post(small, "/v1/responses/input_tokens", {"input": items}).json()["input_tokens"]

    assert count("ok \ud83d") == count("ok \ufffd") == count("ok ") + 3
    body = {"prompt": "a\ud83d", "echo": True, "max_tokens": 0, "stop": "\ude00"}
    assert post(small, "/v1/completions", body).json()["choices"][0]["text"] == "a\ufffd"
