"""The regression gate: its layers, baselines and errors."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from llamasrv import LLM, cli, native, profiling
from llamasrv.errors import RequestError
from llamasrv.native import raw
from llamasrv.native.bench.reference_loop import PROGRAM, Loop
from llamasrv.native.kernels import build
from llamasrv.profiling import documents
from llamasrv.profiling.client import MeasurementError
from llamasrv.profiling.gate import _new_judge, layers, meter, summary, worker
from llamasrv.profiling.gate.baselines import Baseline
from llamasrv.profiling.gate.layers import Layer
from llamasrv.profiling.gate.worker import Request
from tests.support.servers import serving

SCRIPTS = Path(__file__).parents[2] / "profiling"
SHORT = ["--prompt-tokens", "8", "--decode-tokens", "2"]


V1 = Path(__file__).parents[1] / "compatibility" / "v1"
ONE_ROUND = {"time_limit": 0.1, "prompt_tokens": 8, "decode_tokens": 2, "n_threads": 1}

# These run at the start of each of the gate's processes, so the product needs no switch for them.
COUNT_NODES = """
import sys
from pathlib import Path

from llamasrv.native.kernels import selection
from llamasrv.native.kernels.executor import Executor
from llamasrv.profiling.gate.meter import Meter

selection.MIN_SPEEDUP = 0
executors, adopting, read = [], Executor.adopting, Meter.read


def adopt_and_keep(executor):
    executors.append(executor)
    return adopting(executor)


def read_and_log(meter, **keywords):
    counts = [item for executor in executors for item in executor.counts().items()]
    with Path(__file__).with_name(f"{sys.argv[1]}.log").open("a") as log:
        print(sum(count.taken for kind, count in counts if str(kind) == "q8_0 matmul"), file=log)
    return read(meter, **keywords)


Executor.adopting, Meter.read = adopt_and_keep, read_and_log
"""
# Makes each step of an engine four times as long, and each forward pass on our kernels eight times.
SLOW_DOWN = """
from time import perf_counter, sleep

from llamasrv.engine.core import Engine
from llamasrv.native import raw
from llamasrv.native.kernels.executor import Executor

start_engine, adopting = Engine.__init__, Executor.adopting


def start_slow_engine(engine, *arguments):
    start_engine(engine, *arguments)
    if not engine.context_options["own_kernels"]:
        engine._observers = [*engine._observers, lambda step: sleep(3 * (step.end - step.start))]


def adopt_with_slow_kernels(executor):
    process = raw.llama_process
    Executor.adopting = adopting  # A load adopts several times, and one slowdown is enough.

    def slow_process(*arguments):
        start = perf_counter()
        status = process(*arguments)
        sleep(7 * (perf_counter() - start))
        return status

    raw.llama_process = slow_process
    return adopting(executor)


