"""`profile trace` on users' programs and on running servers, and what it finds in them."""

import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from llamasrv import LLM
from llamasrv.api import tracing
from llamasrv.cli import main
from llamasrv.engine.stats import Step, Work
from llamasrv.errors import RequestError
from llamasrv.profiling import trace
from llamasrv.profiling.tracing import findings, timeline
from llamasrv.profiling.tracing.recording import Recording
from llamasrv.recording.observations import Cores
from tests.support.servers import eventually, serving

APP = """
import sys
from llamasrv import LLM
llm = LLM(sys.argv[1], n_ctx=1024)
for number in range(4):
    llm.complete([50] * 12 + [60 + number] * 500, max_tokens=2, ignore_eos=True)
print("done")
sys.exit(3)
"""


def found(*requests):
    """Return the findings for requests, as (prompt, cached, output), that run in turn at 1 ms and 10 ms a token."""
    parts = []
    for job, (prompt, cached, output) in enumerate(requests, 1):
        parts += [(job, cached, prompt - cached, 0, 0, 1, True, (prompt - cached) / 1000)]
        parts += [(job, prompt + index, 1, 0, 0, 1, False, 0.01) for index in range(output - 1)]
    return found_in(parts)


def found_in(parts, origin=None, **more):
    """Return the findings for steps of one `Work` each, whose last field is the pass's seconds instead."""
    steps, clock = [], 1.0
    for *work, seconds in parts:
        steps.append(Step(clock, 0, 0, 0, seconds, 0, 0, 0, (Work(*work, clock),), 0, 0))
        clock = steps[-1].end
    recording = Recording(origin or {}, steps, **more)
    phases = dict.fromkeys(timeline.PHASES, 0) | {"decode": clock - 1}
    return [one["text"] for one in findings.findings(recording, findings.requests_of(recording), phases, 0)]


def test_causes_on_users_machines_are_named_only_where_they_apply():
    plain = [(1, 9, 1, 0, 0, 1, False, 0.01)] * 10
    wasted, gainful = ([(1, 9, 1, 4, kept, 1 + kept, False, 0.02)] * 10 for kept in (0, 2))
    loss = "Drafting cost more than it gave, by 33% of the time: 0 of 40 drafted tokens were kept."
    assert loss in found_in(plain + wasted)
    assert "Drafting" not in " ".join(found_in(plain + gainful))

    cpu, card = ({"backend": name, "settings": {"n_threads": 4, "n_cpu_moe": 9}} for name in ("CPU", "CUDA"))
    taken = "Other processes took 6.0 of the 8 cores while the model ran. That cost about 50% of the time."
    assert taken in found_in(plain, cpu, cores=[(0.1, Cores(8, 6))])
    assert "Other" not in " ".join(found_in(plain, cpu, cores=[(0.1, Cores(8, 3))]))

    chunks = [(1, 512 * index, 512, 0, 0, index == 7, True, 1.0) for index in range(8)]
    assert "uploaded to the GPU for each of 8 chunks of 1 prompt" in " ".join(found_in(chunks, card))
    assert "uploaded" not in " ".join(found_in(chunks, cpu))


def traced_calls(model, folder, calls, **options):
    """Return the findings about prompts that were computed again, for calls of `complete`."""
    with LLM(model, n_ctx=2048, **options) as llm, tracing.record(llm.runtime, folder):
        for prompt, keywords in calls:
            llm.complete(prompt, max_tokens=1, **keywords)
    return [one["text"].partition(". ")[0] for one in trace(recording=folder)["findings"] if "earlier" in one["text"]]


def test_equal_prompts_that_miss_the_cache_are_not_said_to_differ(tiny, tmp_path):
    prompt = random.Random(0).choices(range(50, 250), k=200)
    again = "5 of 6 prompts start as an earlier one did, but were computed again, as"
    assert traced_calls(tiny(), tmp_path, [(prompt, {"seed": 1})] * 6, own_kernels=False) == [
        f"{again} they have a seed"
    ]
    [salted] = traced_calls(tiny(), tmp_path, [(prompt, {"cache_salt": str(number)}) for number in range(6)])
    assert salted.startswith(f"{again} their cache_salt")
    assert traced_calls(tiny(), tmp_path, [(prompt, {})] * 6) == []


