"""What the race measures on a running server, always from the client's side."""

from __future__ import annotations

import base64
import io
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import Any, NamedTuple

import race_agent
from PIL import Image, ImageDraw

from llamasrv.native.devices import machine
from llamasrv.profiling.bench import tasks
from llamasrv.profiling.client import Client, MeasurementError
from llamasrv.profiling.servers import Process

# Six conversations of about 400 tokens overflow this pool, and llama-server's four slots too.
SMALL_CONTEXT = 1024
CONVERSATIONS = 6
TURNS = 3
TEXTS = 256
# The server is killed this long after its reply, which is less than a user takes to read one.
RESTART_WORDS, RESTART_PAUSE_SECONDS = 4950, 2
# A server that stalls beside other programs would take minutes for a whole workload.
BUSY_SECONDS, BUSY_TOKENS = 4, 16
LOAD = re.compile("([1-9][0-9]*)x([1-9][0-9]*)x([1-9][0-9]*)")
"""Clients, the tokens of each prompt, and those of each reply."""
# Each is one token in the common vocabularies.
WORDS = (
    "time",
    "year",
    "day",
    "way",
    "thing",
    "world",
    "life",
    "hand",
    "part",
    "place",
    "week",
    "case",
    "work",
    "home",
)
# llama-server's defaults, spelled out so that a model's own recommendations cannot differ between servers.
LOAD_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "ignore_eos": True}


class Reply(NamedTuple):
    text: str
    tokens: int
    first_token: float
    prompt_tokens: int
    cached_tokens: int
    has_call: bool


def chat(client: Client, messages: list[dict[str, Any]], **options: Any) -> Reply:
    body = {"model": "default", "messages": messages, "stream_options": {"include_usage": True}, **options}
    events = client.stream("/v1/chat/completions", body)
    deltas = [(seconds, choice["delta"]) for seconds, event in events for choice in event["choices"]]
    pieces = [(seconds, delta["content"]) for seconds, delta in deltas if delta.get("content")]
    usage = next((event["usage"] for _, event in reversed(events) if event.get("usage")), None)
    if not usage:
        raise MeasurementError(f"{client.name} sent no usage, so its tokens cannot be counted.")
    return Reply(
        text="".join(text for _, text in pieces),
        tokens=usage["completion_tokens"],
        first_token=(pieces or events)[0][0],
        prompt_tokens=usage["prompt_tokens"],
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0),
        has_call=any(delta.get("tool_calls") for _, delta in deltas),
    )


def throughput(client: Client, task: tasks.Task) -> float:
    """Completion tokens, or requests, for each second of wall time."""
    options = dict(task.options)
    if task.schema:
        options["response_format"] = {"type": "json_schema", "json_schema": {"name": task.name, "schema": task.schema}}
    start = time.perf_counter()
    with ThreadPoolExecutor(task.clients) as clients:
        replies = list(clients.map(lambda prompt: chat(client, task.messages(prompt), **options), task.prompts))
    seconds = time.perf_counter() - start
    if task.schema and not all(_has_fields(reply.text, task.schema["required"]) for reply in replies):
        raise MeasurementError(f"{client.name} did not keep to the schema.")
    return (len(replies) if task.unit == "requests" else sum(reply.tokens for reply in replies)) / seconds


