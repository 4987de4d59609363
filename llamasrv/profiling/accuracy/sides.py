"""Starts llamasrv or its reference as a server, and collects its answers."""

from __future__ import annotations

import json
import math
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from llamasrv.api.input.templates import read_template
from llamasrv.api.options import LLMOptions
from llamasrv.errors import RequestError
from llamasrv.profiling.accuracy.scoring import Answer
from llamasrv.profiling.accuracy.tasks import Task
from llamasrv.profiling.client import Client, Json, MeasurementError
from llamasrv.profiling.options import flags
from llamasrv.profiling.servers import llama_server_command, serving

LLAMASRV, LLAMA_SERVER, PLAIN = "llamasrv", "llama-server", "plain"


@dataclass(frozen=True)
class Side:
    """One of the two servers that answer the tasks."""

    name: str
    command: list[str]


class Run(NamedTuple):
    """A side's answers, in the order of the tasks, and what they cost."""

    answers: list[Answer]
    n_rounds: int
    usage: dict[str, float]


def find_llama_server(against: str | None) -> str | None:
    """Return the program that the option `against` stands for, or None for the plain path."""
    if against == PLAIN:
        return None
    program = shutil.which(against or LLAMA_SERVER)
    if against and not program:
        raise RequestError(f"{against} is not a program. Give the path of llama-server, or {PLAIN}.", "against")
    return program


def llamasrv(model: Path, settings: LLMOptions, name: str = LLAMASRV) -> Side:
    options = {**settings, "model": model, "host": "127.0.0.1", "port": "{port}"}
    return Side(name, [sys.executable, "-m", "llamasrv.server", *flags(options)])


def reference(program: str | None, model: Path, settings: LLMOptions) -> Side:
    """Return llama-server with the same settings, or without that program, llamasrv with its optimizations off."""
    if not program:
        return llamasrv(model, {**settings, "own_kernels": False, "draft": "none", "cache_ram": 0}, PLAIN)
    template = read_template(settings["chat_template"])
    template_flags = ["--jinja", "--chat-template", template] if template else []
    return Side(LLAMA_SERVER, [*llama_server_command(program, model, settings), *template_flags])


def run(side: Side, rounds: Sequence[Sequence[Task]], report: Callable[[int], None], seconds: float = math.inf) -> Run:
    """Send the tasks one at a time. No round after the first starts unless it is likely to end within `seconds`."""
    answers: list[Answer] = []
    usage: Counter[str] = Counter()
    n_rounds = 0
    with serving(side.name, side.command) as (process, client):
        start = monotonic()
        for tasks in rounds:
            if n_rounds and (monotonic() - start) * (n_rounds + 1) / n_rounds > seconds:
                break
            for task in tasks:
                # A salt of its own keeps a request from the prefix cache.
                salt = {"cache_salt": str(len(answers))} if side.name == PLAIN else {}
                body = _for_llama_server(task.body) if side.name == LLAMA_SERVER else task.body
                answers.append(_ask(client, body | salt, usage))
                if answers[-1].error and not client.is_healthy():
                    raise process.failure()
                report(len(answers))
            n_rounds += 1
        return Run(answers, n_rounds, {**usage, "seconds": monotonic() - start})


def _for_llama_server(body: Json) -> Json:
    """Return the request with any `choices` as a grammar, which is how llama-server takes them."""
    if "choices" not in body:
        return body
    grammar = "root ::= " + " | ".join(map(json.dumps, body["choices"]))
    return {name: value for name, value in body.items() if name != "choices"} | {"grammar": grammar}


def _ask(client: Client, body: Json, usage: Counter[str]) -> Answer:
    """Return the answer to one request, and add its tokens to `usage`. A refusal is an answer too."""
    try:
        response = client.call("/v1/chat/completions", body)
        choice, counts = response["choices"][0], response["usage"]
        calls = [call["function"] for call in choice["message"].get("tool_calls") or ()]
        usage["prompt_tokens"] += counts["prompt_tokens"]
        usage["cached_tokens"] += (counts.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        usage["completion_tokens"] += counts["completion_tokens"]
        return Answer(choice["message"].get("content") or "", calls, choice["finish_reason"])
    except MeasurementError as error:
        return Answer(error=str(error))
    except (LookupError, TypeError) as error:
        return Answer(error=f"{client.name} returned no chat completion: {error!r}")
