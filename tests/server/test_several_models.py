"""Serving several models: routing by name, loading on demand, eviction and LoRA adapters."""

import logging
import shutil
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import anthropic
import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from llamasrv import LLM, profiling
from llamasrv.loading.memory import WORKING_BYTES
from llamasrv.native.devices import machine
from llamasrv.server.registry import loader
from llamasrv.server.registry.entry import ModelEntry
from tests.server.forcing import HELLO
from tests.support.servers import eventually, hosting, server_process
from tests.support.tiny_models import write_tiny_adapter

SHORT = {"prompt": "abc", "max_tokens": 2, "temperature": 0, "ignore_eos": True, "logprobs": 0}
MIB = 2**20

http = httpx.Client(timeout=60)


@pytest.fixture(autouse=True)
def fast_watchdog(monkeypatch):
    monkeypatch.setattr("llamasrv.server.registry.model_registry._WATCHDOG_SECONDS", 0.01)


@pytest.fixture(scope="module")
def three_models(tiny):
    return {name: {"model": str(tiny(seed=seed))} for seed, name in enumerate("abc")}


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    write_tiny_adapter(path := tmp_path_factory.mktemp("adapter") / "x.gguf", tiny())
    return path


def ask(registry, name, **fields):
    return http.post(f"{registry.url}/v1/completions", json=SHORT | {"model": name, **fields})


def score(registry, name, **fields):
    return ask(registry, name, **fields).json()["choices"][0]["logprobs"]["token_logprobs"][0]


def test_props_loads_a_model_but_not_for_another_sites_image(three_models):
    with hosting(models=three_models, n_ctx=256) as registry:
        for headers in ({"sec-fetch-site": "cross-site"}, {"user-agent": "Mozilla/5.0"}):
            assert http.get(f"{registry.url}/props?model=b", headers=headers).status_code == 403
        assert loaded(registry) == []
        assert http.get(f"{registry.url}/props?model=b").json()["default_generation_settings"]["n_ctx"] == 256


def loaded(registry):
    return [card["id"] for card in http.get(f"{registry.url}/v1/models").json()["data"] if card["loaded"]]


def scrape(registry):
    samples = [s for f in text_string_to_metric_families(http.get(f"{registry.url}/metrics").text) for s in f.samples]
    return {" ".join([s.name.removeprefix("llamasrv_"), *s.labels.values()]): s.value for s in samples}


@contextmanager
def busy(registry, name):
    """Keep a stream running on the model during the block, and check that it then ends normally."""
    assert ask(registry, name).status_code == 200
    go_on, body = threading.Event(), SHORT | {"model": name, "stream": True, "max_tokens": 20}
    with (
        registry.names[name].engine.observed(lambda _: go_on.wait(60)),
        http.stream("POST", f"{registry.url}/v1/completions", json=body) as response,
    ):
        try:
            yield
        finally:
            go_on.set()
        assert response.read().endswith(b"data: [DONE]\n\n")


@pytest.fixture
def load_gate(monkeypatch):
    """An event that blocks the load of model b until it is set."""
    load_gate, load = threading.Event(), ModelEntry.load
    monkeypatch.setattr(
        ModelEntry, "load", lambda model, plan: (model.name != "b" or load_gate.wait(60)) and load(model, plan)
    )
    return load_gate


def test_chat_and_embeddings_share_a_port_and_load_on_first_use(tiny, tiny_embedder, caplog):
    caplog.set_level(logging.INFO, "llamasrv.requests")
    with hosting(
        model=[f"org/chat={tiny()}", str(tiny_embedder)], n_ctx=4096, draft="none", image_hosts="a.example"
    ) as registry:
        client = openai.OpenAI(base_url=f"{registry.url}/v1", api_key="none", max_retries=0)
        assert [model.id for model in client.models.list()] == ["org/chat", "e.gguf"]
        with pytest.raises(openai.BadRequestError, match="Name an embedding"):
            client.embeddings.create(model="org/chat", input="a")
        assert "cannot generate" in ask(registry, "e.gguf").text
        assert loaded(registry) == []
        assert client.embeddings.create(model="e.gguf", input="a").model == "e.gguf"
        assert loaded(registry) == ["e.gguf"]
        assert ask(registry, None).json()["model"] == "org/chat"
        assert [client.models.retrieve(name).max_model_len for name in loaded(registry)] == [4096, 2048]
        registry.models[0].engine.wait_for_step()
        found = scrape(registry)
    assert found["generated_tokens_total org/chat"] == 2
    assert found["requests_total e.gguf /v1/embeddings 200"] == found["model_loads_total e.gguf"] == 1
    assert "slots e.gguf" not in found
    assert "e.gguf" in [getattr(record, "fields", {}).get("model") for record in caplog.records]