Engine.__init__, Executor.adopting = start_slow_engine, adopt_with_slow_kernels
"""


def run_in_workers(monkeypatch, folder, code):
    (folder / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture(scope="module")
def quantized(tiny, tmp_path_factory):
    """A tiny model of a type that our matmul takes."""
    path = tmp_path_factory.mktemp("quantized") / "tiny-q8_0.gguf"
    native.quantize(tiny(), path, "Q8_0")
    return path


@pytest.fixture(scope="module")
def one_round(quantized, tmp_path_factory):
    """A result, its folder, and the name of the external server in it."""
    out, before = tmp_path_factory.mktemp("gate"), set(psutil.Process().children())
    options = {**ONE_ROUND, "baseline": V1 / "compare.json", "save_baseline": out / "baseline.json"}
    with LLM(quantized, n_ctx=64, n_threads=1) as llm, serving(llm) as url, pytest.MonkeyPatch.context() as monkeypatch:
        run_in_workers(monkeypatch, out, COUNT_NODES)
        document = profiling.compare(quantized, out=out, against=f"{url}/v1", against_key="hush", **options)
    assert set(psutil.Process().children()) <= before
    return document, out, url.removeprefix("http://")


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
def test_every_layer_is_measured_in_every_phase(one_round):
    document, out, external = one_round
    ours = ["native", "control", "low-level", "llm", "http"]
    forward = ("prefill forward", "decode forward") if build.runnable_builds() else ()
    assert [(row["phase"], row["rung"]) for row in document["rows"]] == [
        *[(phase, layer) for phase in ("prefill", "decode") for layer in ours],
        *[(phase, layer) for phase in ("request", "prefill wall", "decode wall") for layer in (*ours, external)],
        *[(phase, layer) for phase in forward for layer in ("native", "control", "kernels")],
    ]
    assert document["verdict"] == "undecided"
    assert document["provenance"]["settings"]["draft"] == "none"
    assert documents.read(out / "compare.json", "compare") == document
    assert "hush" not in documents.dumps(document)
    assert "| decode | http |" in (out / "compare.md").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("our_kernels")
def test_our_kernels_run_in_their_layer_and_in_no_other(one_round):
    taken = {log.stem: list(map(int, log.read_text().split())) for log in one_round[1].glob("*.log")}
    kernels = taken.pop("kernels")
    assert {name: set(counts) for name, counts in taken.items()} == {name: {0} for name in layers.WORKERS[:-1]}
    # The meter is read before and after each of a block's three requests.
    for start in range(0, len(kernels), 4):
        assert all(before < after for before, after in itertools.pairwise(kernels[start : start + 4]))


@pytest.mark.parametrize("layer", ["low-level", "llm", "kernels"])
def test_the_meter_times_each_call_of_llama_process(tiny, monkeypatch, layer):
    raw.library.load()
    monkeypatch.setattr(raw, "llama_process", raw.llama_process)  # Takes the meter off again afterwards.
    monkeypatch.setattr(meter, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    options = {} if layer == "low-level" else {"n_ctx": 64, "draft": "none", "own_kernels": layer == "kernels"}
    run, layer_meter, _ = worker.load(layer, {"model": tiny(), "options": options, "context": {"n_ctx": 64}})
    run(Request([5, 6, 7], 4, 270, "salt"))
    assert layer_meter.read() == (4, 0), "on this clock, each forward pass takes one second"


@pytest.mark.slow
@pytest.mark.usefixtures("our_kernels")
def test_a_baseline_holds_the_kernels_only_if_it_measured_them_in_the_same_conditions(one_round):
    document, out, _ = one_round
    assert any("has no rows for llamasrv's kernels" in note for note in document["notes"])
    baseline, origin, workload = Baseline(out / "baseline.json"), document["provenance"], document["workload"]
    for changes, sizes, applies in [
        ({}, {}, True),
        ({"cpu": "another"}, {}, False),
        ({"settings": {"n_threads": 999}}, {}, False),
        ({"model_sha256": ""}, {}, False),
        ({}, {"depth": 999}, False),
    ]:
        judge, notes = _new_judge(0, baseline, True, origin | changes, workload | sizes)
        judge.add({"decode forward": {"native": 1, "control": 1, "kernels": 1}})
        assert judge.rows[-1].limit == (baseline.ratios["kernels", "decode forward"].ratio if applies else 1.1)
        assert any("only compared with native" in note for note in notes) != applies


def test_each_reason_for_not_measuring_the_kernels_is_given(monkeypatch):
    assert "own_kernels is off" in layers._why_no_kernels({"own_kernels": False}, has_devices=False)
    assert "GPU" in layers._why_no_kernels({}, has_devices=True)
    monkeypatch.setattr(build, "runnable_builds", list)
    assert "AVX2" in layers._why_no_kernels({}, has_devices=False)


def test_a_regression_is_named():
    rows = [{"rung": "llm", "phase": "decode", "ratio": 1.104, "verdict": "regression"}]
    rows += [{"rung": "kernels", "phase": "decode forward", "ratio": 0.88, "limit": 0.84, "verdict": "regression"}]
    headline = summary.headline({"budget": 5, "baseline": "b.json", "verdict": "regression", "rows": rows})
    assert "llm decode (+10.4%), kernels decode forward (0.880 of native's time, limit 0.840)" in headline


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.slow
def test_a_baseline_loads_after_an_editor_changes_its_encoding(one_round, tmp_path, encoding):
    document, out, _ = one_round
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
        (["--against-rev", "no-such-revision"], "neither a checkout's folder nor a revision"),
        (["--against-rev", "HEAD", "--lead", "1,1"], "cannot go with against_rev"),
    ],
)
def test_misuse_exits_with_2(tiny, capsys, flags, cause):
    assert cli.main(["profile", "compare", "--model", str(tiny()), *flags]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_no_compiler_exits_with_2_and_the_fix(tiny, tmp_path, monkeypatch, capsys, compiler):
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    assert cli.main(["profile", "compare", "--model", str(tiny())]) == 2
    assert "apt install gcc" in capsys.readouterr().err


def test_drafts_are_refused(tiny):
    with pytest.raises(RequestError, match="hide overhead"):
        profiling.compare(tiny(), draft="ngram")


def test_a_layer_that_skips_work_is_not_timed():
    with pytest.raises(MeasurementError, match="lazy did not give"):
        Layer("lazy", lambda request: [(0.1, [request.token])], None).block([Request([1], 2, 7, "")])


@pytest.mark.slow
def test_the_ci_script_publishes_its_table_and_says_that_the_kernels_are_off(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "page.md"))
    command = [sys.executable, SCRIPTS / "regression.py", "--model", tiny(), "--out", tmp_path, *SHORT]
    command += ["--time-limit", "0.1", "--n-threads", "1"]
    assert subprocess.run(command, check=False).returncode == 3
    assert subprocess.run([*command, "--allow-undecided", "--own-kernels", "false"], check=False).returncode == 0
    _, with_kernels, without = (tmp_path / "page.md").read_text().split("**Undecided")
    assert "is off" not in with_kernels
    assert "kernels are not measured: own\\_kernels is off" in without
    assert "| kernels |" not in without


@pytest.mark.slow
def test_a_clean_run_passes_and_an_injected_slowdown_fails(model_path, tmp_path, monkeypatch, capsys):
    """This needs a real model: beside a tiny one's forward pass, any overhead is far over the budget."""
    command = ["profile", "compare", "--json", "--model", str(model_path), "--budget", "100", "--time-limit", "140"]
    assert cli.main([*command, *SHORT]) == 0
    capsys.readouterr()
    run_in_workers(monkeypatch, tmp_path, SLOW_DOWN)
    assert cli.main([*command, *SHORT]) == 1
    rows = {(row["rung"], row["phase"]): row for row in json.loads(capsys.readouterr().out)["rows"]}
    assert rows["llm", "decode"]["ratio"] > rows["llm", "decode"]["limit"]
    if build.runnable_builds():
        assert rows["kernels", "decode forward"]["ratio"] > rows["kernels", "decode forward"]["limit"]


