"""A stream gets its headers and keep-alive comments while its prompt is computed, and while it waits for a slot."""

import gc
import socket
import threading
from contextlib import ExitStack

import httpx
import pytest

from llamasrv import LLM
from llamasrv.server.http.connection import GuardedConnection
from tests.server.forcing import HELLO
from tests.support.servers import eventually, serving
from tests.support.tiny_models import TEMPLATE, write_tiny_model

BODIES = {
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
    "/v1/responses": {"input": "a", "max_output_tokens": 1},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1},
}


@pytest.fixture
def stalled(tmp_path, monkeypatch):
    """A client of a server with one slot, and the event that its first forward pass waits for."""
    resume, path = threading.Event(), write_tiny_model(tmp_path / "tiny.gguf")
    with (
        LLM(path, n_ctx=256, n_threads=1, n_parallel=1, chat_template=TEMPLATE) as llm,
        serving(llm, ping_interval=0.02) as url,
        httpx.Client(base_url=url, timeout=60) as http,
    ):
        runner = llm.runtime.engine._stepper.runner
        launch = runner.launch
        monkeypatch.setattr(runner, "launch", lambda *args: resume.wait() and launch(*args))
        yield http, resume
        resume.set()


def test_every_route_pings_before_its_first_token(stalled):
    http, resume = stalled
    with ExitStack() as stack:
        streams = []
        for route, body in BODIES.items():
            response = stack.enter_context(http.stream("POST", route, json=body | {"stream": True}))
            assert (response.status_code, response.headers["x-accel-buffering"]) == (200, "no")
            streams.append(lines := response.iter_lines())
            assert any(line.startswith((": ping", "event: ping")) for line in lines), route
        resume.set()
        endings = ["[DONE]", "[DONE]", "response.", "message_stop"]
        assert all(ending in "".join(lines) for ending, lines in zip(endings, streams, strict=True))


@pytest.mark.slow
def test_a_connection_that_is_reset_leaves_nothing_behind(stalled):
    http, _ = stalled

    def count():
        gc.collect()
        return sum(type(found) is GuardedConnection for found in gc.get_objects())

    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        # Closing with the response unread resets the connection.
        assert connection.recv(1, socket.MSG_PEEK) == b"H"
        while_open = count()
    assert eventually(lambda: count() < while_open)