def test_each_name_gets_its_own_model_and_an_unknown_one_a_404(three_models):
    with hosting(models=three_models) as registry:
        for name in "ab":
            with LLM(three_models[name]["model"]) as llm:
                expected = llm.complete("abc", max_tokens=1, temperature=0, ignore_eos=True, logprobs=0).logprobs[0]
            assert score(registry, name) == pytest.approx(expected.logprob, abs=1e-3)
        assert http.post(f"{registry.url}/extras/tokenize", json={"input": "a", "model": "c"}).status_code == 200
        assert loaded(registry) == ["a", "b", "c"]
        for reply in [
            ask(registry, "d"),
            http.get(f"{registry.url}/v1/models/d"),
            http.post(f"{registry.url}/v1/responses", json={"model": "d", "input": "a"}),
            http.post(f"{registry.url}/v1/embeddings", json={"model": "d", "input": "a"}),
            http.post(f"{registry.url}/extras/detokenize", json={"model": "d", "tokens": [1]}),
        ]:
            error = reply.json()["error"]
            assert (reply.status_code, error["code"], error["param"]) == (404, "model_not_found", "model")
            assert "a, b, c" in error["message"]
        with pytest.raises(anthropic.NotFoundError, match="a, b, c") as caught:
            anthropic.Anthropic(base_url=registry.url, api_key="k").messages.create(
                model="d", messages=HELLO, max_tokens=1
            )
        assert caught.value.body["error"]["type"] == "not_found_error"
        assert scrape(registry)["requests_total  /v1/completions 404"] == 1


def test_a_load_is_shared_stalls_no_other_model_and_outlives_a_client(three_models, load_gate):
    with hosting(models=three_models) as registry, ThreadPoolExecutor() as pool:
        waiting = [pool.submit(ask, registry, "b") for _ in range(3)]
        with pytest.raises(httpx.ReadTimeout):
            http.post(f"{registry.url}/v1/completions", json=SHORT | {"model": "b"}, timeout=0.1)
        eventually(lambda: registry.names["b"].ref_count == 3)
        assert ask(registry, "a").status_code == http.get(f"{registry.url}/health").status_code == 200
        load_gate.set()
        assert [reply.result().status_code for reply in waiting] == [200] * 3
        assert scrape(registry)["model_loads_total b"] == 1


def test_a_failed_load_reports_its_cause_spares_other_models_and_is_retried(three_models, tmp_path, monkeypatch):
    path = shutil.copy(three_models["b"]["model"], tmp_path / "b.gguf")
    monkeypatch.setattr(loader, "RETRY_SECONDS", 60)
    with hosting(models=three_models | {"b": {"model": str(path)}}, max_loaded=1) as registry:
        ask(registry, "a")
        path.write_text("spoiled")
        for reply in ask(registry, "b"), ask(registry, "b"):
            assert (reply.status_code, reply.headers["retry-after"]) == (503, "60")
            assert "b failed to load. b.gguf is not a GGUF file" in reply.text
        assert (loaded(registry), scrape(registry)["model_load_failures_total b"]) == (["a"], 1)
        assert http.get(f"{registry.url}/health").status_code == 200
        shutil.copy(three_models["b"]["model"], path)
        refusals = registry.loader._failures
        refusals[registry.names["b"]] = refusals[registry.names["b"]]._replace(until=0)
        assert ask(registry, "b").status_code == 200


