"""Race llamasrv against llama-server on one model file, and draw the README's chart.

Every round starts each server afresh, one at a time and in rotating order, so no cache outlives a round and drift in
the machine's speed falls on all alike. The first server is the baseline.
"""

from __future__ import annotations

import argparse
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import race_events as events
import race_results as results

from llamasrv.errors import LlamasrvError, RequestError
from llamasrv.models import resolve
from llamasrv.profiling import documents
from llamasrv.profiling.bench import tasks
from llamasrv.profiling.client import Client, MeasurementError
from llamasrv.profiling.servers import Process, serving
from llamasrv.recording.provenance import describe, provenance

T = TypeVar("T")

BUILD = Path(__file__).parents[1] / "vendor" / "build_baseline.py"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M"
NGRAM = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "4", "--spec-ngram-simple-size-m", "7"]
BUILT_IN = ("llama-server", "control", "llama-server ngram", "llamasrv kernels off", "llamasrv")
TASKS = {task.name: task for task in tasks.load()}
UNITS = {name: f"{task.unit}/s" for name, task in TASKS.items()}
UNITS |= {"busy": "tokens/s", "agent": "s", "start-up": "s", "memory": "MiB", "turns": "ms", "embeddings": "texts/s"}
UNITS |= {"restart": "s"}
IMAGE_EVENTS = {"new image": "s", "same image": "s"}
EVENTS = f"all, or any of {','.join(UNITS)} and loads such as 64x20x128: clients x prompt tokens x reply tokens"


class Server(NamedTuple):
    """The flags are None for a server that sits the event out."""

    name: str
    command: list[str]
    context_flags: list[str] | None = None
    embedding_flags: list[str] | None = None


def built_in(name: str, binary: Callable[[], str], threads: str | None) -> Server:
    if name.startswith("llamasrv"):
        command = [sys.executable, "-m", "llamasrv.server", "--model", "{model}", "--port", "{port}"]
        command += ["--own-kernels", "false"] if name == "llamasrv kernels off" else []
        return Server(name, command + (["--n-threads", threads] if threads else []), ["--n-ctx"], [])
    command = [binary(), "--model", "{model}", "--port", "{port}", *(["--threads", threads] if threads else [])]
    if name == "llama-server ngram":
        return Server(name, command + NGRAM, ["--ctx-size"])
    return Server(name, command, ["--ctx-size"], ["--embeddings"])


def choose_servers(arguments: argparse.Namespace) -> list[Server]:
    def binary() -> str:
        if not arguments.llama_server:
            folder = subprocess.run([sys.executable, BUILD], check=True, stdout=subprocess.PIPE, text=True).stdout
            arguments.llama_server = Path(folder.strip(), "llama-server")
        return str(arguments.llama_server)

    servers = []
    for entry in arguments.server or BUILT_IN:
        name, _, command = entry.partition("=")
        if not ("{port}" in command or entry in BUILT_IN):
            raise RequestError(
                f"A server is one of {', '.join(BUILT_IN)}, or NAME=COMMAND with {{port}}: not {entry!r}."
            )
        servers.append(Server(name, shlex.split(command)) if command else built_in(name, binary, arguments.threads))
    if not 1 < len(servers) == len({server.name for server in servers}):
        raise RequestError("A race needs two servers or more, each with a name of its own.")
    return servers


@contextmanager
def started(
    server: Server, model: Path, flags: Sequence[str] = (), cache: str | None = None
) -> Iterator[tuple[Process, Client]]:
    """Without `cache`, it gets an empty cache folder, so that nothing is learned from an earlier round."""
    command = [word.replace("{model}", str(model)) for word in (*server.command, *flags)]
    with (
        tempfile.TemporaryDirectory() as empty,
        serving(server.name, command, {"LLAMASRV_CACHE_DIR": cache or empty}) as both,
    ):
        yield both


def attempt(measure: Callable[[], T]) -> T | None:
    try:
        return measure()
    except MeasurementError as error:
        print(error, file=sys.stderr)
        return None


def greet(client: Client) -> None:
    events.chat(client, [{"role": "user", "content": "Good morning"}], max_tokens=4)


def measure_round(
    server: Server, wanted: Sequence[str], model: Path, embedder: Path | None, mmproj: str | None
) -> dict[str, float | None]:
    """One server's figures in one round."""
    figures: dict[str, float | None] = {}
    if set(wanted) - {"agent", "restart", "turns", "embeddings", *IMAGE_EVENTS}:
        start = time.perf_counter()
        with started(server, model) as (process, client):
            greet(client)
            figures["start-up"] = time.perf_counter() - start
            for name in filter(TASKS.__contains__, wanted):
                figures[name] = attempt(partial(events.throughput, client, TASKS[name]))
            for name in filter(events.LOAD.fullmatch, wanted):
                figures |= attempt(partial(events.load, client, name)) or dict.fromkeys(events.load_units(name))
            if "busy" in wanted:
                figures["busy"] = attempt(partial(events.beside_busy_processes, client))
            figures["memory"] = events.resident_mib(process)
    if "restart" in wanted:
        figures["restart"] = attempt(partial(measure_restart, server, model))
    if "turns" in wanted and server.context_flags is not None:
        with started(server, model, [*server.context_flags, str(events.SMALL_CONTEXT)]) as (_, client):
            greet(client)
            figures["turns"] = attempt(partial(events.turn_taking_ms, client))
    if embedder and server.embedding_flags is not None:
        with started(server, embedder, server.embedding_flags) as (_, client):
            figures["embeddings"] = attempt(partial(events.embeddings_per_second, client))
    if mmproj:
        with started(server, model, ["--mmproj", mmproj]) as (_, client):
            greet(client)
            for name, opening in zip(IMAGE_EVENTS, ("Look at this.", "Here is a picture."), strict=True):
                figures[name] = attempt(partial(events.image_seconds, client, opening))
    return {name: figure for name, figure in figures.items() if name in wanted}


