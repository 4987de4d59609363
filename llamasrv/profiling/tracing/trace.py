"""`trace`: where each token's time goes, in a workload or in a server's recording."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any, Unpack

import numpy as np

from llamasrv import LLM
from llamasrv._options import checked, only
from llamasrv._progress import progress
from llamasrv.api import tracing
from llamasrv.api.options import LLMOptions
from llamasrv.errors import RequestError
from llamasrv.models import DEFAULT_MODEL
from llamasrv.profiling import documents
from llamasrv.profiling.documents import Document
from llamasrv.profiling.options import refuse_never_used
from llamasrv.profiling.report import save
from llamasrv.profiling.tracing import device, findings, growth, timeline
from llamasrv.profiling.tracing.recording import Recording, load, load_program, recordings_in
from llamasrv.profiling.tracing.timeline import Slice, Token
from llamasrv.profiling.workload import Workload, WorkloadOptions, generate, refuse_unused, run_program, warm_up

# The text of each token, by request and position.
Pieces = Mapping[tuple[int, int], str]
_OTHER_MODEL = "Another model was recorded too. Give --recording {}"
COLUMNS = (
    *("request", "position", "time_ms", "latency_ms"),
    *(f"{part}_ms" for part in timeline.PARTS),
    *("delivery_ms", "requests_in_pass", "tokens_from_pass", "text"),
)


def trace(
    model: str | os.PathLike[str] | None = None,
    *,
    command: Sequence[str] | None = None,
    recording: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    **options: Unpack[WorkloadOptions],
) -> Document:
    """Run a workload on `model`, run the program `command`, or read a `recording` that `LLAMASRV_TRACE` led to.

    `out` gets trace.json, tokens.csv, trace.perfetto.json and report.html.
    """
    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)
    pieces: Pieces = {}
    source: Document = {"workload": None, "reply": None}
    notes: list[str] = []
    program = None
    if command is not None:
        refuse_unused({"model": model, "recording": recording, **options}, "a command")
        recorded, program, notes = _run_command(command, out)
    elif recording is None:
        refuse_never_used(options)
        options = checked(WorkloadOptions, options)
        recorded, pieces, reply = _run(model or DEFAULT_MODEL, options)
        source = {"workload": only(Workload, options), "reply": reply}
    else:
        refuse_unused({"model": model, **options}, "a recording")
        largest, *others = recordings_in(Path(recording))
        recorded, notes = load(largest), list(map(_OTHER_MODEL.format, others))
    slices, tokens = list(timeline.slices(recorded)), list(timeline.tokens(recorded))
    totals = summary(recorded, slices, tokens, program)
    document = documents.new("trace", provenance=recorded.provenance, **source, **totals, notes=notes)
    if out is not None:
        folder, origin_time = Path(out), slices[0].start
        documents.write_csv(folder / "tokens.csv", COLUMNS, (_row(token, origin_time, pieces) for token in tokens))
        chrome = {"traceEvents": list(_events(slices, tokens, origin_time)), "otherData": recorded.provenance}
        documents.write_text(folder / "trace.perfetto.json", json.dumps(chrome, separators=(",", ":")))
    return save(document, out)


def _run_command(
    command: Sequence[str], out: str | os.PathLike[str] | None
) -> tuple[Recording, findings.Program, list[str]]:
    """Record a program. Return the recording, where else its time went, and notes."""
    with recordings_folder(out) as folder:
        start = perf_counter()
        status = run_program(command, {tracing.VARIABLE: str(folder), tracing.SUBFOLDERS_VARIABLE: "1"})
        seconds, ending = perf_counter() - start, f"The program exited with status {status}."
        if not any(folder.iterdir()):
            raise RequestError(
                f"{ending} It made no llamasrv.LLM, so nothing was recorded. For a program that calls a server, trace "
                "the server with --url. For embeddings or the low-level API, use `llamasrv profile flame`."
            )
        recorded, besides, loads, others = load_program(folder)
    notes = [ending] * bool(status) + list(map(_OTHER_MODEL.format, others))
    return recorded, findings.Program(seconds, besides, loads), notes


@contextmanager
def recordings_folder(out: str | os.PathLike[str] | None) -> Iterator[Path]:
    """Yield a new folder for recordings. Under `out` it stays, and otherwise it is deleted."""
    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch if out is None else tempfile.mkdtemp(prefix="recordings-", dir=out)).absolute()


def _run(model: str | os.PathLike[str], options: WorkloadOptions) -> tuple[Recording, Pieces, str]:
    """Record a workload. Return the recording, the text of each token, and the first choice's text."""
    with LLM(model, **only(LLMOptions, options)) as llm, tempfile.TemporaryDirectory() as folder:
        warm_up(llm)
        with progress("Tracing", 1) as done, tracing.record(llm.runtime, Path(folder)) as recorder:
            done(0)
            recorder.called = perf_counter()
            choices, result = generate(llm, options, done)
        pieces = {
            (sequence_id, position): llm.model.vocab.piece(token).decode(errors="backslashreplace")
            for sequence_id, choice in choices.items()
            for position, token in enumerate(result.choices[choice].tokens, result.usage.prompt_tokens)
        }
        return load(Path(folder)), pieces, result.text