@pytest.mark.slow
def test_an_idle_model_is_freed_completely_but_never_during_a_request(three_models):
    models = {"a": three_models["a"] | {"idle_timeout": 0.2}, "b": three_models["b"] | {"idle_timeout": 0.3}}
    with hosting(models=models) as registry:
        with busy(registry, "a"):
            llm = registry.names["a"].instance
            parts = list(map(weakref.ref, (llm, llm.runtime.engine._stepper, llm.model, llm.model._handle)))
            del llm
            ask(registry, "b")
            eventually(lambda: loaded(registry) == ["a"])
        eventually(lambda: not any(part() for part in parts))
        assert ask(registry, "a").status_code == 200
        eventually(lambda: scrape(registry)["model_unloads_total a idle"] == 2)
        assert scrape(registry)["generated_tokens_total a"] == 24


@pytest.mark.parametrize("limit", [pytest.param("count", marks=pytest.mark.slow), "memory"])
def test_the_lru_model_is_evicted_and_busy_models_are_waited_for(three_models, monkeypatch, limit):
    if limit == "memory":
        monkeypatch.setattr(machine, "available_memory", lambda: int(2.5 * WORKING_BYTES))
    with (
        hosting(models=three_models, max_loaded=2 if limit == "count" else 3) as registry,
        ThreadPoolExecutor() as pool,
    ):
        assert [ask(registry, name).status_code for name in "abac"] == [200] * 4
        assert loaded(registry) == ["a", "c"]
        with busy(registry, "a"):
            with busy(registry, "c"):
                registry.loader._load_wait = 0
                refused = ask(registry, "b")
                assert (refused.status_code, "In use: a, c" in refused.text) == (503, True)
                registry.loader._load_wait = 60
                waiting = pool.submit(ask, registry, "b")
                eventually(lambda: registry.names["b"].ref_count and registry.loader._loads)
            assert waiting.result().status_code == 200
        assert (loaded(registry), scrape(registry)["model_unloads_total c room"]) == (["a", "b"], 1)


@pytest.mark.slow
def test_models_share_the_default_cache_and_yield_to_other_programs(three_models, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 2400 * MIB)
    with hosting(models=three_models | {"c": three_models["c"] | {"n_ctx": 2**26}}) as registry:
        assert [ask(registry, name).status_code for name in "ab"] == [200] * 2
        assert registry.models[0].instance.options["cache_ram"] == 2400 // 8 // 3
        assert "GiB of memory is available" in ask(registry, "c").text
        assert loaded(registry) == ["a", "b"]
        monkeypatch.setattr(machine, "available_memory", lambda: MIB)
        eventually(lambda: loaded(registry) == ["b"])


@pytest.mark.slow
def test_a_single_model_loads_at_start_answers_to_any_name_and_may_idle(tiny):
    with hosting(model=f"a={tiny()}", idle_timeout=0.05) as registry:
        assert scrape(registry)["model_loads_total"] == 1
        eventually(lambda: loaded(registry) == [])
        assert ask(registry, "gpt-4").json()["model"] == "a"


def test_an_adapter_is_a_model_on_every_route(tiny, adapter):
    with hosting(model=f"base={tiny()}", lora=f"x={adapter},half={adapter}:0.5") as registry:
        cards = http.get(f"{registry.url}/v1/models").json()["data"]
        assert {card["id"]: card.get("parent") for card in cards} == {"base": None, "x": "base", "half": "base"}
        assert len({round(score(registry, name), 3) for name in registry.names}) == 3
        assert score(registry, "x", lora_scale=0.5) == pytest.approx(score(registry, "half"), abs=1e-3)
        assert (ask(registry, "y").status_code, ask(registry, "base", lora_scale=2).status_code) == (404, 400)
        assert ask(registry, "base", lora="x").json()["error"]["param"] == "lora"
        for path, body, text in [
            ("chat/completions", {"messages": HELLO, "max_tokens": 12}, lambda reply: reply["choices"]),
            ("messages", {"messages": HELLO, "max_tokens": 12}, lambda reply: reply["content"]),
            ("responses", {"input": "a", "max_output_tokens": 12}, lambda reply: reply["output"][0]["content"]),
        ]:
            base, strong, off = (
                http.post(f"{registry.url}/v1/{path}", json=body | fields | {"temperature": 0}).json()
                for fields in ({"model": "base"}, {"model": "x", "lora_scale": 20}, {"model": "x", "lora_scale": 0})
            )
            assert (strong["model"], text(strong) != text(base), text(off)) == ("x", True, text(base))
        half = score(registry, "half")
    with hosting(model=str(tiny()), default_lora=f"{adapter}:0.5") as registry:
        assert score(registry, "any name") == pytest.approx(half, abs=1e-3)


