"""`sweep`: measures a grid of settings, then confirms the fastest against the defaults in paired runs."""

from __future__ import annotations

import json
import os
import random
import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from llamasrv import LLM
from llamasrv._options import StrictDict, checked
from llamasrv._progress import progress
from llamasrv.api.options import LLMOptions
from llamasrv.errors import ModelError, RequestError
from llamasrv.models import DEFAULT_MODEL, resolve
from llamasrv.native.context import CacheType
from llamasrv.native.devices import machine
from llamasrv.profiling import documents
from llamasrv.profiling.bench import tasks
from llamasrv.profiling.documents import Document
from llamasrv.profiling.options import COMMAS, SEMICOLONS, flag_text, flags, split
from llamasrv.profiling.report import save
from llamasrv.profiling.schemas import Stored
from llamasrv.profiling.sections import Bar, Section
from llamasrv.profiling.stats import format_interval, paired
from llamasrv.recording.provenance import describe, provenance

Point = dict[str, Any]

FINALISTS = 3
MAX_POINTS, MAX_BARS = 10_000, 32
# Each axis, and the options of `LLM` that it sets.
AXES = {
    "threads": ("n_threads",),
    "batch_sizes": ("n_batch",),
    "flash": ("flash_attn",),
    "kv_types": ("type_k", "type_v"),
    "drafts": ("draft",),
    "block_sizes": ("diffusion_block_size",),
    "steps": ("diffusion_steps",),
    "thresholds": ("diffusion_threshold",),
}
USUAL_AXES: dict[str, list[Any]] = {
    "batch_sizes": [128, 512],
    "flash": [True, False],
    "kv_types": ["f16", "q8_0"],
    "drafts": ["auto", "none"],
}
USUAL_DIFFUSION_AXES: dict[str, list[Any]] = {"block_sizes": [16, 32], "steps": [8, 16], "thresholds": [None, 0.9]}


class SweepOptions(StrictDict, total=False):
    """The axes of the grid, and the workload to run at each point."""

    threads: Annotated[list[int], COMMAS, Field(default=[], description="Values of --n-threads, joined by commas.")]
    batch_sizes: Annotated[list[int], COMMAS, Field(default=[], description="Values of --n-batch.")]
    flash: Annotated[list[str | bool], COMMAS, Field(default=[], description="Values of --flash-attn: true,false.")]
    kv_types: Annotated[list[CacheType], COMMAS, Field(default=[], description="Values of --type-k and --type-v.")]
    drafts: Annotated[list[str], SEMICOLONS, Field(default=[], description="Values of --draft, joined by semicolons.")]
    block_sizes: Annotated[list[int], COMMAS, Field(default=[], description="Values of --diffusion-block-size.")]
    steps: Annotated[list[int], COMMAS, Field(default=[], description="Values of --diffusion-steps.")]
    thresholds: Annotated[list[float], COMMAS, Field(default=[], description="Values of --diffusion-threshold.")]
    task: Annotated[str, Field(default="summary", description="Run this task's first prompt, or all of a burst.")]
    prompt: Annotated[str | None, Field(default=None, min_length=1, description="Ask this instead.")]
    max_tokens: Annotated[int, Field(default=64, ge=1, le=2**16, description="Tokens to generate in each run.")]
    rounds: Annotated[
        int, Field(default=16, ge=1, le=1000, description="The most rounds between the finalists and the defaults.")
    ]


class _Row(Stored):
    key: dict[str, Any]
    settings: dict[str, Any]
    error: str | None
    tokens: int | None
    forward_passes: int | None
    elapsed_seconds: float | None
    tokens_per_forward: float | None
    tokens_per_second: float | None