def summary(
    recording: Recording, slices: Sequence[Slice], tokens: Sequence[Token], program: findings.Program | None = None
) -> Document:
    """Return the totals, shares and latencies of a recording.

    All shares are of one total: a program's whole run, or else the time that was not idle.
    """
    seconds = dict.fromkeys(timeline.PHASES, 0.0)
    for piece in slices:
        seconds[piece.phase] += piece.seconds
    idle = seconds.pop("idle")
    wall = slices[-1].start + slices[-1].seconds - slices[0].start
    busy = (wall - idle) or 1.0
    if program:
        seconds |= {**program.besides, "your program": max(0, program.seconds - busy - sum(program.besides.values()))}
    total = sum(seconds.values()) or 1.0
    passes = growth.decode_passes(recording)
    mean = growth.per_token(passes) if passes else {}
    first_tokens = {token.request: token for token in reversed(tokens)}
    requests = findings.requests_of(recording)
    return {
        "findings": findings.findings(recording, requests, seconds, program.loads if program else 0),
        "slowest": findings.slowest(requests),
        "requests": len({work.job for step in recording.steps for work in step.work}),
        "tokens": len(tokens),
        "passes": len(recording.steps),
        "lost_steps": recording.lost,
        "wall_ms": 1000 * wall,
        "idle_ms": 1000 * idle,
        "busy_ms": 1000 * (wall - idle),
        "total_ms": 1000 * total,
        "phases": [{"phase": name, "ms": 1000 * spent, "share": spent / total} for name, spent in seconds.items()],
        "remainder_share": seconds["remainder"] / busy,
        "device": device.summary(recording, busy),
        "native_ms_per_token": mean.get("native_ms"),
        "python_ms_per_token": mean.get("python_ms"),
        "latency_ms": {
            "queue": _percentiles([token.parts[0] * token.tokens_from_pass for token in first_tokens.values()]),
            "first token": _percentiles([sum(token.parts) * token.tokens_from_pass for token in first_tokens.values()]),
            "later tokens": _percentiles([sum(t.parts) for t in tokens if t.time != first_tokens[t.request].time]),
            "delivery": _percentiles([token.delivery for token in tokens if token.delivery is not None]),
            "whole request": _percentiles([request.ended - request.arrived for request in requests]),
        },
        "by_position": growth.by_position(passes),
        "growth": growth.growth(passes),
        "points": growth.points(passes),
    }


def _percentiles(seconds: Sequence[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    return dict(zip(("median", "p99", "max"), (1000 * np.percentile(seconds, [50, 99, 100])).tolist(), strict=True))


def _row(token: Token, origin_time: float, pieces: Pieces) -> Sequence[object]:
    times = token.time - origin_time, sum(token.parts), *token.parts, token.delivery
    in_ms = (None if seconds is None else round(1000 * seconds, 4) for seconds in times)
    text = pieces.get((token.request, token.position))
    return token.request, token.position, *in_ms, token.batch, token.tokens_from_pass, text


def _events(slices: Sequence[Slice], tokens: Sequence[Token], origin_time: float) -> Iterator[dict[str, Any]]:
    """Yield events in Chrome's Trace Event Format: a track for the engine, and one for each request."""

    def event(name: str, track: int, start: float, end: float, **details: object) -> dict[str, Any]:
        # Times are whole microseconds, because a viewer drops a slice that overlaps its neighbour by a rounding error.
        begins, ends = round(1e6 * (start - origin_time)), round(1e6 * (end - origin_time))
        return {"name": name, "ph": "X", "pid": 1, "tid": track, "ts": begins, "dur": ends - begins, "args": details}

    for track in (0, *dict.fromkeys(token.request for token in tokens)):
        name = f"request {track}" if track else "engine"
        yield {"name": "thread_name", "ph": "M", "pid": 1, "tid": track, "args": {"name": name}}
    ends = [*(piece.start for piece in slices[1:]), slices[-1].start + slices[-1].seconds]
    for piece, end in zip(slices, ends, strict=True):
        details = {}
        if piece.step and piece.phase in timeline.NATIVE:
            computed = sum(work.tokens + work.drafted for work in piece.step.work)
            details = {"requests": len(piece.step.work), "tokens": computed, "waiting": piece.step.waiting}
        if piece.phase != "idle":
            yield event(piece.phase, 0, piece.start, end, **details)
    clocks: dict[int, float] = {}
    for token in tokens:
        since = clocks.get(token.request, max(origin_time, token.time - sum(token.parts) * token.tokens_from_pass))
        if since < token.time:
            name = "token" if token.request in clocks else "first token"
            yield event(name, token.request, since, token.time, position=token.position, tokens=token.tokens_from_pass)
        clocks[token.request] = token.time
