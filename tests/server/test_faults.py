"""Failures in the engine or a route, and shutdown on SIGTERM."""

import json
import signal
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from llamasrv import LLM
from llamasrv.engine.sequence import Sequence
from llamasrv.errors import DecodeError
from tests.support.servers import eventually, server_process, serving

SHORT = {"prompt": "Count: 1, 2,", "max_tokens": 4, "temperature": 0, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": 2000, "stream": True}

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")


def post(url, body):
    return httpx.post(f"{url}/v1/completions", json=body, timeout=60)


def stream(url, body):
    return httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=60)


def last_event(lines):
    data = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")][-1]
    return data if data == "[DONE]" else json.loads(data)


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize("place", ["launch", "advance", "detokenize", "plan"])
def test_a_failed_step_ends_its_requests_with_an_error_event_and_the_engine_survives(url, llm, monkeypatch, place):
    expected, stepper = post(url, SHORT).json()["choices"], llm.runtime.engine._stepper
    owner = {"launch": stepper.runner, "plan": stepper.scheduler}.get(place, Sequence)
    with stream(url, ENDLESS) as response, monkeypatch.context() as patch:
        lines = response.iter_lines()
        next(lines)
        patch.setattr(owner, place, failing(DecodeError("broken") if place == "launch" else KeyError("broken")))
        error = last_event(lines)["error"]
        assert (error["type"], "broken" in error["message"]) == ("server_error", True)
        assert post(url, SHORT).status_code == 500
    assert httpx.get(f"{url}/health").status_code == 200
    assert post(url, SHORT).json()["choices"] == expected
    assert not any(slot.busy for slot in stepper.scheduler.kv_cache.slots)


def test_an_exception_in_one_sequence_does_not_fail_its_batch(url, monkeypatch):
    advance = Sequence.advance
    monkeypatch.setattr(
        Sequence, "advance", lambda sequence, *rest: 1 / 0 if sequence.request.stop else advance(sequence, *rest)
    )
    with stream(url, ENDLESS) as bystander:
        lines = bystander.iter_lines()
        next(lines)
        assert post(url, SHORT | {"stop": "never"}).status_code == 500
        assert not any('{"error"' in next(lines) for _ in range(60))


def test_a_failing_observer_stops_nothing(url, llm):
    with llm.runtime.engine.observed(failing(KeyError())):
        assert post(url, SHORT).status_code == 200


def test_a_fault_in_a_route_is_a_500_that_leaks_nothing(url, monkeypatch):
    monkeypatch.setattr("llamasrv.server.registry.model_registry.ModelRegistry.find", failing(KeyError("secret")))
    response = post(url, SHORT)
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "secret" not in response.text
    assert response.headers["x-request-id"]


def test_health_fails_once_the_engine_has_died(tiny, monkeypatch):
    with LLM(tiny(), n_ctx=256) as llm, serving(llm) as url:
        monkeypatch.setattr(llm.runtime.engine._stepper.scheduler, "admit", failing(KeyError("broken")))
        assert post(url, SHORT).status_code == 500
        assert httpx.get(f"{url}/health").status_code == 503


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "cause"), [("threading.Event().wait()", "hung"), ("sys.exit(9)", "stopped")])
def test_the_process_exits_with_1_when_its_engine_dies_or_hangs(tiny, tmp_path, fault, cause):
    patch = f"""
        import sys, threading
        from llamasrv.engine.step import Stepper
        Stepper.step = lambda *_: {fault}
    """
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(patch))
    flags = "--model", tiny(), "--n-ctx", 256, "--step-timeout", 0.5
    with server_process(*flags, env={"PYTHONPATH": str(tmp_path)}) as server, ThreadPoolExecutor() as executor:
        replies = executor.map(post, [server.url], [ENDLESS])
        assert f"The engine {cause}" in last_event(next(replies).text.splitlines())["error"]["message"]
        assert server.wait(60) == 1
        assert f"Exiting. The engine {cause}" in server.log()


@pytest.mark.slow
def test_the_process_exits_with_1_when_an_embedding_model_hangs(tiny, tmp_path):
    patch = "import threading, llamasrv; llamasrv.Embedder._decode = lambda *_: threading.Event().wait()"
    (tmp_path / "sitecustomize.py").write_text(patch)
    flags = "--model", tiny(), "--pooling", "mean", "--step-timeout", 0.5
    with server_process(*flags, env={"PYTHONPATH": str(tmp_path)}) as server:
        response = httpx.post(f"{server.url}/v1/embeddings", json={"input": "a"}, timeout=60)
        assert "The engine hung" in response.json()["error"]["message"]
        assert server.wait(60) == 1


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize(("seconds", "tokens"), [(60, 40), pytest.param(0, 8000, marks=pytest.mark.slow)])
def test_sigterm_lets_a_stream_finish_or_ends_it_with_an_event(model_path, seconds, tokens):
    with (
        server_process("--model", model_path, "--drain-timeout", seconds, "--draft", "none") as server,
        stream(server.url, ENDLESS | {"max_tokens": tokens}) as response,
    ):
        server.send_signal(signal.SIGTERM)
        last = last_event(response.iter_lines())
        assert last == "[DONE]" if seconds else "shutting down" in last["error"]["message"]
        eventually(lambda: server.poll() is not None)
        assert (server.returncode, "Traceback" in server.log()) == (0, False), server.log()