def sweep(
    model: str | os.PathLike[str] = DEFAULT_MODEL, *, out: str | os.PathLike[str] | None = None, **options: Any
) -> Document:
    """Search a grid for the fastest settings.

    `options` are those of `SweepOptions`, and those of `LLM`, which are the defaults to beat.

    Appends each point to sweep.jsonl under `out`, skips those that are there already, and writes sweep.json.
    """
    grid, base = split(SweepOptions, options)
    task, path = _task(grid), resolve(model)
    with LLM(path, **base) as llm:
        origin, is_diffusion = provenance(path, llm.options), llm.model.is_diffusion
    points = _points(grid, base, is_diffusion)
    measure = partial(_measure, path, base, task, grid["max_tokens"])
    # Rows are reused only if all of this is as it was.
    key = {name: origin[name] for name in ("model_sha256", "llama_cpp_commit", "llamasrv", "device")}
    key |= {"options": base, "task": task.name, "prompts": task.prompts, "max_tokens": grid["max_tokens"]}
    log = None if out is None else Path(out) / "sweep.jsonl"
    rows = _measure_grid(points, measure, key, log)
    usual = {"flash_attn": True} | {name: value for name, value in origin["settings"].items() if value is not None}
    ranked = sorted((row for row in rows if not row["error"]), key=lambda row: -row["tokens_per_second"])
    usual["draft"] = checked(LLMOptions, base)["draft"]  # The default is `auto` itself, not the drafters that it chose.
    if is_diffusion:  # Fewer passes can change the answer.
        with_defaults = measure({}).results[0].text
        ranked = [row for row in ranked if row["text"] == with_defaults]
    changes = [{name: value for name, value in row["settings"].items() if usual.get(name) != value} for row in ranked]
    finalists = _confirm([change for change in changes if change][:FINALISTS], measure, grid["rounds"])
    best = max(
        (entry for entry in finalists if (entry["low"] or 0) > 1), key=lambda entry: entry["ratio"], default=None
    )
    return save(documents.new("sweep", rows=rows, finalists=finalists, best=best, provenance=origin), out)


