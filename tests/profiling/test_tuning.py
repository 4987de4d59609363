"""`profile step`, `profile sweep` and `profile speculative`."""

import csv
import json
import shlex
from types import SimpleNamespace

import pytest

from llamasrv import cli, profiling
from llamasrv.errors import RequestError
from llamasrv.profiling import documents
from llamasrv.profiling.bench import step, tasks
from llamasrv.profiling.bench import sweep as sweeps


def test_step_reports_each_point(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(step, "BANDWIDTH_BYTES", 2**20)
    flags = ["--depth", "0,5", "--batch", "1,2", "--repeat", "2", "--json", "--out", str(tmp_path)]
    assert cli.main(["profile", "step", "--model", str(tiny()), *flags]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["depth"], row["batch"]) for row in rows] == [(0, 1), (0, 2), (5, 1), (5, 2)]
    for row in rows:
        assert row["min_ms"] <= row["median_ms"] <= row["p99_ms"] <= row["max_ms"]
        assert row["tokens_per_second"] == pytest.approx(1000 * row["batch"] / row["median_ms"])
    assert len((tmp_path / "step.csv").read_text().splitlines()) == 5


def test_every_step_runs_at_the_same_depth(model):
    with model.context(n_ctx=14, n_seq=2) as context:
        times = step.step_times(context, 5, 2)
        for _ in range(3):
            next(times)
            assert [context.length(seq) for seq in (0, 1)] == [7, 7]


@pytest.mark.slow
def test_a_sweep_resumes_and_keeps_points_that_cannot_run(tiny, tmp_path, capsys):
    options = {"prompt": "Hi", "max_tokens": 2, "rounds": 1, "n_ctx": 128, "kv_types": "Q8_0", "out": tmp_path}
    (first,) = profiling.sweep(tiny(), flash=True, **options)["rows"]
    assert (first["tokens"], first["error"]) == (2, None)
    log = tmp_path / "sweep.jsonl"
    log.write_text(log.read_text() + "\n", "utf-8-sig", newline="\r\n")
    document = profiling.sweep(tiny(), flash="true,false", **options)
    assert document["rows"] == sweeps.read_rows(log)
    assert document["rows"][0] == first
    assert "flash" in document["rows"][1]["error"]
    sweeps.section(document).show()
    assert "No setting beats the defaults" in capsys.readouterr().out
    log.write_text(log.read_text()[:-20])
    with pytest.raises(RequestError, match=r"Line 2 .* damaged"):
        sweeps.read_rows(log)


def test_only_a_real_gain_is_confirmed():
    def measure(point):
        return SimpleNamespace(per_token={None: 1, 1: 0.8, 2: 1, 3: 1.5}[point.get("n_batch")])

    faster, equal, slower = sweeps._confirm([{"n_batch": size} for size in (1, 2, 3)], measure, 16)
    assert faster["flags"] == "--n-batch=1"
    assert slower["high"] < equal["low"] < 1 < equal["high"] < faster["low"]
    assert faster["rounds"] < equal["rounds"] == 16


def test_speculative_drafts_on_one_side_only_and_from_no_earlier_run(llm):
    task = tasks.Task("count", ["Repeat: one two three one two three one two three"], {"temperature": 0})
    with llm.runtime.engine.speculating_with(None):
        runs = [tasks.run(llm, task, max_tokens=4, ignore_eos=True) for _ in range(2)]
    assert [(run.count("drafted"), run.results[0].usage.cached_tokens) for run in runs] == [(0, 0), (0, 0)]
    assert llm.runtime.engine._stepper.speculation


@pytest.mark.slow
def test_a_speculative_row_has_the_command_that_repeats_it(tiny, tmp_path, monkeypatch, capsys):
    task = tasks.Task("edit", ["Copy:\n```\nx = 1\n```"], {"temperature": 0})
    monkeypatch.setattr(tasks, "load", lambda names: [task])
    options = {"n_threads": 1, "drafts": "ngram;layers:2,prediction", "rounds": 1, "max_tokens": 3, "n_ctx": 256}
    plain, layered = profiling.speculative(tiny(), out=tmp_path, **options)["rows"]
    assert plain["draft_params"] == 0 < layered["draft_params"] < layered["params"]
    assert layered["speedup"] == pytest.approx(layered["plain_ms_per_token"] / layered["ms_per_token"], rel=1e-3)
    with (tmp_path / "speculative.csv").open() as file:
        command = list(csv.DictReader(file))[1]["command"]
    assert cli.main([*shlex.split(command)[1:], "--json"]) == 0
    assert [row["command"] for row in json.loads(capsys.readouterr().out)["rows"]] == [command]


@pytest.mark.parametrize(
    ("tool", "options", "cause"),
    [
        ("step", {"depth": "3,x"}, "depth"),
        ("step", {"batch": 200, "tokens": 200}, "n_batch"),
        ("step", {"draft": "ngram"}, "no bearing"),
        ("sweep", {"threads": "0"}, "n_threads"),
        ("sweep", {"task": "poem"}, "The tasks are chat"),
        ("speculative", {"drafts": "none"}, "Name a drafter"),
        ("speculative", {"drafts": "prediction", "tasks": "chat"}, "task edit"),
        ("speculative", {"n_thread": 1}, "n_threads"),
    ],
)
def test_bad_options_are_explained(tiny, tool, options, cause):
    with pytest.raises(RequestError, match=cause):
        getattr(profiling, tool)(tiny(), **options)


def test_text_stays_text_in_csv_and_markdown(tmp_path):
    path = documents.write_csv(tmp_path / "t.csv", ["a"], [["=1+1"], [" @x"], [-1.5], ['"two"\nlines']])
    with path.open(newline="") as file:
        assert list(csv.reader(file)) == [["a"], ["'=1+1"], ["' @x"], ["-1.5"], ['"two"\nlines']]
    assert documents.markdown_table(["a"], [["<b>|\n"]]).splitlines()[2] == r"| \<b\>\|\\n |"