def measure_restart(server: Server, model: Path) -> float:
    """Seconds to the first token of a long conversation's next turn, once its server was killed and is up again."""
    with tempfile.TemporaryDirectory() as cache:
        with started(server, model, cache=cache) as (_, client):
            events.long_conversation(client, 0)
            time.sleep(events.RESTART_PAUSE_SECONDS)
        with started(server, model, cache=cache) as (_, client):
            reply = events.long_conversation(client, 1)
    print(f"{server.name} had {reply.cached_tokens} of {reply.prompt_tokens} tokens cached.", file=sys.stderr)
    return reply.first_token


def measure_agent(server: Server, model: Path, session: int, counts: list[dict[str, float]]) -> float:
    """On a server of its own, so that its long prompts are in no other event's cache or memory."""
    with started(server, model) as (_, client):
        greet(client)
        return events.agent_session(client, session, counts)


def race(arguments: argparse.Namespace) -> None:
    wanted = list(UNITS) if arguments.only == "all" else [name.strip() for name in arguments.only.split(",")]
    loads: dict[str, str] = {}
    for name in filter(events.LOAD.fullmatch, wanted):
        loads |= events.load_units(name)
    if set(wanted) - {*UNITS, *loads} or arguments.rounds < 1:
        raise RequestError(f"--only takes {EVENTS}; --rounds takes 1 or more.")
    wanted = list(IMAGE_EVENTS if arguments.mmproj else dict.fromkeys([*wanted, *loads]))
    servers, model = choose_servers(arguments), resolve(arguments.model)
    embedder = resolve(arguments.embedder) if "embeddings" in wanted else None
    record = documents.new(
        "race",
        baseline=servers[0].name,
        servers={server.name: shlex.join(server.command) for server in servers},
        units=UNITS | IMAGE_EVENTS | loads,
        figures={event: {server.name: [] for server in servers} for event in wanted},
        agent_counts={server.name: [] for server in servers},
        provenance=provenance(model, {"n_threads": arguments.threads or "default"}),
    )
    for number in range(arguments.rounds):
        shift = number % len(servers)
        for server in servers[shift:] + servers[:shift]:
            figures = measure_round(server, wanted, model, embedder, arguments.mmproj)
            if "agent" in wanted:
                counts = record["agent_counts"][server.name]
                figures["agent"] = attempt(partial(measure_agent, server, model, number + 1, counts))
            for event, figure in figures.items():
                record["figures"][event][server.name].append(figure)
            shown = ", ".join(f"{event} {documents.cell_text(figure)}" for event, figure in figures.items())
            print(f"Round {number + 1}, {server.name}: {shown}", file=sys.stderr)
        # After each round, so that a race which is broken off leaves its results.
        record["rounds"] = number + 1
        documents.write(arguments.out / "race.json", record)
    tables = "\n".join(filter(None, [results.table(record), results.agent_table(record)]))
    text = f"{tables}\n{documents.markdown_text(describe(record['provenance']))}.\n"
    documents.write_text(arguments.out / "race.md", text)
    results.chart(record, arguments.chart or arguments.out / "race.svg")
    print(text, end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="The model to generate with.")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2", help="The model to embed with.")
    parser.add_argument("--mmproj", help="The model's projector. With it, the race is on images instead.")
    parser.add_argument("--only", default=",".join([*TASKS, "busy"]), help=f"{EVENTS}.")
    parser.add_argument("--rounds", type=int, default=5, help="Times that each server is started and measured.")
    parser.add_argument(
        "--server",
        action="append",
        metavar="NAME[=COMMAND]",
        help=f"Repeat it: any of {', '.join(BUILT_IN)}, or a command with {{model}} and {{port}}. If none, all those.",
    )
    parser.add_argument("--llama-server", type=Path, help="A binary to use instead of building the pinned one.")
    parser.add_argument("--threads", help="For the built-in servers, instead of their own defaults.")
    parser.add_argument("--out", type=Path, default=Path("out/race"), help="For race.json, race.md and race.svg.")
    parser.add_argument("--chart", type=Path, help="Another place for the chart.")
    try:
        race(parser.parse_args())
    except (LlamasrvError, OSError, subprocess.CalledProcessError) as error:
        parser.exit(2, f"race: {error}\n")


if __name__ == "__main__":
    main()
