"""Decides whether an answer is right. Values must be exact, and their layout is free."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from llamasrv.profiling.accuracy.tasks import Task
from llamasrv.profiling.client import Json


@dataclass(frozen=True)
class Answer:
    """What a server returned for a task. Each call has a `name`, and its `arguments` as JSON text."""

    content: str = ""
    calls: list[Json] = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None


def is_right(task: Task, answer: Answer, *, calls_in_text: bool = False) -> bool:
    """Return whether the answer is the task's. With `calls_in_text`, a call counts if the content has it as JSON."""
    if "tools" in task.body:
        calls = [{"name": call.get("name"), "arguments": _parsed(call.get("arguments"))} for call in answer.calls]
        return _equal(_written_calls(answer.content) if calls_in_text else calls, [task.expected])
    if "response_format" in task.body:
        return _equal(_parsed(answer.content), task.expected)
    if "choices" in task.body:
        return bool(answer.content == task.expected)
    if task.labels:
        named = [label for label in task.labels if _contains(answer.content.casefold(), label.casefold())]
        return named == [task.expected]
    return _contains(answer.content, task.expected)


def _parsed(text: Any) -> Any:
    with suppress(TypeError, ValueError):
        return json.loads(text)
    return None


def _equal(value: Any, expected: Any) -> bool:
    """Compare JSON values. Unlike `==`, this tells true from 1."""
    if isinstance(value, dict) and isinstance(expected, dict):
        return value.keys() == expected.keys() and all(_equal(value[key], expected[key]) for key in value)
    if isinstance(value, list) and isinstance(expected, list):
        return len(value) == len(expected) and all(map(_equal, value, expected))
    return isinstance(value, bool) == isinstance(expected, bool) and bool(value == expected)


def _contains(text: str, part: str) -> bool:
    """Return whether `part` is in the text, with no letter or digit joined to either end."""
    return bool(re.search(rf"(?<!\w){re.escape(part)}(?!\w)", text))


def _written_calls(text: str) -> list[Json]:
    """Return the JSON objects in the text that have a name and arguments."""
    calls = []
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError, KeyError):
            found, _ = json.JSONDecoder().raw_decode(text, brace.start())
            calls.append({"name": found["name"], "arguments": found["arguments"]})
    return calls
