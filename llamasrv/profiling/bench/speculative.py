"""What each drafter gains on each task, against plain decoding on the same engine."""

from __future__ import annotations

import os
import random
import shlex
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, with_config
from typing_extensions import TypedDict

from llamasrv import LLM
from llamasrv.api.options import LLMOptions
from llamasrv.errors import RequestError
from llamasrv.models import DEFAULT_MODEL
from llamasrv.native._options import STRICT_KEYS, checked
from llamasrv.profiling import documents, tasks
from llamasrv.profiling.documents import Document
from llamasrv.profiling.intervals import paired, spelled
from llamasrv.profiling.options import COMMAS, SEMICOLONS, flags, split
from llamasrv.profiling.provenance import describe, provenance
from llamasrv.profiling.tasks import Outcome, Task

PREDICTION = "prediction"
COLUMNS = (
    "model",
    "params",
    "drafter",
    "draft params",
    "task",
    "ms/input plain",
    "ms/input",
    "ms/token plain",
    "ms/token",
    "speed-up",
    "interval",
    "acceptance",
    "tokens/forward",
)


@with_config(STRICT_KEYS)
class SpeculativeOptions(TypedDict, total=False):
    also: Annotated[list[str], COMMAS, Field(default=[], description="More models to measure, joined by commas.")]
    drafts: Annotated[
        list[str],
        SEMICOLONS,
        Field(
            default=[],
            description="Values of --draft, joined by semicolons; a part may be `prediction`. Default: --draft's.",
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
    """`options` are those of `SpeculativeOptions` and of `LLM`. Writes speculative.json, .md and .csv under `out`."""
    own, given = split(SpeculativeOptions, options)
    if own["drafts"] and "draft" in given:
        raise RequestError("Give draft or drafts, not both.", "drafts")
    chosen = tasks.load(own["tasks"])
    plan = {drafter: _suitable(drafter, chosen) for drafter in own["drafts"] or [checked(LLMOptions, given)["draft"]]}
    models, rows, origins = [os.fspath(model), *own["also"]], [], {}
    base = {name: value for name, value in given.items() if name != "draft"}
    with documents.progress("Measuring drafters", len(models) * sum(map(len, plan.values()))) as report:
        for name in models:
            for drafter, suitable in plan.items():
                settings: Any = {**base, "draft": ",".join(_parts(drafter, PREDICTION)) or None}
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
        documents.write(Path(out) / "speculative.json", document)
        documents.write_text(Path(out) / "speculative.md", markdown(document))
        documents.write_csv(Path(out) / "speculative.csv", list(rows[0]), [list(row.values()) for row in rows])
    return document


def _parts(drafter: str, but: str = "") -> list[str]:
    return [part for part in map(str.strip, drafter.split(",")) if part.lower() != but]


def _predicts(drafter: str) -> bool:
    return PREDICTION in _parts(drafter.lower())


def _suitable(drafter: str, chosen: list[Task]) -> list[Task]:
    if drafter.strip().lower() in ("", "none"):
        raise RequestError("Name a drafter: every row is compared with plain decoding already.", "drafts")
    suitable = [task for task in chosen if task.is_predictable or not _predicts(drafter)]
    if not suitable:
        raise RequestError("A prediction needs a task with text to edit: add the task edit.", "tasks")
    return suitable


@contextmanager
def _plain(llm: LLM) -> Iterator[None]:
    """A second engine would have other memory and threads, and would change how OpenMP's threads wait."""
    engine = llm._engine
    engine._between_steps()
    speculation, engine.stepper.speculation = engine.stepper.speculation, None
    try:
        yield
    finally:
        engine._between_steps()
        engine.stepper.speculation = speculation


def _row(llm: LLM, drafter: str, task: Task, own: SpeculativeOptions) -> dict[str, Any]:
    def run(task: Task, drafting: bool) -> Outcome:
        with nullcontext() if drafting else _plain(llm):
            return tasks.run(llm, task, predicting=drafting and _predicts(drafter), max_tokens=own["max_tokens"])

    # Untimed, to compile the grammar and let the engine learn what batches cost.
    run(replace(task, prompts=task.prompts[: task.clients]), True)
    runs: dict[bool, list[Outcome]] = {False: [], True: []}
    for _ in range(own["rounds"]):
        for drafting in random.sample([False, True], 2):
            runs[drafting].append(run(task, drafting))
    plain, fast = runs[False], runs[True]
    speculation = llm._engine.stepper.speculation
    drafted, accepted, passes = (sum(one.count(name) for one in fast) for name in ("drafted", "accepted", "passes"))
    speedup = paired([one.per_token for one in plain], [one.per_token for one in fast]).fields()
    return {
        "model": llm.name,
        "params": llm.model.n_params,
        "drafter": llm.options["draft"] + (f",{PREDICTION}" if _predicts(drafter) else ""),
        "draft_params": speculation.n_params if speculation else 0,
        "task": task.name,
        **_times(plain, "plain_"),
        **_times(fast, ""),
        "speedup": speedup.pop("ratio"),
        **speedup,
        "acceptance": accepted / drafted if drafted else None,
        "tokens_per_forward": sum(one.tokens for one in fast) / passes,
    }


def _times(outcomes: Sequence[Outcome], prefix: str) -> dict[str, float]:
    return {
        f"{prefix}ms_per_input": 1000 * statistics.median(one.seconds / len(one.results) for one in outcomes),
        f"{prefix}ms_per_token": 1000 * statistics.median(one.per_token for one in outcomes),
    }


def _cells(row: Mapping[str, Any]) -> list[object]:
    millions = [f"{row[name] / 1e6:,.0f}M" if row[name] else "0" for name in ("params", "draft_params")]
    return [
        *(row["model"], millions[0], row["drafter"], millions[1], row["task"]),
        *(round(row["plain_ms_per_input"]), round(row["ms_per_input"]), row["plain_ms_per_token"], row["ms_per_token"]),
        *(row["speedup"], spelled(row["low"], row["high"])),
        "no drafts" if row["acceptance"] is None else f"{row['acceptance']:.0%}",
        row["tokens_per_forward"],
        row["command"],
    ]


def markdown(document: Document) -> str:
    table = documents.markdown_table([*COLUMNS, "command"], map(_cells, document["rows"]))
    return table + "".join(
        f"\n{documents.markdown_text(describe(origin))}.\n" for origin in document["models"].values()
    )
