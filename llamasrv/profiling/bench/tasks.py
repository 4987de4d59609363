"""Loads the benchmark tasks in workloads.toml, and runs them on an `LLM`."""

from __future__ import annotations

import json
import secrets
import tomllib
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, NamedTuple

from llamasrv import LLM, Result
from llamasrv.errors import RequestError

FILE = Path(__file__).with_name("workloads.toml")


@dataclass(frozen=True)
class Task:
    """Prompts with their sampling options. With several `clients`, the prompts run at once."""

    name: str
    prompts: list[str]
    options: dict[str, Any]
    system: str | None = None
    json_schema: str | None = None
    clients: int = 1
    unit: Literal["tokens", "requests"] = "tokens"

    @property
    def schema(self) -> Any:
        return json.loads(self.json_schema) if self.json_schema else None

    @property
    def is_predictable(self) -> bool:
        """Whether every prompt has code to pass as a predicted output."""
        return all(map(prediction, self.prompts))

    def messages(self, prompt: str) -> list[dict[str, Any]]:
        opening = [{"role": "system", "content": self.system}] if self.system else []
        return [*opening, {"role": "user", "content": prompt}]


class Outcome(NamedTuple):
    """The elapsed time and the results of one run of a task."""

    seconds: float
    results: list[Result]

    @property
    def tokens(self) -> int:
        return sum(result.usage.completion_tokens for result in self.results)

    @property
    def per_token(self) -> float:
        return self.seconds / self.tokens

    def count(self, name: Literal["passes", "drafted", "accepted"]) -> int:
        return sum(getattr(result.timings, name) for result in self.results)


def prediction(prompt: str) -> str | None:
    """Return the prompt's fenced code, if it has any."""
    return prompt[prompt.index("```") :] if "```" in prompt else None


def load(names: list[str] | None = None) -> list[Task]:
    """Return the named tasks, or all of them."""
    tasks = tomllib.loads(FILE.read_text(encoding="utf-8"))["tasks"]
    for name in names or ():
        if name.lower() not in tasks:
            raise RequestError(f"There is no task {name!r}. The tasks are {', '.join(tasks)}.", "tasks")
    return [Task(name, **tasks[name]) for name in dict.fromkeys(map(str.lower, names or tasks))]


def run(llm: LLM, task: Task, *, predicting: bool = False, **overrides: Any) -> Outcome:
    """Run a task under a new cache salt, so that it reuses no prefix and drafts from no output of an earlier run."""
    given = {name: value for name, value in overrides.items() if value is not None}
    options = {**task.options, **given, "output": task.schema, "cache_salt": secrets.token_hex(8)}
    start = perf_counter()
    if task.clients > 1:
        results = llm.batch(map(task.messages, task.prompts), **options)
    else:
        results = [
            llm.chat(task.messages(prompt), prediction=prediction(prompt) if predicting else None, **options)
            for prompt in task.prompts
        ]
    return Outcome(perf_counter() - start, results)
