"""Soak test: starts a server, keeps it under mixed load, and checks that it stays correct and its memory levels off.

Then it starts another, and measures how long badly behaved clients hold up a healthy one.

Prints a Markdown table, and exits with 0 if every check held. Other flags go to `llamasrv serve`.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
from soak_neighbours import MAX_QUEUE, SECOND_MODEL, run_neighbours

Json = dict[str, Any]

# Small, so that prefixes are evicted to the host cache and dropped from it all the time, and so that warm-up ends.
SERVER_FLAGS = ["--n-ctx", "2048", "--cache-ram", "16"]
MAX_GROWTH = 0.02
# Caches and the allocator's arenas fill with requests and not with time, so a slow machine warms up for longer.
# The last to fill is the n-gram history, with 131,072 tokens.
MIN_WARM_UP_REQUESTS = 3500
TIMEOUT_SECONDS = 600
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SYSTEMS = ["Be brief.", "You are a ship's cook who answers in one line.", "Answer as a patient teacher of history."]
MALFORMED = [
    b"",
    b"[]",
    b'{"messages": [{"role": "user", "content": "cut sh',
    b'{"messages": "\xff\xfe"}',
    b'{"messages": []}',
    b'{"messages": [{"role": "narrator", "content": "a"}]}',
    b'{"messages": [{"role": "user", "content": "a"}], "temperature": -1}',
    b'{"messages": [{"role": "user", "content": "a"}], "grammar": "root ::= ("}',
    b'{"messages": [{"role": "user", "content": "a"}], "regex": "[a-"}',
    b'{"messages": [{"role": "user", "content": "' + b"too long " * 3000 + b'"}]}',
    b'{"messages": ' + b"[" * 1000,
]


class BadResponse(Exception):
    """A response that is lost, truncated or meant for another request."""


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise BadResponse(problem)


class Client:
    """Sends random requests. Each has a random name that its response must contain, to catch mixed-up ones."""

    def __init__(self, http: httpx.AsyncClient, seed: int, counts: Counter[str]) -> None:
        self._http = http
        self._random = random.Random(seed)
        self._counts = counts
        self._name = ""

    async def run(self, done: asyncio.Event, disconnects: bool, problems: list[str]) -> None:
        kinds = [self.stream, self.stream_pattern, self.structured, self.complete, self.malformed]
        while not done.is_set():
            self._name = f"{self._random.getrandbits(32):08x}"
            kind = self.disconnect if disconnects else self._random.choice(kinds)
            try:
                await kind()
                self._counts[kind.__name__] += 1
            except (BadResponse, httpx.HTTPError, ValueError, LookupError) as error:
                problems.append(f"{kind.__name__} {self._name}: {error!r}")
                await asyncio.sleep(1)

    async def stream(self) -> None:
        length = self._random.randint(1, 24)
        chunks = await self._stream(self._chat(max_tokens=length, ignore_eos=True, logprobs=length % 4 == 0))
        expect(chunks[-1]["usage"]["completion_tokens"] == length, "a stream has the wrong length")

    async def stream_pattern(self) -> None:
        pattern = self._name + " [a-z ]{4,24}"
        chunks = await self._stream(self._chat(regex=pattern))
        text = "".join(choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"])
        expect(re.fullmatch(pattern, text), f"a stream reads {text!r}")

    async def structured(self) -> None:
        fields = {"name": {"const": self._name}, "ok": {"type": "boolean"}}
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        reply = await self._whole(CHAT, self._chat(response_format={"type": "json_object", "schema": schema}))
        expect(json.loads(reply["choices"][0]["message"]["content"])["name"] == self._name, "a reply is another's")

    async def complete(self) -> None:
        prompt, length = f"Ticket {self._name} says", self._random.randint(1, 12)
        body = {"prompt": prompt, "echo": True, "n": 2, "max_tokens": length, "ignore_eos": True}
        reply = await self._whole(COMPLETIONS, body | ({"seed": length} if length % 3 == 0 else {}))
        expect([choice["text"][: len(prompt)] for choice in reply["choices"]] == [prompt] * 2, "an echo is another's")
        expect(reply["usage"]["completion_tokens"] == 2 * length, "a completion has the wrong length")

    async def malformed(self) -> None:
        response = await self._http.post(CHAT, content=self._random.choice(MALFORMED), headers=self._headers())
        self._check(response, 400)
        expect(response.json()["error"]["message"], "an error has no message")

    async def disconnect(self) -> None:
        """Disconnect at a random moment: while queued, in prefill, or in a generation that would fill the context."""
        body = self._chat(ignore_eos=True, stream=self._random.random() < 0.7)
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(10 ** self._random.uniform(-1.5, 1.7)),
                self._http.stream("POST", CHAT, json=body, headers=self._headers()) as response,
            ):
                self._check(response, 200)
                async for line in response.aiter_lines():
                    expect(not line.startswith('data: {"error"'), line)
                    if self._random.random() < 0.1:
                        break

    def _chat(self, **fields: Any) -> Json:
        system = {"role": "system", "content": self._random.choice(SYSTEMS)}
        return {"messages": [system, {"role": "user", "content": f"What is {self._name}?"}], **fields}

    def _headers(self) -> dict[str, str]:
        return {"content-type": "application/json", "x-request-id": self._name}

    def _check(self, response: httpx.Response, status: int) -> None:
        self._counts["5xx"] += response.status_code >= 500
        expect(response.status_code == status, f"the status is {response.status_code}")
        expect(response.headers["x-request-id"] == self._name, "a response is another's")

    async def _whole(self, path: str, body: Json) -> Any:
        response = await self._http.post(path, json=body, headers=self._headers())
        self._check(response, 200)
        return response.json()

    async def _stream(self, body: Json) -> list[Json]:
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        # Keep-alive comments would hold a plain read timeout off for ever.
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                response = await self._http.post(CHAT, json=body, headers=self._headers())
        except TimeoutError:
            raise BadResponse("a stream never ended") from None
        self._check(response, 200)
        *events, last = re.findall(r"(?m)^data: (.*)$", response.text)
        chunks = list(map(json.loads, events))
        expect(last == "[DONE]", f"a stream ends with {last}")
        expect(len({chunk["id"] for chunk in chunks}) == 1, "a stream has chunks of another")
        return chunks


@contextmanager
def start_server(flags: Sequence[str], log: Path) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    command = [sys.executable, "-m", "llamasrv.server", *SERVER_FLAGS, *flags, "--host", "127.0.0.1", "--port", "0"]
    with log.open("w") as sink, subprocess.Popen(command, stderr=sink) as process:
        try:
            while not (found := re.search(r"serving at (http://[^/]+)", log.read_text(errors="replace"))):
                if process.poll() is not None:
                    raise SystemExit(log.read_text(errors="replace"))
                time.sleep(0.1)
            yield process, found[1]
        finally:
            process.kill()


async def scrape(http: httpx.AsyncClient) -> dict[str, float]:
    text = (await http.get("/metrics")).text
    return {name: float(value) for name, value in re.findall(r"(?m)^llamasrv_(\S+) (\S+)$", text)}


async def held_slots(http: httpx.AsyncClient) -> int:
    """Return how many slots and queue entries stay held. The last disconnects take effect a step later."""
    for _ in range(60):
        now = await scrape(http)
        if not (held := int(now["running"] + now["queued"] + now["slots_busy"])):
            break
        await asyncio.sleep(0.5)
    return held


async def soak(url: str, server: psutil.Process, seconds: float, clients: int) -> list[tuple[str, str, bool]]:
    """Run the load, and return the report's rows: the check, its result, and whether it passed."""
    counts, done = Counter[str](), asyncio.Event()
    problems: list[str] = []
    resident: list[float] = []
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=url, timeout=TIMEOUT_SECONDS, limits=limits, trust_env=False) as http:
        await scrape(http)
        async with asyncio.TaskGroup() as group:
            for seed in range(clients):
                group.create_task(Client(http, seed, counts).run(done, seed % 5 == 4, problems))
            await asyncio.sleep(seconds / 3)
            while counts.total() < MIN_WARM_UP_REQUESTS and not problems:
                await asyncio.sleep(1)
            until = time.monotonic() + seconds * 2 / 3
            while time.monotonic() < until:
                resident.append(server.memory_info().rss / 2**20)
                await asyncio.sleep(1)
            done.set()
        print(*problems[:20], sep="\n", file=sys.stderr)
        held, end = await held_slots(http), await scrape(http)
    failures = counts.pop("5xx", 0) + sum(n for name, n in end.items() if 'status="5' in name)
    low, high = min(resident), max(resident)
    # Caches that turn over make it dip and recover, so growth is of the peak: the second half's over the first's.
    half = len(resident) // 2
    growth = max(resident[half:]) / max(resident[: half or 1]) - 1
    memory = f"peak grew {growth:+.2%}; range {low:.1f} to {high:.1f} MiB ({high / low - 1:.2%})"
    work = f"{end['generated_tokens_total']:.0f} tokens, {end['preemptions_total']:.0f} preemptions"
    return [
        (
            "Requests",
            f"{counts.total()}: " + ", ".join(f"{n} {kind}" for kind, n in counts.items()),
            counts.total() > 0,
        ),
        ("Work", work, end["generated_tokens_total"] > 0),
        ("5xx", f"{failures:.0f}", not failures),
        ("Lost, crossed or wrong replies", str(len(problems)), not problems),
        ("Slots held at the end", str(held), not held),
        ("Resident memory after warm-up", memory, growth <= MAX_GROWTH),
    ]