def test_a_pass_names_the_rows_that_lie_above_their_limit():
    rows = [{"rung": "http", "phase": "decode wall", "ratio": 1.31, "limit": 1.15, "verdict": "pass"}]
    assert "http decode wall (+31.0%)" in summary.headline(
        {"budget": 15, "baseline": None, "verdict": "pass", "rows": rows}
    )


@pytest.mark.parametrize(("ratio", "verdict"), [(0.5, "pass"), (0.7, "regression")])
def test_the_lead_over_native_has_a_floor(ratio, verdict):
    judge, _ = _new_judge(25, None, True, {}, {}, [1.5, 1])
    for _ in range(12):
        judge.add({"prefill forward": {"native": 1, "control": 1, "kernels": ratio}})
    assert (judge.rows[-1].limit, judge.rows[-1].verdict) == (pytest.approx(1 / 1.5), verdict)


@pytest.mark.slow
def test_each_revision_runs_its_own_code(tiny, tmp_path):
    package = shutil.copytree(Path(profiling.__file__).parents[1], tmp_path / "llamasrv")
    with (package / "api" / "llm.py").open("a") as file:
        file.write(
            "\nimport time\nfast = LLM.complete\nLLM.complete = lambda *a, **k: time.sleep(0.1) or fast(*a, **k)\n"
        )
    document = profiling.compare(tiny(), against_rev=str(tmp_path), depth=64, n_ctx=2048, n_threads=1, time_limit=0.1)
    rows = {row["phase"]: row for row in document["rows"] if row["rung"] == "this checkout"}
    assert list(rows) == ["prefill", "decode at depth", "eight clients", "mean of those", "drafting"]
    # The sleep is a lower bound on the other revision's time, whatever the machine's speed.
    assert document["rounds"]["drafting"][0]["revision"] >= 0.1 / 80
