"""`llamasrv profile quality`, with real servers."""

import json

import pytest

from llamasrv import cli, profiling
from llamasrv._options import checked
from llamasrv.api.options import LLMOptions
from llamasrv.errors import RequestError
from llamasrv.profiling.accuracy import divergence, sides, summary
from llamasrv.profiling.accuracy.scoring import Answer
from llamasrv.profiling.client import MeasurementError
from tests.support.baseline import baseline  # noqa: F401


@pytest.mark.parametrize(
    "options", [{"against": "no-such-program"}, {"tasks": "poems"}, {"n_tasks": 501}, {"rpc": "127.0.0.1:50052"}]
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(RequestError) as refusal:
        profiling.quality("no-such-model.gguf", **options)
    assert refusal.value.param.startswith(*options)


def test_llama_server_is_the_reference_if_it_is_on_the_path(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert sides.find_llama_server(None) is None
    (tmp_path / "llama-server").touch(0o755)
    assert sides.find_llama_server(None) == str(tmp_path / "llama-server")
    assert sides.find_llama_server("plain") is None


def test_the_reference_gets_the_same_settings(tiny):
    settings = checked(LLMOptions, {"type_k": "q8_0", "chat_template": "{{ messages }}"})
    command = " ".join(sides.reference("llama-server", tiny(), settings).command)
    assert "--cache-type-k q8_0" in command
    assert command.endswith("--chat-template {{ messages }}")
    plain = sides.reference(None, tiny(), settings).command
    assert {"--type-k=q8_0", "--own-kernels=false", "--draft=none"} <= set(plain)


def test_a_worse_kind_exits_with_1_and_shows_in_every_file(tiny, tmp_path, monkeypatch, capsys):
    def run(side, rounds, report, seconds=None):
        values = [task.expected if side.name == "plain" else {} for tasks in rounds for task in tasks]
        return sides.Run([Answer(json.dumps(value)) for value in values], len(rounds), {})

    monkeypatch.setattr(sides, "run", run)
    flags = ["--model", tiny(), "--against=plain", "--tasks=extraction", "--n-tasks=8", "--kl-tokens=0"]
    assert cli.main(["profile", "quality", *map(str, flags), "--out", str(tmp_path)]) == 1
    for text in capsys.readouterr().out, *((tmp_path / name).read_text() for name in ("quality.md", "report.html")):
        assert "Worse: llamasrv is below the plain path beyond noise on extraction." in text
        assert "cannot catch" in text
        assert "-100.0" in text
    assert json.loads((tmp_path / "quality.json").read_text())["examples"][0]["answer"]["content"] == "{}"


def test_a_reference_that_answers_nothing_is_no_pass(tiny, monkeypatch):
    monkeypatch.setattr(sides, "run", lambda *_: sides.Run([Answer(error="status 400")], 1, {}))
    with pytest.raises(MeasurementError, match=r"answered no task\. status 400"):
        profiling.quality(tiny(), against="plain")


def test_a_cache_type_that_the_settings_rule_out_is_a_note(tiny):
    rows, notes = divergence.measure(tiny(), checked(LLMOptions, {"flash_attn": False, "own_kernels": False}), 8)
    assert rows == []
    assert [note[:27] for note in notes[:2]] == ["Not measured: q8_0 KV cache", "Not measured: q4_0 KV cache"]
    assert "kernels are not measured" in notes[2]


@pytest.mark.slow
def test_divergence_grows_as_the_cache_type_shrinks(model_path, our_kernels):
    rows, notes = divergence.measure(model_path, checked(LLMOptions, {}), 128)
    q8_0, q4_0, kernels = rows
    assert (notes, [row["tokens"] for row in rows]) == ([], [128] * 3)
    assert 0 < q8_0["mean_kl"] < q4_0["mean_kl"] / 4
    assert 0 < kernels["mean_kl"] < 0.02
    assert kernels["top_token_agreement"] > 0.8


@pytest.mark.slow
def test_the_plain_path_caches_nothing_and_a_time_limit_leaves_whole_rounds(model_path):
    result = profiling.quality(model_path, against="plain", tasks="tools", time_limit=1e-6, kl_tokens=0)
    assert result["rows"][0]["tasks"] == 4
    assert not [note for note in result["notes"] if "failed" in note]
    assert result["notes"][-1] == "The time limit left 4 of 64 tasks a kind."
    assert result["reference"]["cached_tokens"] == 0 < result["llamasrv"]["cached_tokens"]


@pytest.mark.slow
@pytest.mark.timeout(300, func_only=True)
def test_no_kind_of_task_is_worse_than_on_llama_server(model_path, baseline):  # noqa: F811
    # The kinds on which this model is right often enough under llama-server for llamasrv to be able to lose.
    kinds = "extraction,copying"
    result = profiling.quality(model_path, against=baseline / "llama-server", tasks=kinds, n_tasks=32, kl_tokens=0)
    print(summary.section(result).markdown())
    assert result["verdict"] == "pass", json.dumps(result["examples"], indent=1)
    assert [row["tasks"] for row in result["rows"]] == [32, 32]
    assert not [note for note in result["notes"] if "failed" in note]
    # Otherwise the pass would say nothing.
    assert sum(row["reference_right"] for row in result["rows"]) >= 12