def test_a_clock_that_changes_on_every_third_call_is_found(tiny, tmp_path):
    text = random.Random(0).choices(range(50, 250), k=600)
    calls = [([*text[:14], 10 + number // 3, *text[14:], 30 + number], {}) for number in range(9)]
    assert traced_calls(tiny(), tmp_path, calls) == [
        "2 of 9 prompts differ from an earlier one at token 14, and then repeat it"
    ]


@pytest.mark.slow
def test_a_program_that_loads_for_each_call_is_told_so_and_no_other(model_path):
    each = (
        "import sys\nfrom llamasrv import LLM\nfor _ in range(4): LLM(sys.argv[1], n_ctx=512).chat('Hi', max_tokens=2)"
    )
    document = trace(command=[sys.executable, "-c", each, str(model_path)])
    shares = {row["phase"]: row["share"] for row in document["phases"]}
    loaded = f"Your program loaded the model 4 times, which took {shares['loading']:.0%} of the time."
    assert loaded in [one["text"] for one in document["findings"]]
    assert (document["requests"], sum(shares.values())) == (4, pytest.approx(1))
    assert shares["importing llamasrv"] > 0
    once = trace(command=[sys.executable, "-c", each.replace("range(4)", "range(1)"), str(model_path)])
    assert "Keep one" not in str(once["findings"])


def test_findings_name_the_cause_in_order_of_cost():
    assert found(*[(50, 40, 24)] * 4, (5445, 0, 1)) == [
        "One 5,445-token prompt took 85% of the time (request 5).",
        "Generating 97 tokens took 14% of the time, for 5 requests that ran one at a time.",
    ]
    assert found((10, 0, 3), (10, 9, 1001)) == ["One reply of 1,001 tokens took 100% of the time (request 2)."]
    assert found((1000, 0, 11)) == ["Prompts took 91% of the time: 1,000 tokens, 0% of them cached."]


def test_a_program_is_traced_and_the_report_is_named(tiny, tmp_path, capfd):
    assert main(["profile", "trace", "--out", str(tmp_path), "--", sys.executable, "-c", APP, str(tiny())]) == 0
    output, document = capfd.readouterr(), json.loads((tmp_path / "trace.json").read_text())
    assert f"Report: {tmp_path / 'report.html'}" in output.err
    assert "done" in output.err
    assert "exited with status 3" in output.out
    assert sorted(row["cached_tokens"] for row in document["slowest"]) == [0, 12, 12, 12]
    assert {(row["prompt_tokens"], row["output_tokens"]) for row in document["slowest"]} == {(512, 2)}
    report = (tmp_path / "report.html").read_text()
    assert report.index("Findings") < report.index("to first token; p99") < report.index("The slowest requests")


@pytest.mark.parametrize(("command", "cause"), [([sys.executable, "-c", ""], "made no"), (["no-such"], "Cannot run")])
def test_a_program_that_records_nothing_is_told_why(command, cause):
    with pytest.raises(RequestError, match=cause):
        trace(command=command)


@pytest.mark.slow
def test_the_variable_works_in_any_process(tiny, tmp_path):
    subprocess.run([sys.executable, "-c", APP, tiny()], env=os.environ | {"LLAMASRV_TRACE": str(tmp_path)})
    assert (tmp_path / "recording.jsonl").exists()
    assert trace(recording=tmp_path)["tokens"] == 8


def test_each_model_of_a_process_keeps_its_own_recording(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMASRV_TRACE", str(tmp_path))
    for count in (3, 5):
        LLM(tiny(), n_ctx=256).complete("a", max_tokens=count, ignore_eos=True)
    assert sorted(trace(recording=file)["tokens"] for file in tmp_path.rglob("recording.jsonl")) == [3, 5]


def test_a_running_server_is_traced_without_its_text_or_paths(tiny, tmp_path, capsys):
    with (
        LLM(tiny(), n_ctx=256, system="a secret") as llm,
        serving(llm, api_key="k") as url,
        ThreadPoolExecutor() as pool,
    ):
        flags = ["--url", url, "--api-key", "k", "--seconds", "1", "--out", str(tmp_path)]
        command = pool.submit(main, ["profile", "trace", *flags])
        eventually(lambda: llm.chat("a secret", max_tokens=2) and command.done())
        assert command.result() == 0
        assert len(llm.runtime.engine._observers) == 1  # The metrics'.
        stop = httpx.post(f"{url}/extras/trace/stop", json={}, headers={"Authorization": "Bearer k"})
        assert stop.status_code == 409
        with serving(llm, api_key="k,other") as url:
            assert main(["profile", "trace", "--url", url, "--api-key", "k"]) == 2
            assert "403" in capsys.readouterr().err
    assert json.loads((tmp_path / "trace.json").read_text())["requests"]
    assert not any("secret" in file.read_text() for file in tmp_path.rglob("*.json*"))
