"""Limits on bodies, prompts, the queue and stalled connections."""

import json
import socket
import threading
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasrv._options import checked
from llamasrv.api.input import prompt_length
from llamasrv.api.input.processor import MAX_MESSAGES
from llamasrv.chat.prompt import template
from llamasrv.errors import ContextOverflowError, RequestError
from llamasrv.server.http import admission
from llamasrv.server.lifecycle import Server
from llamasrv.server.protocol.bodies import MAX_BODY_BYTES, MAX_DEPTH, MAX_VALUES
from llamasrv.server.registry.model_registry import ModelRegistry
from llamasrv.server.run import listen
from llamasrv.server.settings import ServerOptions
from tests.support.servers import eventually, serving

JSON = {"content-type": "application/json"}
USER = {"role": "user", "content": "Hi"}
ENDLESS = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True, "stream": True}
SHORT = {"prompt": "Hi", "max_tokens": 1}


def post(url, body, path="/v1/completions"):
    content = json.dumps(body) if isinstance(body, dict) else body
    return httpx.post(url + path, content=content, headers=JSON, timeout=60)


@pytest.fixture(scope="module")
def short_timeout(llm):
    """The server as `llamasrv serve` builds it, and its address."""
    options = checked(ServerOptions, {"client_timeout": 1, "ping_interval": 0})
    server = Server(ModelRegistry(options, llm), options)
    with listen("127.0.0.1", 0) as listener:
        # Connections inherit this, so that a client which does not read fills the send buffer at once.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        eventually(lambda: server.started)
        yield server, listener.getsockname()
        server.should_exit = True
        thread.join()


@contextmanager
def sending(address, data):
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(60)
        client.connect(address)
        client.sendall(data)
        yield client


def request_head(length):
    fields = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {length}"
    return f"POST /v1/completions HTTP/1.1\r\n{fields}\r\n\r\n".encode()


def test_a_large_body_is_refused_before_it_is_sent(short_timeout):
    with sending(short_timeout[1], request_head(MAX_BODY_BYTES + 1)) as client:
        assert client.recv(12) == b"HTTP/1.1 413"


def test_a_large_body_of_unknown_length_is_refused(url):
    response = post(url, (b" " * 2**20 for _ in range(MAX_BODY_BYTES // 2**20 + 1)))
    assert (response.status_code, response.json()["error"]["message"]) == (413, "The body is larger than 32 MiB.")


def test_too_many_values_are_refused(url):
    assert post(url, b'{"prompt": [' + b"1," * MAX_VALUES + b"1]}").status_code == 413


def test_the_stated_depth_is_the_true_one(url):
    def nested(depth):
        return b'{"prompt": "Hi", "max_tokens": 0, "user": ' + b"[" * (depth - 1) + b"1" + b"]" * (depth - 1) + b"}"

    assert post(url, nested(MAX_DEPTH)).status_code == 200
    assert f"more than {MAX_DEPTH} levels" in post(url, nested(MAX_DEPTH + 1)).text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [USER] * (MAX_MESSAGES + 1)}, "messages"),
        ({"n": 129}, "n"),
        ({"stop": ["a"] * 257}, "stop"),
        ({"stop": "a" * 4097}, "stop"),
        ({"tools": [{"type": "function", "function": {"name": f"f{i}"}} for i in range(513)]}, "tools"),
        ({"messages": [1] * 100_000}, "messages[0]"),
        ({"logit_bias": dict.fromkeys(map(str, range(60_000)), "x")}, "logit_bias"),
    ],
)
def test_counts_past_their_limits_are_refused_by_name(url, fields, param):
    response = post(url, {"messages": [USER], **fields}, "/v1/chat/completions")
    assert (response.status_code, response.json()["error"]["param"].partition(".")[0]) == (400, param)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
@pytest.mark.parametrize("unit", ["word ", "a"])
def test_a_far_too_long_prompt_is_refused_without_being_tokenized_whole(url, llm, monkeypatch, path, unit):
    sizes, encode, text = [], llm.model.vocab.encode, unit * 2**20
    monkeypatch.setattr(llm.model.vocab, "encode", lambda text, **how: sizes.append(len(text)) or encode(text, **how))
    body = {"messages": [USER | {"content": text}]} if "chat" in path else {"prompt": text}
    assert post(url, body, path).json()["error"]["code"] == "context_length_exceeded"
    assert sum(sizes) < len(text) / 10