def _points(grid: Mapping[str, Any], base: LLMOptions, is_diffusion: bool) -> list[Point]:
    """Return the grid of the given axes, or else of the usual values of each axis that `base` leaves unset."""
    axes = {axis: grid[axis] for axis in AXES if grid[axis]}
    if not axes:
        cores = machine.default_threads()
        usual = USUAL_DIFFUSION_AXES if is_diffusion else {"threads": [max(1, cores // 2), cores], **USUAL_AXES}
        axes = {axis: values for axis, values in usual.items() if not base.keys() & set(AXES[axis])}
    points: dict[str, Point] = {}
    for count, values in enumerate(product(*axes.values())):
        if count == MAX_POINTS:
            raise RequestError(f"The grid has more than {MAX_POINTS} points. Shorten its axes.")
        given = {name: value for axis, value in zip(axes, values, strict=True) for name in AXES[axis]}
        point = {name: value for name, value in checked(LLMOptions, given).items() if name in given}
        points[json.dumps(point)] = point
    return list(points.values())


def _task(grid: SweepOptions) -> tasks.Task:
    (task,) = tasks.load([grid["task"]])
    return replace(task, prompts=[grid["prompt"]] * task.clients if grid["prompt"] else task.prompts[: task.clients])


def _measure(path: Path, base: LLMOptions, task: tasks.Task, max_tokens: int, point: Point) -> tasks.Outcome:
    """Run the task at one point, on a new `LLM`: a second live engine would change how OpenMP threads wait."""
    settings: Any = {**base, **point}
    with LLM(path, **settings) as llm:
        tasks.run(llm, replace(task, prompts=["Hello"], system=None), max_tokens=2)
        return tasks.run(llm, task, max_tokens=max_tokens, temperature=0, ignore_eos=not task.schema)


def _measure_grid(
    points: list[Point], measure: Callable[[Point], tasks.Outcome], key: Mapping[str, Any], log: Path | None
) -> list[Document]:
    """Return a row for each point, reusing those in `log` that have the same `key`."""
    logged = read_rows(log) if log and log.exists() else []
    earlier = [row for row in logged if row["key"] == key and (row["error"] or row["tokens_per_second"])]
    rows = []
    with progress("Sweeping", len(points)) as report:
        for done, point in enumerate(points, 1):
            row = next((row for row in earlier if row["settings"] == point), None)
            if row is None:
                row = documents.new("sweep-row", settings=point, **_measure_row(measure, point), key=key)
                if log:
                    _append(log, row)
            rows.append(row)
            report(done)
    return rows


def _measure_row(measure: Callable[[Point], tasks.Outcome], point: Point) -> dict[str, Any]:
    try:
        outcome = measure(point)
    except (ModelError, RequestError) as error:  # Such as a quantized V cache without flash attention.
        if isinstance(error, RequestError) and error.param != "diffusion_steps":  # Steps may exceed the block.
            raise
        blank = {name: None for name in _Row.__annotations__ if name not in ("key", "settings")}
        return {**blank, "text": None, "error": str(error)}
    return {
        "tokens": outcome.tokens,
        "text": outcome.results[0].text,
        "forward_passes": outcome.count("passes"),
        "elapsed_seconds": outcome.seconds,
        "tokens_per_forward": outcome.tokens / max(1, outcome.count("passes")),
        "tokens_per_second": 1 / outcome.per_token,
        "error": None,
    }


def read_rows(log: Path) -> list[Document]:
    lines = documents.read_bytes(log).removeprefix(b"\xef\xbb\xbf").splitlines()
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    return [documents.parse(line, f"Line {number} of {log}", "sweep-row", _Row) for number, line in numbered]


def _append(log: Path, row: Document) -> None:
    """Append a row by replacing the file, so that a sweep which is killed leaves no half line behind."""
    before = documents.read_bytes(log).decode("utf-8-sig").rstrip() + "\n" if log.exists() else ""
    documents.write_text(log, before.lstrip() + json.dumps(row) + "\n")


def _confirm(changes: list[Point], measure: Callable[[Point], tasks.Outcome], rounds: int) -> list[dict[str, Any]]:
    """Measure each change again, paired with the defaults, until its interval excludes 1 or the rounds run out.

    The fastest row of a grid is partly the luckiest, so only fresh runs can show that it is better.
    """
    pairs: list[list[tuple[float, float]]] = [[] for _ in changes]
    undecided = list(range(len(changes)))
    with progress("Confirming", rounds) as report:
        for done in range(1, rounds + 1):
            if not undecided:
                break
            candidates: dict[int | None, Point] = {None: {}, **{index: changes[index] for index in undecided}}
            times = {
                index: measure(candidates[index]).per_token for index in random.sample([*candidates], len(candidates))
            }
            for index in list(undecided):
                pairs[index].append((times[None], times[index]))
                interval = paired(*zip(*pairs[index], strict=True))
                if not interval.low <= 1 <= interval.high:
                    undecided.remove(index)
            report(done)
    return [
        {"settings": change, "flags": shlex.join(flags(change)), "rounds": len(times)}
        | paired(*zip(*times, strict=True)).fields()
        for change, times in zip(changes, pairs, strict=True)
    ]


def section(document: Document) -> Section:
    rows, best, speed = document["rows"], document["best"], "tokens_per_second"
    figures = "tokens", "forward_passes", "elapsed_seconds", "tokens_per_forward", speed
    grid = [[*row["settings"].values(), *(row[name] for name in figures)] for row in rows]
    finalists = [
        [one["flags"], one["ratio"], format_interval(one["low"], one["high"]), one["rounds"]]
        for one in document["finalists"]
    ]
    tables = [([*rows[0]["settings"], "tokens", "passes", "seconds", "tokens/pass", "tokens/s"], grid)]
    tables += [(["finalist", "speed-up", "interval", "rounds"], finalists)] if finalists else []
    notes = [f"Blank rows could not run: {error}" for error in dict.fromkeys(row["error"] for row in rows) if error]
    ranked = sorted((row for row in rows if not row["error"]), key=lambda row: -row[speed])[:MAX_BARS]
    bars = [Bar(", ".join(map(flag_text, row["settings"].values())), row[speed], f"{row[speed]:.1f}") for row in ranked]
    conclusion = "No setting beats the defaults beyond noise."
    if best:
        conclusion = f"Best flags: {best['flags']} ({best['ratio']:.2f} times as fast as the defaults)."
    axis = f"tokens a second, by {', '.join(rows[0]['settings'])}"
    return Section("Settings", conclusion, tables, [*notes, f"{describe(document['provenance'])}."], bars, axis)
