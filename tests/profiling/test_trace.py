"""`profile trace`, and the recordings of `serve --trace`."""

import csv
import json
import time
from collections import defaultdict
from itertools import pairwise

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasrv import Choices
from llamasrv.api.tracing import record
from llamasrv.cli import main
from llamasrv.engine.stats import Step, Work
from llamasrv.errors import RequestError
from llamasrv.profiling import trace
from llamasrv.profiling.tracing import growth, timeline
from llamasrv.profiling.tracing.recording import Recording, load
from llamasrv.profiling.tracing.trace import summary
from llamasrv.recording import recorder as recording
from llamasrv.recording.recorder import Read
from tests.support.servers import eventually, server_process


def rows_of(folder):
    with (folder / "tokens.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def summarized(recorded):
    return summary(recorded, list(timeline.slices(recorded)), list(timeline.tokens(recorded)))


def step(start, *work, decode=0.010, sample=0.001):
    return Step(start, 0.0, 0.0, 0.0, decode, sample, 0.0, 0.0, work, 0, 0)


def part(sequence_id, position, *, tokens=1, accepted=0, produced=1, prefill=False, arrived=0.0):
    return Work(sequence_id, position, tokens, accepted, accepted, produced + accepted, prefill, arrived)


def synthetic_recording(length, *, decode=lambda _: 0.010, sample=lambda _: 0.0001, accepted=lambda _: 0):
    steps, position = [step(0.0, part(1, 0, tokens=10, prefill=True))], 10
    while position < length:
        work = part(1, position, accepted=accepted(position))
        steps.append(step(steps[-1].end, work, decode=decode(position), sample=sample(position)))
        position += work.produced
    return Recording({"backend": "CPU"}, steps)


@pytest.fixture(scope="module")
def traced(model_path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trace")
    options = {"prompt": "=1+1\n=1+1\n=1+1\n", "max_tokens": 20, "requests": 2, "temperature": 0, "n_ctx": 256}
    return folder, trace(model_path, out=folder, **options)


def test_a_workload_accounts_for_all_its_time_and_tokens(traced):
    folder, document = traced
    assert json.loads((folder / "trace.json").read_text())["phases"] == document["phases"]
    assert (document["requests"], document["tokens"]) == (2, 40)
    assert sum(row["ms"] for row in document["phases"]) + document["idle_ms"] == pytest.approx(document["wall_ms"])
    assert min(row["ms"] for row in document["phases"]) >= 0
    assert len(document["provenance"]["model_sha256"]) == 64
    assert document["growth"]["verdict"] == "unknown"


def test_the_csv_has_each_token_with_text_that_a_spreadsheet_will_not_run(traced):
    folder, document = traced
    rows = rows_of(folder)
    first = [row for row in rows if row["request"] == rows[0]["request"]]
    assert "".join(row["text"].removeprefix("'") for row in first) == document["reply"]
    assert "'=" in {row["text"] for row in first}
    assert [int(b["position"]) - int(a["position"]) for a, b in pairwise(first)] == [1] * 19
    for row in rows:
        parts = sum(float(row[f"{name}_ms"]) for name in timeline.PARTS)
        assert parts == pytest.approx(float(row["latency_ms"]), abs=0.001)
        assert float(row["delivery_ms"]) > 0


def test_no_slices_of_a_chrome_track_overlap(traced):
    tracks = defaultdict(list)
    for event in json.loads((traced[0] / "trace.perfetto.json").read_text())["traceEvents"]:
        if event["ph"] == "X":
            tracks[event["tid"]].append(event)
    assert len(tracks) == 3
    for events in tracks.values():
        assert all(a["dur"] >= 0 and a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(events))
    assert sum(event["dur"] for event in tracks[0]) / 1000 == pytest.approx(traced[1]["busy_ms"], abs=0.01)


def test_a_recording_agrees_with_the_results_own_counts_and_clock(llm, tmp_path):
    with record(llm.runtime, tmp_path):
        before = time.perf_counter()
        result = llm.complete("one two three one two three one two", max_tokens=12, temperature=0, ignore_eos=True)
        after = time.perf_counter()
    recorded = load(tmp_path)
    document, tokens = summarized(recorded), list(timeline.tokens(recorded))
    timings = result.timings
    assert timings.queue + timings.prefill + timings.decode <= document["wall_ms"] / 1000 <= after - before
    assert document["passes"] == timings.passes
    assert [token.position for token in tokens] == list(range(result.usage.prompt_tokens, result.usage.total_tokens))
    assert [token.delivery is not None for token in tokens] == [False] * 11 + [True], "nobody waits for the others"


@pytest.mark.parametrize("logprobs", [None, 0])
def test_forced_tokens_get_their_own_positions(llm, tmp_path, logprobs):
    endings = Choices(["red apples are in the basket", "green pears are on the table"])
    with record(llm.runtime, tmp_path):
        result = llm.complete("Fruit:", output=endings, logprobs=logprobs)
    positions = [token.position for token in timeline.tokens(load(tmp_path))]
    assert positions == list(range(result.usage.prompt_tokens, result.usage.total_tokens))


def test_idle_queue_mixed_passes_and_drafts_by_example():
    steps = [
        step(1.0, part(1, 0, tokens=5, prefill=True, arrived=0.5)),
        step(1.012, part(1, 5, accepted=3, arrived=0.5), part(2, 0, tokens=4, prefill=True, arrived=1.002)),
        step(9.0, part(3, 0, tokens=4, prefill=True, arrived=8.999)),
    ]
    recorded = Recording({"backend": "CPU"}, steps, [Read(1, 1.025, 10, True)])
    document = summarized(recorded)
    spent = {row["phase"]: round(row["ms"], 6) for row in document["phases"] if row["ms"]}
    assert spent == {"queue": 501, "prefill": 20, "mixed": 10, "sampling": 3, "remainder": 1, "delivery": 2}
    assert document["idle_ms"] == pytest.approx(8999 - 1025)
    assert document["remainder_share"] == pytest.approx(1 / 537)
    drafted = [token for token in timeline.tokens(recorded) if token.tokens_from_pass == 4]
    assert [token.position for token in drafted] == [6, 7, 8, 9]
    assert [sum(token.parts) for token in drafted] == pytest.approx([0.012 / 4] * 4)


@given(st.lists(st.tuples(st.floats(0, 2), st.sets(st.integers(1, 4), min_size=1), st.integers(0, 3)), min_size=1))
def test_any_traffic_adds_up_on_both_clocks(plan):
    steps, clock, arrived, positions = [], 10.0, {}, defaultdict(int)
    for gap, sequence_ids, accepted in plan:
        work = []
        for sequence_id in sorted(sequence_ids):
            arrived.setdefault(sequence_id, clock + gap / 2)
            at = positions[sequence_id]
            work.append(part(sequence_id, at, accepted=accepted, prefill=not at, arrived=arrived[sequence_id]))
            positions[sequence_id] += work[-1].produced
        steps.append(step(clock + gap, *work))
        clock = steps[-1].end
    recorded = Recording({"backend": "CPU"}, steps)
    slices, tokens = list(timeline.slices(recorded)), list(timeline.tokens(recorded))
    assert all(a.seconds >= 0 and a.start + a.seconds == pytest.approx(b.start) for a, b in pairwise(slices))
    assert sum(piece.seconds for piece in slices) == pytest.approx(clock - min(arrived.values()))
    for sequence_id, since in arrived.items():
        own = [token for token in tokens if token.request == sequence_id]
        assert sum(sum(token.parts) for token in own) == pytest.approx(own[-1].time - since)
        assert [token.position for token in own] == list(range(1, positions[sequence_id] + 1))


@pytest.mark.parametrize(
    ("costs", "verdict"),
    [
        ({}, "flat"),
        ({"decode": lambda at: 0.010 + 0.5 * (at % 97 == 0)}, "flat"),
        ({"decode": lambda at: 0.010 + 0.02 * (at > 600), "accepted": lambda at: 4 * (at > 600)}, "flat"),
        ({"decode": lambda at: 0.010 + at * 1e-5}, "native"),
        ({"sample": lambda at: 0.0001 + at * 1e-7}, "ours"),
        ({"decode": lambda at: 0.010 + at * 1e-5, "sample": lambda at: at * 1e-7}, "both"),
    ],
    ids=["constant", "stalls", "late drafts", "attention", "python", "both"],
)
def test_growth_is_attributed_to_its_cause(costs, verdict):
    assert growth.growth(growth.decode_passes(synthetic_recording(1000, **costs)))["verdict"] == verdict


def test_pythons_time_per_token_by_position():
    ranges = growth.by_position(
        growth.decode_passes(synthetic_recording(810, sample=lambda at: 0.0001 if at < 410 else 0.0003))
    )
    assert [(row["first"], row["last"]) for row in ranges[:2]] == [(10, 109), (110, 209)]
    assert [row["python_ms"] for row in ranges] == pytest.approx([0.1] * 4 + [0.3] * 4)
    assert [row["native_ms"] for row in ranges] == pytest.approx([10] * 8)


@pytest.mark.parametrize("ending", ["terminate", "kill"])
@pytest.mark.slow
def test_a_server_records_real_traffic_without_its_text(tiny, tmp_path, capsys, ending):
    folder = tmp_path / "recorded"
    with server_process("--model", tiny(), "--n-ctx", 256, "--trace", folder) as server:
        ask = {"model": "m", "prompt": "Quokka", "max_tokens": 5, "ignore_eos": True}
        httpx.post(f"{server.url}/v1/completions", json={**ask, "stream": True}, timeout=60).raise_for_status()
        eventually(lambda: len((folder / recording.FILE).read_text().splitlines()) > 1)
        eventually(lambda: trace(recording=folder)["tokens"] == 5)
        httpx.post(f"{server.url}/v1/completions", json=ask, timeout=60).raise_for_status()
        if ending == "kill":
            eventually(lambda: trace(recording=folder)["tokens"] == 10)
        getattr(server, ending)()
        server.wait()
    assert main(["profile", "trace", "--recording", str(folder), "--out", str(folder), "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert (document["requests"], document["tokens"], document["reply"]) == (2, 10, None)
    assert document["idle_ms"] > 0
    assert all(row["delivery_ms"] for row in rows_of(folder)[:5])
    assert not any("Quokka" in path.read_text() for path in folder.iterdir())
    for line in (folder / recording.FILE).read_text().splitlines()[1:]:
        assert line.count('"') == 2 * len(json.loads(line)), "the only strings are the keys"


def test_files_and_memory_are_bounded(llm, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "MAX_FILE_BYTES", 1)
    monkeypatch.setattr(recording, "MAX_PENDING", 2)
    monkeypatch.setattr(recording, "FLUSH_SECONDS", 3600)
    with record(llm.runtime, tmp_path) as recorder:
        for second in range(12):
            recorder.step(step(second, part(1, second)))
            if second % 3 == 2:
                recorder._flush()
    recorded = load(tmp_path)
    assert ([each.start for each in recorded.steps], recorded.lost) == ([6, 7, 9, 10], 4)
    assert len(list(tmp_path.glob("*.jsonl"))) == 2


def test_a_restart_keeps_the_earlier_run_apart_and_a_second_writer_out(llm, tmp_path):
    for second in (1, 2):
        with record(llm.runtime, tmp_path) as recorder:
            recorder.step(step(second, part(1, 0)))
            with pytest.raises(RequestError, match="Something else is recording"), record(llm.runtime, tmp_path):
                pass
    assert [each.start for each in load(tmp_path).steps] == [2]
    assert [each.start for each in load(tmp_path / recording.OLDER_FILE).steps] == [1]


def test_torn_resaved_damaged_and_foreign_recordings(llm, tmp_path):
    with record(llm.runtime, tmp_path):
        llm.complete("Hi", max_tokens=2, ignore_eos=True)
    path = tmp_path / recording.FILE
    whole, expected = path.read_bytes(), load(tmp_path)
    for harmless in (whole + b'{"steps":[[1.', b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n\r\n"), whole.rstrip()):
        path.write_bytes(harmless)
        assert load(tmp_path) == expected
    for content, message in [
        (whole.replace(b'"steps":[', b'"steps":["x",', 1), "damaged at line 2"),
        (whole.replace(b'"version": 1', b'"version": 2'), "version 2"),
        (whole.partition(b"\n")[0], "no steps yet"),
        (b'{"traceEvents": []}', "not a llamasrv.recording"),
        (b"", "damaged"),
    ]:
        path.write_bytes(content)
        with pytest.raises(RequestError, match=message):
            trace(recording=tmp_path)


def test_the_recordings_format_is_that_of_version_1():
    """Steps are stored as arrays, so a change in their fields needs a new version."""
    phases = "admit", "plan", "draft", "decode", "sample", "text", "post"
    assert Step._fields[: recording.STORED_STEP_FIELDS] == ("start", *phases, "work", "waiting", "kv_used")
    assert Work._fields == ("job", "position", "tokens", "drafted", "accepted", "produced", "is_prefill", "arrived")


def test_the_command_prints_tables_and_refuses_what_it_would_ignore(tiny, tmp_path, capsys):
    assert main(["profile", "trace", "--model", str(tiny()), "--n-ctx", "64", "--max-tokens", "3"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("remainder", "in all", "Python ms/token", "Too short to judge"))
    assert main(["profile", "trace", "--recording", str(tmp_path), "--max-tokens", "3"]) == 2
    assert "max_tokens describes a workload" in capsys.readouterr().err


def test_a_gpus_idle_time_is_all_but_the_passes():
    steps = [
        Step(start, 0.001, 0, 0, 0.008, 0.001, 0, 0, (Work(1, 9, 1, 0, 0, 1, False, 0),), 0, 0) for start in (1, 1.01)
    ]
    recorded = Recording({"backend": "CUDA"}, steps, launch=0.002, overlap=0.005, gpu_memory={"CUDA0": (2**30, 2**33)})
    assert summarized(recorded)["device"]["summary"] == (
        "The GPU sat idle between forward passes for 4 ms, 20.0% of the time. Launching passes took 2 ms, and 5 ms of "
        "the host's work overlapped them. CUDA0 had up to 1.0 of 8.0 GiB in use."
    )
    assert summarized(Recording({"backend": "CPU"}, steps))["device"] is None