@contextmanager
def busy_processes() -> Iterator[None]:
    """Keep one core in eight busy meanwhile, or at least one."""
    with ExitStack() as neighbours:
        for _ in range(max(1, machine.usable_cores() // 8)):
            process = neighbours.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            neighbours.callback(process.kill)
        yield


def beside_busy_processes(client: Client) -> float:
    """Tokens a second in short chats, from the moment that `busy_processes` start."""
    (task,) = tasks.load(["chat"])
    with busy_processes():
        start, tokens = time.perf_counter(), 0
        for prompt in cycle(task.prompts):
            # The number keeps a prompt from repeating one that a cache or a drafter has seen.
            messages = task.messages(f"{tokens}. {prompt}")
            tokens += chat(client, messages, **{**task.options, "max_tokens": BUSY_TOKENS}).tokens
            if (seconds := time.perf_counter() - start) > BUSY_SECONDS:
                break
    return tokens / seconds


def load_units(name: str) -> dict[str, str]:
    """The figures that `load` gives."""
    busy = {f"{name}, GPU busy": "%"} if shutil.which("nvidia-smi") else {}
    return {name: "tokens/s", f"{name}, first token": "ms", **busy}


def load(client: Client, name: str) -> dict[str, float | None]:
    """All clients ask at once, each with a prompt of its own."""
    n_clients, n_words, max_tokens = map(int, name.split("x"))
    texts = [" ".join(random.Random(f"{name} {index}").choices(WORDS, k=n_words)) for index in range(n_clients)]

    def ask(text: str) -> Reply:
        return chat(client, [{"role": "user", "content": text}], max_tokens=max_tokens, **LOAD_SAMPLING)

    with _gpu_utilization() as percentages, ThreadPoolExecutor(n_clients) as clients:
        start = time.perf_counter()
        replies = list(clients.map(ask, texts))
        seconds = time.perf_counter() - start
    if any(reply.tokens != max_tokens for reply in replies):
        raise MeasurementError(f"{client.name} did not give every reply {max_tokens} tokens.")
    first_token = 1000 * statistics.median(reply.first_token for reply in replies)
    figures = n_clients * max_tokens / seconds, first_token, statistics.mean(percentages) if percentages else None
    return dict(zip(load_units(name), figures, strict=False))


@contextmanager
def _gpu_utilization() -> Iterator[list[float]]:
    """Give a list that afterwards has the first NVIDIA GPU's readings meanwhile, if there is such a GPU."""
    readings: list[float] = []
    if not shutil.which("nvidia-smi"):
        yield readings
        return
    command = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield readings
        finally:
            process.terminate()
        readings += map(float, filter(str.isdecimal, process.communicate()[0].split()))


def _has_fields(text: str, names: list[str]) -> bool:
    try:
        return set(names) <= set(json.loads(text))
    except (ValueError, TypeError):
        return False


def long_conversation(client: Client, turns: int) -> Reply:
    """Ask for the first token of a turn, after `turns` earlier ones and a long system prompt."""
    words = random.Random("restart")
    messages = [{"role": "system", "content": " ".join(words.choices(WORDS, k=RESTART_WORDS))}]
    for role in ("user", "assistant") * turns + ("user",):
        messages.append({"role": role, "content": " ".join(words.choices(WORDS, k=20))})
    return chat(client, messages, max_tokens=1)


def agent_session(client: Client, session: int, counts: list[dict[str, float]]) -> float:
    """The seconds that all turns of the scripted session take. The work that they were is added to `counts`."""
    bodies = race_agent.requests(session)
    start = time.perf_counter()
    replies = [chat(client, **body) for body in bodies]
    seconds, later = time.perf_counter() - start, replies[1:]
    cached_share = sum(reply.cached_tokens for reply in later) / sum(reply.prompt_tokens for reply in later)
    counts.append(
        {
            "first prompt": replies[0].prompt_tokens,
            "last prompt": replies[-1].prompt_tokens,
            "% cached after the first turn": 100 * cached_share,
            "generated tokens": sum(reply.tokens for reply in replies),
            "turns with a call": sum(reply.has_call for reply in replies),
        }
    )
    return seconds


def resident_mib(process: Process) -> float:
    """With the mapped weights, which every server holds."""
    return float(sum(one.memory_info().rss for one in (process.child, *process.child.children(recursive=True)))) / 2**20


def _sentences() -> list[str]:
    summary, burst = tasks.load(["summary", "burst"])
    return [
        part for part in re.split(r"(?<=\.)\s+", " ".join([*summary.prompts, burst.system or ""])) if len(part) > 30
    ]


def turn_taking_ms(client: Client) -> float:
    """The mean time to first token of every turn but a conversation's first."""
    (burst,) = tasks.load(["burst"])
    notes = [random.Random(number).sample(_sentences(), 20) for number in range(CONVERSATIONS)]
    histories = [[{"role": "system", "content": f"File {n}. {' '.join(lines)}"}] for n, lines in enumerate(notes)]
    waits = []
    for turn, question in enumerate(burst.prompts[:TURNS]):
        for history in histories:
            history.append({"role": "user", "content": question})
            reply = chat(client, history, max_tokens=16, temperature=0)
            history.append({"role": "assistant", "content": reply.text})
            if turn:
                waits.append(reply.first_token)
    return 1000 * statistics.mean(waits)


def embeddings_per_second(client: Client) -> float:
    """One request, of texts from one sentence to eight."""
    draw, sentences = random.Random(0), _sentences()
    texts = [" ".join(draw.sample(sentences, draw.choice([1, 1, 1, 2, 2, 4, 8]))) for _ in range(TEXTS)]
    client.call("/v1/embeddings", {"model": "default", "input": ["Hello"]})
    start = time.perf_counter()
    vectors = client.call("/v1/embeddings", {"model": "default", "input": texts})["data"]
    seconds = time.perf_counter() - start
    if len(vectors) != TEXTS:
        raise MeasurementError(f"{client.name} gave {len(vectors)} embeddings for {TEXTS} texts.")
    return TEXTS / seconds


def image_seconds(client: Client, opening: str) -> float:
    """For 32 tokens about one picture. After another `opening`, no cached prefix holds it."""
    picture = Image.new("RGB", (512, 128), "white")
    ImageDraw.Draw(picture).ellipse((216, 24, 296, 104), "red")
    picture.save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [{"type": "text", "text": opening}, {"type": "image_url", "image_url": {"url": url}}]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "Describe it."}]}]
    start = time.perf_counter()
    chat(client, messages, max_tokens=32, temperature=0, ignore_eos=True)
    return time.perf_counter() - start
