"""`quality`: whether llamasrv's answers are right as often as a reference server's."""

from __future__ import annotations

import math
import os
import shlex
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from llamasrv._options import StrictDict, checked
from llamasrv._progress import progress
from llamasrv.api.options import LLMOptions
from llamasrv.models import DEFAULT_MODEL, resolve
from llamasrv.native.context import DEFAULT_BATCH
from llamasrv.native.devices import machine
from llamasrv.profiling import documents
from llamasrv.profiling.accuracy import divergence, sides
from llamasrv.profiling.accuracy.tasks import GENERATORS, MAX_TASKS, Kind, generate_rounds
from llamasrv.profiling.accuracy.verdicts import judge
from llamasrv.profiling.client import MeasurementError
from llamasrv.profiling.documents import Document
from llamasrv.profiling.options import COMMAS, refuse, split
from llamasrv.profiling.report import save
from llamasrv.profiling.stats import CONFIDENCE
from llamasrv.recording.provenance import provenance

# The tasks are short, and a model's whole context could take gigabytes.
DEFAULT_N_CTX = 4096


class QualityOptions(StrictDict, total=False):
    """The tasks and the reference. `quality` also takes the options of `LLM`."""

    against: Annotated[
        str | Path | None,
        Field(
            default=None,
            description="A llama-server binary, or plain for llamasrv without its kernels, drafts and prefix cache. "
            "Default: llama-server if it is on PATH, or else plain.",
        ),
    ]
    tasks: Annotated[
        list[Kind],
        COMMAS,
        Field(default=list(GENERATORS), min_length=1, description="The kinds of task, joined by commas."),
    ]
    n_tasks: Annotated[int, Field(default=64, ge=1, le=MAX_TASKS, description="Tasks of each kind.")]
    seed: Annotated[int, Field(default=0, ge=0, description="Chooses the tasks.")]
    time_limit: Annotated[
        float | None,
        Field(default=None, gt=0, description="Run fewer tasks of each kind, so that they take about these seconds."),
    ]
    kl_tokens: Annotated[
        int, Field(default=512, ge=0, le=8192, description="Tokens to measure KL divergence on; 0 skips it.")
    ]


def quality(
    model: str | os.PathLike[str] = DEFAULT_MODEL, *, out: str | os.PathLike[str] | None = None, **options: Any
) -> Document:
    """Score the same tasks on llamasrv and on a reference. `verdict` is `worse` if any kind is, beyond noise.

    `options` are those of `QualityOptions` and of `LLM`. Writes quality.json, quality.md and report.html under `out`.
    """
    own, given = split(QualityOptions, options)
    refuse(given, ["rpc"], "cannot be compared: the reference would not use the workers. Leave it out")
    program = sides.find_llama_server(None if own["against"] is None else os.fspath(own["against"]))
    if out is not None:
        # A folder that cannot be made should fail before the long run.
        Path(out).mkdir(parents=True, exist_ok=True)
    path = resolve(model)
    shared = {"n_ctx": DEFAULT_N_CTX, "n_batch": DEFAULT_BATCH, "n_threads": machine.default_threads()}
    settings = checked(LLMOptions, {**shared, **given})
    origin = provenance(path, settings)
    result = _score(sides.llamasrv(path, settings), sides.reference(program, path, settings), own)
    divergences, notes = divergence.measure(path, settings, own["kl_tokens"]) if own["kl_tokens"] else ([], [])
    result["notes"] += notes
    document = documents.new(
        "quality", **result, divergences=divergences, confidence=CONFIDENCE, seed=own["seed"], provenance=origin
    )
    return save(document, out)


def _score(llamasrv: sides.Side, reference: sides.Side, own: QualityOptions) -> Document:
    """Run the tasks on each side in turn, so that each has all of the machine's memory, and judge the answers."""
    kinds = list(dict.fromkeys(own["tasks"]))
    rounds = generate_rounds(kinds, own["n_tasks"], own["seed"])
    with progress(f"Asking {reference.name}", len(kinds) * own["n_tasks"]) as report:
        theirs = sides.run(reference, rounds, report, (own["time_limit"] or math.inf) / 2)
    if all(answer.error for answer in theirs.answers):
        raise MeasurementError(f"The reference answered no task. {theirs.answers[0].error}")
    finished = rounds[: theirs.n_rounds]
    with progress(f"Asking {llamasrv.name}", len(theirs.answers)) as report:
        ours = sides.run(llamasrv, finished, report)
    result = judge([task for of_round in finished for task in of_round], ours.answers, theirs.answers, reference.name)
    if len(finished) < len(rounds):
        result["notes"].append(f"The time limit left {result['rows'][0]['tasks']} of {own['n_tasks']} tasks a kind.")
    for key, side, run in ("llamasrv", llamasrv, ours), ("reference", reference, theirs):
        result[key] = {"name": side.name, "command": shlex.join(side.command), **run.usage}
    return result
