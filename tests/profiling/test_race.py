import subprocess
import sys
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

import pytest

from llamasrv.profiling import documents, tasks
from llamasrv.profiling.servers import Client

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


@pytest.mark.slow
def test_a_race_with_a_server_of_ones_own(model_path, tmp_path):
    plain = f"plain={sys.executable} -m llamasrv.server --model {{model}} --port {{port}} --draft none"
    command = [sys.executable, SCRIPTS / "race.py", "--model", model_path, "--rounds", "1", "--out", tmp_path]
    subprocess.run([*command, "--server", plain, "--server", "llamasrv", "--only", "json,memory"], check=True)
    figures = documents.read(tmp_path / "race.json", "race")["figures"]
    assert all(figures[event][name][0] > 0 for event in ("json", "memory") for name in ("plain", "llamasrv"))
    assert (tmp_path / "race.svg").exists()