@pytest.mark.slow
def test_one_engine_that_hangs_fails_the_health_check_and_no_other_model(three_models):
    with hosting(models=three_models, step_timeout=0.2, idle_timeout=0) as registry:
        ask(registry, "a")
        stepper, stuck = registry.models[0].engine._stepper, threading.Event()
        stepper.step = lambda _: stuck.wait(60) and None
        assert "a step of a took over" in ask(registry, "a").text
        assert (http.get(f"{registry.url}/health").status_code, ask(registry, "b").status_code) == (503, 200)
        stuck.set()


@pytest.mark.slow
def test_all_clients_are_served_when_only_one_model_can_be_loaded(three_models):
    def client(name):
        for turn in range(12):
            if turn % 3 == 2:
                with suppress(httpx.TimeoutException):
                    body = SHORT | {"model": name, "max_tokens": 500, "stream": turn % 2}
                    http.post(f"{registry.url}/v1/completions", json=body, timeout=0.02)
            else:
                assert score(registry, name) == pytest.approx(expected[name], abs=1e-3)
            assert len(loaded(registry)) <= 1

    before = set(threading.enumerate())
    with hosting(models=three_models, max_loaded=1, idle_timeout=0.02) as registry, ThreadPoolExecutor(6) as pool:
        expected = {name: score(registry, name) for name in "abc"}
        list(pool.map(client, "aabbcc"))
        eventually(lambda: not any(model.ref_count or model.footprint for model in registry.models))
        eventually(lambda: "llamasrv-engine" not in {t.name for t in set(threading.enumerate()) - before})


@pytest.mark.slow
def test_memory_is_returned_and_each_model_has_its_own_trace(model_path, tmp_path):
    flags = "--model", f"org/a={model_path}", "--model", f"..={model_path}", "--trace", tmp_path, "--n-ctx", 4096
    with server_process(*flags, "--idle-timeout", 1) as server:
        memory = psutil.Process(server.pid).memory_info
        # The allocator keeps a few blocks for each thread. A model that stayed would be 300 MiB.
        most = memory().rss + 120 * MIB
        for name in ["org/a", ".."] * 3:
            assert ask(server, name, regex="[a-z ]+").status_code == 200
            assert memory().rss > most
            eventually(lambda: memory().rss < most)
        server.send_signal(signal.SIGTERM)
        assert (server.wait(60), "Traceback" in server.log()) == (0, False), server.log()
    assert [profiling.trace(recording=tmp_path / name)["tokens"] for name in ("org%2Fa", "%2E.")] == [2, 2]


@pytest.mark.slow
def test_sigterm_does_not_wait_for_a_load_beyond_the_deadline(three_models, tmp_path):
    patch = (
        "import threading, llamasrv.server.registry.entry as h; h.ModelEntry.load = lambda *_: threading.Event().wait()"
    )
    (tmp_path / "sitecustomize.py").write_text(patch)
    flags = "--model", f"a={three_models['a']['model']},b={three_models['b']['model']}", "--drain-timeout", 0
    with server_process(*flags, env={"PYTHONPATH": str(tmp_path)}) as server, ThreadPoolExecutor() as pool:
        waiting = pool.submit(ask, server, "b")
        eventually(lambda: "Loading b" in server.log())
        server.send_signal(signal.SIGTERM)
        assert (waiting.result().status_code, "shutting down" in waiting.result().text) == (503, True)
        assert server.wait(60) == 0


@pytest.mark.slow
def test_the_process_exits_with_1_when_one_of_its_engines_dies(three_models, tmp_path):
    patch = "import sys, llamasrv.engine.step as s; s.Stepper.step = lambda *_: sys.exit(9)"
    (tmp_path / "sitecustomize.py").write_text(patch)
    flags = "--model", f"a={three_models['a']['model']}", "--model", f"b={three_models['b']['model']}"
    with server_process(*flags, env={"PYTHONPATH": str(tmp_path)}) as server:
        assert ask(server, "b").status_code == 500
        assert (server.wait(60), "Exiting. The engine stopped" in server.log()) == (1, True)
