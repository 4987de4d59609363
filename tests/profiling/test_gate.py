import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from llamasrv import cli, native, profiling
from llamasrv.errors import RequestError
from llamasrv.native._loop import PROGRAM, Loop
from llamasrv.profiling import documents
from llamasrv.profiling.gate import summary
from llamasrv.profiling.gate.baselines import Baseline
from llamasrv.profiling.gate.rungs import Rung
from llamasrv.profiling.gate.worker import Order
from llamasrv.profiling.servers import MeasurementError

SCRIPTS = Path(__file__).parents[2] / "profiling"
SHORT = ["--prompt-tokens", "8", "--decode-tokens", "2"]


@pytest.fixture(scope="module")
def one_round(model_path, url, tmp_path_factory):
    out, before = tmp_path_factory.mktemp("gate"), set(psutil.Process().children())
    options = {"time_limit": 0.1, "prompt_tokens": 8, "decode_tokens": 2, "save_baseline": out / "baseline.json"}
    document = profiling.compare(model_path, out=out, against=f"{url}/v1", against_key="hush", **options)
    assert set(psutil.Process().children()) <= before
    return document, out


def test_the_c_loop_draws_what_the_python_loop_draws(model):
    prompt = model.vocab.encode("One, two, three, four, five, six, seven, eight,")
    with model.context(n_ctx=64, n_batch=8) as context, native.Sampler(model.vocab, temperature=0) as sampler:
        with context.slot() as slot:
            expected = [sampler.sample(slot.eval(prompt))]
            expected += [sampler.sample(slot.eval(expected[-1:]))]
        loop = Loop(PROGRAM.compiled(), context)
        tokens, seconds = loop.generate(prompt, 2, sampler, 0, 0)
        assert tokens == expected
        assert 0 < seconds[0] < seconds[1]
        assert loop.generate(prompt[:1], 2, sampler, 1234, 100)[0] == [1234, 1234]


@pytest.mark.slow
def test_every_rung_is_measured_in_every_phase(one_round, url):
    document, out = one_round
    ours, rival = ["native", "control", "low-level", "llm", "http"], url.removeprefix("http://")
    assert [(row["phase"], row["rung"]) for row in document["rows"]] == [
        *[(phase, rung) for phase in ("prefill", "decode") for rung in ours],
        *[(phase, rung) for phase in ("request", "prefill wall", "decode wall") for rung in (*ours, rival)],
    ]
    assert document["verdict"] == "undecided"
    assert document["provenance"]["settings"]["draft"] == "none"
    assert documents.read(out / "compare.json", "compare") == document
    assert "hush" not in documents.dumps(document)
    assert "| decode | http |" in (out / "compare.md").read_text()


@pytest.mark.slow
def test_a_regression_is_named(one_round):
    rows = [{"rung": "llm", "phase": "decode", "ratio": 1.104, "verdict": "regression"}]
    assert "llm decode (+10.4%)" in summary.headline({**one_round[0], "verdict": "regression", "rows": rows})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.slow
def test_a_baseline_survives_an_editor(one_round, tmp_path, encoding):
    document, out = one_round
    (tmp_path / "b.json").write_text((out / "baseline.json").read_text(), encoding, newline="\r\n")
    baseline = Baseline(tmp_path / "b.json")
    assert [interval.ratio for interval in baseline.ratios.values()] == [row["ratio"] for row in document["rows"]]
    assert "another model" in baseline.caveats({**document["provenance"], "model_sha256": ""}, document["workload"])[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"format": "llamasrv.compare", "ver', "damaged"),
        ("[" * 100_000, "damaged"),
        ("[1]", "names no format"),
        ('{"format": "llamasrv.step", "version": 1}', "llamasrv.step"),
        ('{"format": "llamasrv.compare", "version": 2}', "Upgrade"),
        ('{"format": "llamasrv.compare", "version": 1, "rows": [{"rung": "llm", "phase": "decode"}]}', "ratio"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_baseline_is_explained(tmp_path, content, cause):
    (tmp_path / "b.json").write_text(content)
    with pytest.raises(RequestError, match=cause):
        Baseline(tmp_path / "b.json")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--budget", "-1"], "--budget"),
        (["--against", "no-such-program"], "neither a program nor a URL"),
        (["--baseline", "no-such-file.json"], "Cannot read"),
        (["--n-ctx", "8"], "raise n_ctx"),
    ],
)
def test_misuse_exits_with_2(model_path, capsys, flags, cause):
    assert cli.main(["profile", "compare", "--model", str(model_path), *flags]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_no_compiler_exits_with_2_and_the_fix(model_path, tmp_path, monkeypatch, capsys, compiler):
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    assert cli.main(["profile", "compare", "--model", str(model_path)]) == 2
    assert "apt install gcc" in capsys.readouterr().err


@pytest.mark.parametrize("shortcut", [{"draft": "ngram"}, {"own_kernels": True}])
def test_shortcuts_are_refused(model_path, shortcut):
    with pytest.raises(RequestError, match="hide overhead"):
        profiling.compare(model_path, **shortcut)


def test_a_rung_that_skips_work_is_not_timed():
    with pytest.raises(MeasurementError, match="lazy did not give"):
        Rung("lazy", lambda order: [(0.1, [order.token])], None).block([Order([1], 2, 7, "")])


@pytest.mark.slow
def test_the_ci_script_publishes_its_table(model_path, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "page.md"))
    command = [sys.executable, SCRIPTS / "regression.py", "--model", model_path, "--out", tmp_path, *SHORT]
    command += ["--time-limit", "0.1"]
    assert subprocess.run(command, check=False).returncode == 3
    assert subprocess.run([*command, "--allow-undecided"], check=False).returncode == 0
    assert (tmp_path / "page.md").read_text().count("**Undecided") == 2


@pytest.mark.slow
def test_trials_pass_a_clean_run_and_catch_a_gross_slowdown(model_path, tmp_path):
    log = tmp_path / "trials.jsonl"
    command = [sys.executable, SCRIPTS / "gate_trials.py", "--runs", "1", "--slowdown", "300", "--log", log]
    subprocess.run([*command, "--model", model_path, "--budget", "100", "--time-limit", "140", *SHORT], check=True)
    assert [json.loads(line)["status"] for line in log.read_text().splitlines()] == [0, 1]
