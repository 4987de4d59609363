"""Each folder here holds files as one format version wrote them. Never change one: add the next version's beside it."""

from pathlib import Path

import pytest

from llamasrv import native, profiling
from llamasrv.cli import build_parser
from llamasrv.cli.serve import server_options
from llamasrv.errors import RequestError
from llamasrv.profiling.bench.sweep import read_rows
from llamasrv.profiling.gate.baselines import Baseline
from llamasrv.profiling.report import write_report
from llamasrv.server.batch.runner import run_batch
from llamasrv.server.registry.specs import model_specs as lineup

V1 = Path(__file__).with_name("v1")


def test_saved_state(tiny):
    with native.Model(tiny()) as model, model.context() as context:
        slot, cold = context.slot(), context.slot()
        slot.restore((V1 / "slot.state").read_bytes())
        assert slot.tokens == [1, 5, 6]
        assert slot.eval([7]) == pytest.approx(cold.eval([1, 5, 6, 7]), abs=0.01)


def test_server_config():
    options = server_options(build_parser(["serve"]).parse_args(["serve", "--config", str(V1 / "server.toml")]))
    chat, embed = lineup(options)
    assert (options["port"], options["max_loaded"], options["api_key"]) == (8080, 2, ["one", "two"])
    assert (chat.name, chat.settings["model"], chat.settings["n_ctx"]) == ("chat-1.5", str(V1 / "m/chat.gguf"), 8192)
    assert (chat.adapters, chat.settings["idle_timeout"]) == ({"sql": f"{V1 / 'sql.gguf'}:0.5"}, 0)
    assert embed.settings.items() >= {"model": "org/embed:F16", "pooling": "mean", "idle_timeout": 120}.items()


def test_batch_output(model_path, tiny, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests, results = ((V1 / f"batch-{name}.jsonl").read_text() for name in ("requests", "results"))
    source.write_text(requests + requests.splitlines()[0].replace('"a"', '"c"'))
    target.write_text(results)
    with pytest.raises(RequestError, match="differed in the model"):
        run_batch(source, target, {"model": str(tiny())})
    assert run_batch(source, target, {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "n_ctx": 256}) == (3, 2, 1)
    assert target.read_text().startswith(results)


def test_baseline():
    ratios = Baseline(V1 / "compare.json").ratios
    assert len(ratios) == 25
    assert ratios["native", "decode"].ratio == 1


def test_recording(tmp_path):
    profiling.trace(recording=V1 / "recording.jsonl", out=tmp_path)
    assert len((tmp_path / "tokens.csv").read_text().splitlines()) == 1 + 3


def test_sweep_rows():
    [row] = read_rows(V1 / "sweep.jsonl")
    assert (row["settings"], row["tokens"]) == ({"n_threads": 1}, 4)


def test_flame_against_itself():
    assert profiling.flame(recording=V1, against=V1)["samples"] == 11


def test_a_report_of_trace_comparison_and_flame(tmp_path):
    for name in ("trace.json", "compare.json", "flame.json"):
        (tmp_path / name).write_bytes((V1 / name).read_bytes())
    assert write_report(tmp_path).read_text().count("<svg") == 4
