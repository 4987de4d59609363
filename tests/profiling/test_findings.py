"""`profile trace` on users' programs and on running servers, and what it finds in them."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from llamasrv import LLM
from llamasrv.cli import main
from llamasrv.engine.stats import Step, Work
from llamasrv.errors import RequestError
from llamasrv.profiling import trace
from llamasrv.profiling.tracing import findings, timeline
from llamasrv.profiling.tracing.recording import Recording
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
    steps, clock = [], 1.0
    for job, (prompt, cached, output) in enumerate(requests, 1):
        parts = [Work(job, cached, prompt - cached, 0, 0, 1, True, clock)]
        parts += [Work(job, prompt + index, 1, 0, 0, 1, False, clock) for index in range(output - 1)]
        for work in parts:
            steps.append(Step(clock, 0, 0, 0, work.tokens / 1000 if work.is_prefill else 0.01, 0, 0, 0, (work,), 0, 0))
            clock = steps[-1].end
    recording = Recording({}, steps)
    phases = dict.fromkeys(timeline.PHASES, 0) | {"decode": clock - 1}
    return [one["text"] for one in findings.findings(recording, findings.requests_of(recording), phases, None)]


def test_findings_name_the_cause_in_order_of_cost():
    assert found((600, 0, 2), *[(600, 12, 2)] * 9) == [
        "2% of prompt tokens were cached: your prompts differ from token 12. Computing the rest took 98% of the time."
    ]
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