@given(st.sampled_from(["<|im_end|>", "é🦙", " " * 7, "\n", "word ", "0"]), st.integers(2**18, 2**19))
def test_screening_refuses_only_what_overflows(unit, length):
    def encode(text):
        return text.replace(unit, "x")

    text = unit * (length // len(unit) + 1)
    prompt_length.check_length(text, encode, n_ctx=len(encode(text)), param="prompt")
    with pytest.raises(ContextOverflowError):
        prompt_length.check_length(text, encode, n_ctx=1000, param="prompt")


@pytest.mark.parametrize(
    ("limit", "body", "message"),
    [
        (
            "MAX_RENDER_SECONDS",
            "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}",
            "took",
        ),
        ("MAX_PROMPT_CHARACTERS", "{{ message.content }}", "render to more than"),
    ],
)
def test_rendering_is_bounded(monkeypatch, limit, body, message):
    monkeypatch.setattr(template, limit, 0.05)
    with pytest.raises(RequestError, match=message):
        template.Template("{% for message in messages %}" + body + "{% endfor %}", "", "").render([USER])


def test_a_full_queue_answers_429_until_it_drains(llm):
    with serving(llm, max_queue=1) as url, httpx.Client(base_url=url, timeout=60) as http:
        with ExitStack() as streams:
            for n in (llm.options["n_parallel"], 1):
                response = streams.enter_context(http.stream("POST", "/v1/completions", json=ENDLESS | {"n": n}))
                assert response.status_code == 200
            refused = post(url, SHORT)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert refused.json()["error"]["code"] == "rate_limit_exceeded"
            assert http.get("/health").status_code == http.get("/metrics").status_code == 200
        eventually(lambda: post(url, SHORT | {"n": 40}).status_code == 200)


def test_the_total_size_of_bodies_in_flight_is_capped(url, monkeypatch):
    monkeypatch.setattr(admission, "MAX_TOTAL_BODY_BYTES", 1500)
    padding = {"user": "x" * 1000}
    with httpx.stream("POST", f"{url}/v1/completions", json=ENDLESS | padding, timeout=60):
        assert post(url, SHORT | padding).status_code == 429
    eventually(lambda: post(url, SHORT | padding).status_code == 200)


def test_a_client_that_stops_reading_is_dropped_and_frees_its_slots(short_timeout, llm):
    server, address = short_timeout
    body = json.dumps(ENDLESS | {"logprobs": 100, "n": 4}).encode()
    with sending(address, request_head(len(body)) + body):
        sequence = eventually(lambda: list(llm.runtime.engine._stepper.scheduler.running))[-1]
        eventually(lambda: not server.server_state.connections and llm.runtime.engine._stepper.is_idle)
    assert sequence.finish_reason is None


def test_clients_that_stop_sending_are_dropped(short_timeout):
    with ExitStack() as stack:
        clients = [
            stack.enter_context(sending(short_timeout[1], data))
            for data in (b"", b"POST /v1/c", request_head(9) + b"{")
        ]
        for client in clients:
            with suppress(ConnectionResetError):
                assert client.recv(1) == b""
    eventually(lambda: short_timeout[0].config.app.state.admission_limits.sequences == 0)


def test_a_client_that_waits_for_the_model_is_kept(short_timeout, llm, monkeypatch):
    server, (host, port) = short_timeout
    step, never_set = llm.runtime.engine._stepper.step, threading.Event()
    monkeypatch.setattr(
        llm.runtime.engine._stepper,
        "step",
        lambda start: never_set.wait(2 * server.config.timeout_keep_alive) or step(start),
    )
    assert post(f"http://{host}:{port}", SHORT).status_code == 200


def test_oversized_headers_are_refused(short_timeout):
    with sending(short_timeout[1], b"GET /health HTTP/1.1\r\nX-Long: " + b"a" * 66_000) as client:
        assert b"headers are larger than 64 KiB" in client.recv(4096)
