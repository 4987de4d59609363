"""`/metrics` and the request log."""

import json
import logging
import re
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from llamasrv.engine.stats import Step, Work
from llamasrv.server.metrics import ModelCounters
from llamasrv.server.settings import ServerFlags
from tests.support.servers import eventually, server_process, serving

BODY = {"prompt": "one two three " * 8, "max_tokens": 12, "ignore_eos": True, "temperature": 0}
MANUAL = Path(__file__).parents[2] / "docs" / "reference" / "server.md"


def families(url):
    return list(text_string_to_metric_families(httpx.get(f"{url}/metrics").text))


def scrape(url):
    samples = [sample for family in families(url) for sample in family.samples]
    return {" ".join([s.name.removeprefix("llamasrv_"), *s.labels.values()]): s.value for s in samples}


def test_the_metrics_agree_with_the_responses(llm):
    with serving(llm) as url:
        replies = [httpx.post(f"{url}/v1/completions", json=BODY | {"n": n}, timeout=60).json() for n in (1, 2)]
        httpx.post(f"{url}/v1/completions", json={})
        httpx.get(f"{url}/no/such/route")
        llm.runtime.engine.wait_for_step()
        found = scrape(url)
    assert found["generated_tokens_total"] == sum(r["usage"]["completion_tokens"] for r in replies) == 36
    assert found["prompt_tokens_total"] == sum(r["usage"]["prompt_tokens"] for r in replies)
    assert found["cached_tokens_total"] == sum(r["timings"]["cache_n"] for r in replies) > 0
    assert found["draft_tokens_total"] == sum(r["timings"]["draft_n"] for r in replies)
    assert found["draft_accepted_tokens_total"] == sum(r["timings"]["draft_n_accepted"] for r in replies)
    assert found["time_to_first_token_seconds_count"] == 3
    assert 0 < found["time_between_tokens_seconds_count"] <= 33
    assert found["requests_total /v1/completions 200"] == found["request_seconds_count"] == 2
    assert found["requests_total /v1/completions 400"] == found["requests_total other 404"] == 1
    assert found["running"] == found["queued"] == found["slots_busy"] == 0
    assert 0 < found["kv_cells_used"] <= found["kv_cells"] == llm.n_ctx
    assert 0 < found["python_share"] < 1


@given(st.lists(st.integers(0, 4), min_size=1, max_size=30).filter(any))
def test_token_latencies_add_up_to_the_generation_time(produced):
    counts = ModelCounters()
    for second, count in enumerate(produced):
        counts.count_step(Step(second, 0, 0, 0, 1, 0, 0, 0, (Work(7, 0, 1, 0, 0, count, False, 0.0),), 0, 0))
    found = {figure.name: figure.value for figure in counts.step_samples()}
    first, between = found["time_to_first_token_seconds"], found["time_between_tokens_seconds"]
    last = max(second for second, count in enumerate(produced) if count)
    assert first.total + between.total == last + 1
    assert sum(between.counts) == sum(produced) - next(filter(None, produced))


def test_the_manual_lists_every_option_and_metric(url):
    names = [f"`--{name.replace('_', '-')}`" for name in ServerFlags.__annotations__ if name != "defaults"]
    names += [f"`{family.name.removeprefix('llamasrv_')}" for family in families(url) if "llamasrv" in family.name]
    assert [name for name in names if f"| {name}" not in MANUAL.read_text().replace(", `", " | `")] == []


def test_a_disconnected_stream_is_logged_as_499(url, caplog):
    caplog.set_level(logging.INFO, "llamasrv.requests")
    body = BODY | {"stream": True, "max_tokens": 1000}
    with httpx.stream(
        "POST", f"{url}/v1/completions", json=body, headers={"x-request-id": "left"}, timeout=60
    ) as reply:
        next(reply.iter_lines())
    [fields] = eventually(lambda: [r.fields for r in caplog.records if getattr(r, "fields", {}).get("id") == "left"])
    assert fields["status"] == 499
    assert 0 < fields["completion_tokens"] < 1000


@pytest.mark.parametrize("form", [pytest.param("text", marks=pytest.mark.slow), "json"])
def test_each_request_is_one_line_without_its_prompt_or_key(tiny, form):
    flags = "--model", tiny(), "--n-ctx", 256, "--api-key", "other,sesame", "--log-format", form
    with server_process(*flags) as server, httpx.Client(base_url=server.url, timeout=60) as http:
        http.get("/health")
        good = http.post(
            "/v1/completions?key=sesame", json=BODY, headers={"x-api-key": "sesame", "x-request-id": "a-1"}
        )
        odd = http.get("/a%0Ab c", headers={"x-api-key": "sesame2", "x-request-id": "not one word"})
        eventually(lambda: odd.headers["x-request-id"] in server.log())
        log = server.log()
    if form == "json":
        lines = [line for line in map(json.loads, log.splitlines()) if line["message"] == "request"]
    else:
        lines = [dict(re.findall(r"(\w+)=(\S+)", line)) for line in log.splitlines() if " request " in line]
    first, second = [{name: str(value) for name, value in line.items()} for line in lines]
    counts = {name: str(good.json()["usage"][name]) for name in ("prompt_tokens", "completion_tokens")}
    assert (
        first.items() >= {"id": "a-1", "path": "/v1/completions", "status": "200", "key_index": "1", **counts}.items()
    )
    assert (second["path"], second["status"], second["id"][:4]) == ("/a%0Ab%20c", "404", "req_")
    assert "sesame" not in log
    assert "two three" not in log
