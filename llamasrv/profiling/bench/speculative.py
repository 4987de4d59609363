"""`speculative`: the speed-up of speculative decoding for each drafter and task, over plain decoding."""

from __future__ import annotations

import os
import random
import shlex
import statistics
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from llamasrv import LLM
from llamasrv._options import StrictDict, checked
from llamasrv._progress import progress
from llamasrv.api.options import LLMOptions
from llamasrv.errors import RequestError
from llamasrv.models import DEFAULT_MODEL
from llamasrv.profiling import documents
from llamasrv.profiling.bench import tasks
from llamasrv.profiling.bench.tasks import Outcome, Task
from llamasrv.profiling.documents import Document
from llamasrv.profiling.options import COMMAS, SEMICOLONS, flags, split
from llamasrv.profiling.report import save
from llamasrv.profiling.sections import Bar, Section
from llamasrv.profiling.stats import format_interval, paired
from llamasrv.recording.provenance import describe, provenance

PREDICTION = "prediction"
COLUMNS = ("drafter and task", "ms/token plain", "ms/token", "speed-up", "interval", "accepted", "tokens/pass")


class SpeculativeOptions(StrictDict, total=False):
    """The models, drafters and tasks to measure."""

    also: Annotated[list[str], COMMAS, Field(default=[], description="More models to measure, joined by commas.")]
    drafts: Annotated[
        list[str],
        SEMICOLONS,
        Field(
            default=[],
            description="Values of --draft or `prediction`, joined by semicolons. Default: each drafter in use.",
        ),
    ]
    tasks: Annotated[
        list[str],
        COMMAS,
        Field(default=["chat", "edit", "summary", "json"], min_length=1, description="Joined by commas; or burst."),
    ]
    rounds: Annotated[int, Field(default=10, ge=1, le=1000, description="Pairs of runs a row; an interval takes 8.")]
    max_tokens: Annotated[int | None, Field(default=None, ge=1, le=2**16, description="Default: the task's.")]


def speculative(
    model: str | os.PathLike[str] = DEFAULT_MODEL, *, out: str | os.PathLike[str] | None = None, **options: Any
) -> Document:
    """Measure each drafter on each task, paired with plain decoding on the same engine.

    `options` are those of `SpeculativeOptions` and of `LLM`. Writes speculative.json, .md and .csv under `out`.
    """
    own, given = split(SpeculativeOptions, options)
    if own["drafts"] and "draft" in given:
        raise RequestError("Give draft or drafts, not both.", "drafts")
    chosen = tasks.load(own["tasks"])
    models, rows, origins = [os.fspath(model), *own["also"]], [], {}
    base = {name: value for name, value in given.items() if name != "draft"}
    plans = {
        name: {drafter: _suitable_tasks(drafter, chosen) for drafter in own["drafts"] or _drafters(name, given)}
        for name in models
    }
    n_rows = sum(len(suitable) for plan in plans.values() for suitable in plan.values())
    with progress("Measuring drafters", n_rows) as report:
        for name, plan in plans.items():
            for drafter, suitable in plan.items():
                settings: Any = {**base, "draft": ",".join(_parts(drafter, PREDICTION)) or "ngram"}
                with LLM(name, **settings) as llm:
                    origins[name] = provenance(llm.model.path, llm.options)
                    for task in suitable:
                        repeat = {"model": name, "drafts": drafter, "tasks": task.name, "rounds": own["rounds"]}
                        command = flags({**repeat, "max_tokens": own["max_tokens"], **base})
                        row = _row(llm, drafter, task, own)
                        rows.append(row | {"command": shlex.join(["llamasrv", "profile", "speculative", *command])})
                        report(len(rows))
    document = documents.new("speculative", rows=rows, provenance=origins[models[0]], models=origins)
    if out is not None:
        documents.write_csv(Path(out) / "speculative.csv", list(rows[0]), [list(row.values()) for row in rows])
    return save(document, out)


def _drafters(model: str, given: LLMOptions) -> list[str]:
    """Return the `draft` option, or for `auto` each drafter that it chooses and then all of them together."""
    if (draft := checked(LLMOptions, given)["draft"]).lower() != "auto":
        return [draft]
    with LLM(model, **given) as llm:
        return list(dict.fromkeys([*_parts(llm.options["draft"]), llm.options["draft"]]))