def neighbour_flags(model: str, folder: Path) -> list[str]:
    """Return the flags that serve `model` twice: once for good, and once only while it is in use."""
    config = folder / "neighbours.toml"
    # `--model` replaces the tables' own.
    tables = {"first": 0, SECOND_MODEL: 0.01}
    config.write_text(
        "".join(f'[models.{name}]\nmodel = "-"\nidle_timeout = {idle}\n' for name, idle in tables.items())
    )
    return ["--config", str(config), "--max-queue", str(MAX_QUEUE), *(f"--model={name}={model}" for name in tables)]


def stop(server: subprocess.Popen[bytes], after: str) -> tuple[str, str, bool]:
    server.terminate()
    return f"Exit status on SIGTERM after {after}", str(server.wait(60)), server.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--minutes", type=float, default=30, help="Of mixed load; 0 skips it.")
    parser.add_argument("--neighbour-seconds", type=float, default=8, help="For each bad client; 0 skips them.")
    parser.add_argument("--clients", type=int, default=64, help="A fifth of them disconnect from every request.")
    parser.add_argument("--log", type=Path, help="Keep the server's log in this file, and the second one's beside it.")
    arguments, flags = parser.parse_known_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        log = arguments.log or Path(folder, "log")
        if arguments.minutes:
            with start_server([*flags, "--model", arguments.model], log) as (server, url):
                rows += asyncio.run(soak(url, psutil.Process(server.pid), arguments.minutes * 60, arguments.clients))
                rows.append(stop(server, "the mixed load"))
        if arguments.neighbour_seconds:
            flags += neighbour_flags(arguments.model, Path(folder))
            with start_server(flags, Path(f"{log}.neighbours")) as (server, url):
                rows += asyncio.run(run_neighbours(url, arguments.neighbour_seconds))
                rows.append(stop(server, "the neighbours"))
    print(f"| {arguments.minutes:g} minutes, {arguments.clients} clients | Found | |\n|---|---|---|")
    for name, found, is_good in rows:
        print(f"| {name} | {found} | {'ok' if is_good else 'FAILED'} |")
    return int(not all(is_good for *_, is_good in rows))


if __name__ == "__main__":
    sys.exit(main())
