"""One client's request must not hold up the others: large responses, slow preparation and half-sent bodies."""

import asyncio
import json
import socket
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import pytest

from llamasrv import LLM
from llamasrv.api.input.processor import InputProcessor
from llamasrv.server.http import admission, encoding, responses
from llamasrv.server.http.request_context import RequestContext
from llamasrv.server.protocol import replies
from tests.support.servers import eventually, serving

SHORT = {"prompt": "a", "max_tokens": 1}
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def small(tiny):
    with LLM(tiny(), n_threads=1, n_ctx=2048, n_parallel=2, draft="none") as llm:
        yield llm


@pytest.fixture
def contexts(monkeypatch):
    """The contexts of the requests that have reached the server."""
    seen, init = [], RequestContext.__init__
    monkeypatch.setattr(RequestContext, "__init__", lambda self, *rest: init(self, *rest) or seen.append(self))
    return seen


def post(url, body, path="/v1/completions"):
    return httpx.post(url + path, json=body, timeout=60)


@contextmanager
def sending(url, body, missing=0):
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=60) as client:
        client.sendall(f"{head}Content-Length: {len(body) + missing}\r\n\r\n{body}".encode())
        yield client


def test_half_sent_bodies_hold_no_place_in_the_queue(small, contexts):
    with serving(small, max_queue=1) as url, ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(sending(url, "{", missing=9))
        eventually(lambda: sum(context.reservation.body_bytes for context in contexts) == 8)
        assert post(url, SHORT).status_code == 200


def test_the_stalest_half_sent_body_gives_its_memory_up(small, contexts, monkeypatch):
    monkeypatch.setattr(admission, "MAX_TOTAL_BODY_BYTES", 1000)
    unclosed = json.dumps(SHORT)[:-1].ljust(490)
    with serving(small) as url, sending(url, unclosed, missing=1) as older:
        eventually(lambda: contexts and contexts[0].reservation.body_bytes)
        with sending(url, unclosed, missing=1) as newer:
            eventually(lambda: contexts[1:] and contexts[1].reservation.body_bytes)
            assert post(url, SHORT).status_code == 200
            newer.sendall(b"}")
            assert (older.recv(12), newer.recv(12)) == (b"HTTP/1.1 429", b"HTTP/1.1 200")


@pytest.mark.parametrize(
    "slow",
    [{"n": 128, "stream": True}, {"dry_multiplier": 1}, {"regex": "a+", "stream": True}, {"user": "x" * 2**16}],
    ids=lambda fields: next(iter(fields)),
)
def test_slow_preparations_delay_no_plain_request_and_abandoned_ones_are_dropped(small, contexts, monkeypatch, slow):
    gate, started, prepare = threading.Event(), [], InputProcessor.completion

    def completion(self, prompt, *rest):
        if prompt == "slow":
            started.append(prompt)
            gate.wait(60)
        return prepare(self, prompt, *rest)

    monkeypatch.setattr(InputProcessor, "completion", completion)
    with serving(small, max_queue=41 * 128) as url, ExitStack() as cleanup:
        cleanup.callback(gate.set)
        with ExitStack() as clients:
            for _ in range(40):
                clients.enter_context(sending(url, json.dumps(SHORT | {"prompt": "slow"} | slow)))
            eventually(lambda: sum(bool(context.model) for context in contexts) == 40)
            assert post(url, SHORT).status_code == 200
        eventually(lambda: not any(context.reservation.body_bytes for context in contexts))
        assert post(url, SHORT).status_code == 200
        gate.set()
        contexts[0].executor.shutdown()
    assert len(started) <= 8


def test_requests_that_the_queue_cannot_take_are_never_prepared(small, contexts, monkeypatch):
    gate, started, prepare = threading.Event(), [], InputProcessor.completion
    monkeypatch.setattr(
        InputProcessor, "completion", lambda *given: (started.append(1), gate.wait(60), prepare(*given))[2]
    )
    with serving(small, max_queue=8) as url, ExitStack() as cleanup:
        cleanup.callback(gate.set)
        cleanup.enter_context(sending(url, json.dumps(SHORT | {"n": 128})))
        eventually(lambda: started)
        assert post(url, SHORT | {"n": 128}).status_code == 429
    assert len(started) == 1


def test_the_loop_runs_between_the_pieces_of_a_large_document():
    built, seen = [], []
    rows = encoding.LazyList(lambda index: built.append(index) or "x" * 1021, range(1280))

    async def run():
        request = SimpleNamespace(app=SimpleNamespace(state=SimpleNamespace(encoding_lock=asyncio.Lock())))
        task = asyncio.create_task(encoding.encode(request, encoding.json_parts({"rows": rows})))
        while not task.done():
            await asyncio.sleep(0)
            seen.append(len(built))
        return task.result()

    assert json.loads(asyncio.run(run())) == {"rows": ["x" * 1021] * 1280}
    assert sorted(set(seen)) == list(range(128, 1281, 128))


@pytest.fixture
def small_pieces(monkeypatch):
    for module in (encoding, responses, replies):
        monkeypatch.setattr(module, "PIECE_BYTES", 200)
    monkeypatch.setattr(replies, "MAX_CHUNK_LOGPROBS", 12)


def events(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def test_a_completion_in_pieces_is_whole_and_equals_its_stream(small, small_pieces):
    body = {"prompt": list(range(260, 280)), "echo": True, "logprobs": 3, "n": 2, "max_tokens": 4} | GREEDY
    with serving(small) as url:
        whole, chunks = post(url, body), events(post(url, body | {"stream": True}))
    assert whole.headers["transfer-encoding"] == "chunked"
    for index, choice in enumerate(whole.json()["choices"]):
        parts = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + ["length"]
        assert max(len(part["logprobs"]["tokens"]) for part in parts) == 3
        assert {len(values) for values in choice["logprobs"].values()} == {24}
        for name in ("tokens", "text_offset"):
            assert [value for part in parts for value in part["logprobs"][name]] == choice["logprobs"][name]


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_with_logprobs_is_stored_whole_and_can_be_continued(small, small_pieces, stream):
    body = {"input": "a", "max_output_tokens": 6, "top_logprobs": 3, "include": ["message.output_text.logprobs"]}
    with serving(small) as url:
        sent = post(url, body | {"stream": stream, "logit_bias": {"270": 100}}, "/v1/responses")
        response = events(sent)[-1]["response"] if stream else sent.json()
        assert [len(entry["top_logprobs"]) for entry in response["output"][0]["content"][0]["logprobs"]] == [3] * 6
        assert httpx.get(f"{url}/v1/responses/{response['id']}").json() == response
        assert post(url, body | {"previous_response_id": response["id"]}, "/v1/responses").status_code == 200