def _parts(drafter: str, without: str = "") -> list[str]:
    return [part for part in map(str.strip, drafter.split(",")) if part.lower() != without]


def _uses_prediction(drafter: str) -> bool:
    return PREDICTION in _parts(drafter.lower())


def _suitable_tasks(drafter: str, chosen: list[Task]) -> list[Task]:
    if drafter.strip().lower() in ("", "none"):
        raise RequestError("Name a drafter: every row is compared with plain decoding already.", "drafts")
    suitable = [task for task in chosen if task.is_predictable or not _uses_prediction(drafter)]
    if not suitable:
        raise RequestError("A prediction needs a task with text to edit: add the task edit.", "tasks")
    return suitable


def _row(llm: LLM, drafter: str, task: Task, own: SpeculativeOptions) -> dict[str, Any]:
    """Run one task with and without drafts in paired rounds, and return its row."""

    def run(task: Task, drafting: bool) -> Outcome:
        # A second engine would have other memory and threads, and would change how OpenMP's threads wait.
        with nullcontext() if drafting else llm.runtime.engine.speculating_with(None):
            return tasks.run(llm, task, predicting=drafting and _uses_prediction(drafter), max_tokens=own["max_tokens"])

    # The first run is not timed: it compiles the grammar, and lets the engine learn what batches cost.
    run(replace(task, prompts=task.prompts[: task.clients]), True)
    runs: dict[bool, list[Outcome]] = {False: [], True: []}
    for _ in range(own["rounds"]):
        for drafting in random.sample([False, True], 2):
            runs[drafting].append(run(task, drafting))
    plain, speculated = runs[False], runs[True]
    drafted, accepted, passes = (
        sum(outcome.count(name) for outcome in speculated) for name in ("drafted", "accepted", "passes")
    )
    speedup = paired([outcome.per_token for outcome in plain], [outcome.per_token for outcome in speculated]).fields()
    return {
        "model": llm.name,
        "params": llm.model.n_params,
        "drafter": llm.options["draft"] + (f",{PREDICTION}" if _uses_prediction(drafter) else ""),
        "draft_params": llm.runtime.engine.n_draft_params,
        "task": task.name,
        **_times(plain, "plain_"),
        **_times(speculated, ""),
        "speedup": speedup.pop("ratio"),
        **speedup,
        "acceptance": accepted / drafted if drafted else None,
        "tokens_per_forward": sum(outcome.tokens for outcome in speculated) / passes,
    }


def _times(outcomes: Sequence[Outcome], prefix: str) -> dict[str, float]:
    return {
        f"{prefix}ms_per_input": 1000
        * statistics.median(outcome.seconds / len(outcome.results) for outcome in outcomes),
        f"{prefix}ms_per_token": 1000 * statistics.median(outcome.per_token for outcome in outcomes),
    }


def section(document: Document) -> Section:
    table, bars = [], []
    for row in document["rows"]:
        label = f"{Path(row['model']).name}, " * (len(document["models"]) > 1) + f"{row['drafter']} on {row['task']}"
        accepted = "no drafts" if row["acceptance"] is None else f"{row['acceptance']:.0%}"
        times, interval = (row["plain_ms_per_token"], row["ms_per_token"]), format_interval(row["low"], row["high"])
        table.append([label, *times, row["speedup"], interval, accepted, row["tokens_per_forward"]])
        tone = "pass" if (row["low"] or 0) > 1 else "worse" if (row["high"] or 1) < 1 else None
        bars.append(Bar(label, row["speedup"], f"{row['speedup']:.2f}", tone, row["low"], row["high"]))
    gains, losses = ([bar for bar in bars if bar.tone == tone] for tone in ("pass", "worse"))
    best = max(gains, key=lambda bar: bar.value, default=None)
    conclusion = f"{best.label} gains most: {best.text} times as fast." if best else "No drafter gains beyond noise."
    conclusion += f" These lose: {', '.join(bar.label for bar in losses)}." if losses else " None loses beyond noise."
    notes = [f"{describe(origin)}." for origin in document["models"].values()]
    return Section("Speculative decoding", conclusion, [(COLUMNS, table)], notes, bars, "speed-up over no drafts", 1)
