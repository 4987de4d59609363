"""Scores both sides' answers, and judges each kind of task."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

from llamasrv.profiling.accuracy import proportions
from llamasrv.profiling.accuracy.scoring import Answer, is_right
from llamasrv.profiling.accuracy.sides import LLAMA_SERVER, LLAMASRV
from llamasrv.profiling.accuracy.tasks import Task
from llamasrv.profiling.client import Json

EXAMPLES_PER_KIND = 4


class Pair(NamedTuple):
    """One task, with each side's answer and whether it is right."""

    task: Task
    ours: Answer
    theirs: Answer
    ours_is_right: bool
    theirs_is_right: bool


def judge(tasks: Sequence[Task], ours: Sequence[Answer], theirs: Sequence[Answer], reference: str) -> Json:
    """Return the result's `verdict`, `rows`, `examples` and `notes`. `reference` is the name of the other side."""
    # llama-server parses calls only if the template renders them. Its score would be 0, and llamasrv could not lose.
    calls_in_text = reference == LLAMA_SERVER and not any(answer.calls for answer in theirs)
    by_kind: dict[str, list[Pair]] = {}
    for task, our, their in zip(tasks, ours, theirs, strict=True):
        pair = Pair(task, our, their, is_right(task, our), is_right(task, their, calls_in_text=calls_in_text))
        by_kind.setdefault(task.kind, []).append(pair)
    rows = [_row(kind, pairs, len(by_kind)) for kind, pairs in by_kind.items()]
    notes = [*_errors(LLAMASRV, ours), *_errors(reference, theirs)]
    if calls_in_text and "tools" in by_kind:
        notes.append(f"{reference} returned no tool calls, so any that it wrote as JSON in its text count as calls.")
    if blind := [row["kind"] for row in rows if not proportions.is_worse(0, row["reference_right"], len(rows))]:
        notes.append(f"The reference has too few right answers for llamasrv to be found worse on: {', '.join(blind)}.")
    return {
        "verdict": "worse" if any(row["verdict"] == "worse" for row in rows) else "pass",
        "rows": rows,
        "examples": [example for pairs in by_kind.values() for example in _examples(pairs)],
        "notes": notes,
    }


def _row(kind: str, pairs: Sequence[Pair], n_kinds: int) -> Json:
    wins = sum(pair.ours_is_right and not pair.theirs_is_right for pair in pairs)
    losses = sum(pair.theirs_is_right and not pair.ours_is_right for pair in pairs)
    low, high = proportions.difference_interval(wins, losses, len(pairs))
    return {
        "kind": kind,
        "tasks": len(pairs),
        "right": sum(pair.ours_is_right for pair in pairs),
        "reference_right": sum(pair.theirs_is_right for pair in pairs),
        "wins": wins,
        "losses": losses,
        "difference": (wins - losses) / len(pairs),
        "low": low,
        "high": high,
        "p_value": proportions.p_value(wins, losses),
        "verdict": "worse" if proportions.is_worse(wins, losses, n_kinds) else "pass",
    }


def _examples(pairs: Sequence[Pair]) -> list[Json]:
    """Return a few tasks that llamasrv got wrong, starting with those that the reference got right."""
    wrong = sorted((pair for pair in pairs if not pair.ours_is_right), key=lambda pair: not pair.theirs_is_right)
    return [
        {
            "kind": pair.task.kind,
            "request": pair.task.body,
            "expected": pair.task.expected,
            "answer": asdict(pair.ours),
            "reference_answer": asdict(pair.theirs),
            "reference_is_right": pair.theirs_is_right,
        }
        for pair in wrong[:EXAMPLES_PER_KIND]
    ]


def _errors(name: str, answers: Sequence[Answer]) -> list[str]:
    """Return a note if any request failed."""
    errors = [answer.error for answer in answers if answer.error]
    return [f"{len(errors)} of {name}'s requests failed, and count as wrong. The first: {errors[0]}"] if errors else []
