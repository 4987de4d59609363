"""The server benchmark in profiling/race.py."""

import subprocess
import sys
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from llamasrv.profiling import documents
from llamasrv.profiling.bench import tasks
from llamasrv.profiling.client import Client

SCRIPTS = Path(__file__).parents[2] / "profiling"


@pytest.fixture(autouse=True)
def _scripts(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)


def test_ratios_are_taken_by_round_and_losses_are_shown(tmp_path):
    results = import_module("race_results")
    figures = {"chat": {"a": [10, 20, 40], "$b": [20, 60, None]}, "memory": {"a": [100] * 3, "$b": [200] * 3}}
    units = {"chat": "tokens/s", "memory": "MiB"}
    race = {"baseline": "a", "servers": ["a", "$b"], "rounds": 3, "units": units, "figures": figures}
    assert results.table(race).splitlines()[2:] == [
        "| chat | 20 tokens/s | 2.50× (2.00 to 3.00), 1 failed |",
        "| memory | 100 MiB | 0.50× (0.50 to 0.50) |",
    ]
    results.chart(race, tmp_path / "race.svg")
    assert ElementTree.parse(tmp_path / "race.svg").getroot().tag.endswith("svg")
    assert "0.50×" in (tmp_path / "race.svg").read_text()


def test_the_client_reads_what_the_model_says(url, llm):
    reply = import_module("race_events").chat(Client(url), [{"role": "user", "content": "Hi"}], max_tokens=3, top_k=1)
    assert (reply.text, reply.tokens) == (llm.chat("Hi", max_tokens=3, top_k=1).text, 3)


def test_only_the_edit_task_has_predictions():
    predictable = {task.name: task.is_predictable for task in tasks.load()}
    assert predictable == {"chat": False, "edit": True, "summary": False, "json": False, "burst": False}


def test_the_agents_history_only_grows_and_each_session_has_its_own_system_prompt():
    agent = import_module("race_agent")
    bodies = agent.requests(1)
    assert (len(bodies), bodies) == (10, agent.requests(1))
    for earlier, later in pairwise(body["messages"] for body in bodies):
        assert later[: len(earlier)] == earlier
        assert later[-1]["role"] in ("user", "tool")
    assert agent.requests(2)[0]["messages"][0]["content"][:10] != bodies[0]["messages"][0]["content"][:10]


def test_the_agents_counts_are_reported_and_unequal_work_is_pointed_out():
    def server(generated):
        usage = {"prompt_tokens": 1000, "completion_tokens": generated, "prompt_tokens_details": {"cached_tokens": 900}}
        event = {"choices": [{"delta": {"tool_calls": [{"index": 0}]}}], "usage": usage}
        return SimpleNamespace(stream=lambda path, body: [(0.1, event)])

    counts, table = {"a": [], "b": [], "failed": []}, import_module("race_results").agent_table
    for name, generated in (("a", 50), ("b", 20)):
        import_module("race_events").agent_session(server(generated), 1, counts[name])
    assert table({"agent_counts": counts}).splitlines()[4:] == [
        "| % cached after the first turn | 90 | 90 |",
        "| generated tokens | 500 | 200 |",
        "| turns with a call | 10 | 10 |",
        "",
        "The servers differ in generated tokens, so their agent times are not for the same work.",
    ]
    assert table({}) == ""


@pytest.mark.slow
def test_a_race_with_a_server_of_ones_own(model_path, tmp_path):
    plain = f"plain={sys.executable} -m llamasrv.server --model {{model}} --port {{port}} --draft none"
    command = [sys.executable, SCRIPTS / "race.py", "--model", model_path, "--rounds", "1", "--out", tmp_path]
    subprocess.run([*command, "--server", plain, "--server", "llamasrv", "--only", "json,memory"], check=True)
    figures = documents.read(tmp_path / "race.json", "race")["figures"]
    assert all(figures[event][name][0] > 0 for event in ("json", "memory") for name in ("plain", "llamasrv"))
    assert (tmp_path / "race.svg").exists()
