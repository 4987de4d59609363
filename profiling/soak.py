"""Keeps a server of its own under mixed load, and checks that it stays correct and that its memory levels off.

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

Json = dict[str, Any]

# Small, so that prefixes are evicted, archived and dropped all the time, and so that warm-up ends.
SERVER_FLAGS = ["--n-ctx", "2048", "--cache-ram", "16"]
MOST_GROWTH = 0.02
LOST_AFTER = 600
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


class Wrong(Exception):
    """A reply that is lost, cut short or someone else's."""


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise Wrong(problem)


class Client:
    """Each request has a random name that its reply must bear, so a crossed reply cannot pass."""

    def __init__(self, http: httpx.AsyncClient, seed: int, tally: Counter[str]) -> None:
        self._http = http
        self._random = random.Random(seed)
        self._tally = tally
        self._name = ""

    async def run(self, until: float, leaves: bool, problems: list[str]) -> None:
        kinds = [self.stream, self.stream_pattern, self.structured, self.complete, self.malformed]
        while time.monotonic() < until:
            self._name = f"{self._random.getrandbits(32):08x}"
            kind = self.leave if leaves else self._random.choice(kinds)
            try:
                await kind()
                self._tally[kind.__name__] += 1
            except (Wrong, httpx.HTTPError, ValueError, LookupError) as error:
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

    async def leave(self) -> None:
        """At any moment: while queued, during the prompt, or in the middle of a reply that would fill the context."""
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
        self._tally["5xx"] += response.status_code >= 500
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
            async with asyncio.timeout(LOST_AFTER):
                response = await self._http.post(CHAT, json=body, headers=self._headers())
        except TimeoutError:
            raise Wrong("a stream never ended") from None
        self._check(response, 200)
        *events, last = re.findall(r"(?m)^data: (.*)$", response.text)
        chunks = list(map(json.loads, events))
        expect(last == "[DONE]", f"a stream ends with {last}")
        expect(len({chunk["id"] for chunk in chunks}) == 1, "a stream has chunks of another")
        return chunks


@contextmanager
def own_server(flags: Sequence[str], log: Path) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    command = [sys.executable, "-m", "llamasrv.server", *SERVER_FLAGS, *flags, "--host", "127.0.0.1", "--port", "0"]
    with log.open("w") as sink, subprocess.Popen(command, stderr=sink) as process:
        try:
            while not (found := re.search(r"serving at (http://[^/]+)", log.read_text())):
                if process.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.1)
            yield process, found[1]
        finally:
            process.kill()


async def figures(http: httpx.AsyncClient) -> dict[str, float]:
    text = (await http.get("/metrics")).text
    return {name: float(value) for name, value in re.findall(r"(?m)^llamasrv_(\S+) (\S+)$", text)}


async def held_slots(http: httpx.AsyncClient) -> int:
    """The last clients to leave are let go a step later."""
    for _ in range(60):
        now = await figures(http)
        if not (held := int(now["running"] + now["queued"] + now["slots_busy"])):
            break
        await asyncio.sleep(0.5)
    return held


async def soak(url: str, server: psutil.Process, seconds: float, clients: int) -> list[tuple[str, str, bool]]:
    """The rows of the report: what was looked at, what was found, and whether that is good."""
    tally, until = Counter[str](), time.monotonic() + seconds
    problems: list[str] = []
    resident: list[float] = []
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=url, timeout=LOST_AFTER, limits=limits, trust_env=False) as http:
        await figures(http)
        async with asyncio.TaskGroup() as group:
            for seed in range(clients):
                group.create_task(Client(http, seed, tally).run(until, seed % 5 == 4, problems))
            while (left := until - time.monotonic()) > 0:
                if left < seconds * 2 / 3:
                    resident.append(server.memory_info().rss / 2**20)
                await asyncio.sleep(1)
        print(*problems[:20], sep="\n", file=sys.stderr)
        held, end = await held_slots(http), await figures(http)
    failures = tally.pop("5xx", 0) + sum(n for name, n in end.items() if 'status="5' in name)
    low, high = min(resident), max(resident)
    # Caches that turn over make it dip and recover, so growth is of the peak: the second half's over the first's.
    half = len(resident) // 2
    growth = max(resident[half:]) / max(resident[: half or 1]) - 1
    memory = f"peak grew {growth:+.2%}; range {low:.1f} to {high:.1f} MiB ({high / low - 1:.2%})"
    work = f"{end['generated_tokens_total']:.0f} tokens, {end['preemptions_total']:.0f} preemptions"
    return [
        ("Requests", f"{tally.total()}: " + ", ".join(f"{n} {kind}" for kind, n in tally.items()), tally.total() > 0),
        ("Work", work, end["generated_tokens_total"] > 0),
        ("5xx", f"{failures:.0f}", not failures),
        ("Lost, crossed or wrong replies", str(len(problems)), not problems),
        ("Slots held at the end", str(held), not held),
        ("Resident memory after the first third", memory, growth <= MOST_GROWTH),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--clients", type=int, default=64, help="A fifth of them leave every request early.")
    parser.add_argument("--log", type=Path, help="Keep the server's log in this file.")
    arguments, flags = parser.parse_known_args()
    flags += ["--model", arguments.model]
    with tempfile.TemporaryDirectory() as folder, own_server(flags, arguments.log or Path(folder, "log")) as started:
        server, url = started
        rows = asyncio.run(soak(url, psutil.Process(server.pid), arguments.minutes * 60, arguments.clients))
        server.terminate()
        rows.append(("Exit status after SIGTERM", str(server.wait(60)), server.returncode == 0))
    print(f"| {arguments.minutes:g} minutes, {arguments.clients} clients | Found | |\n|---|---|---|")
    for name, found, is_good in rows:
        print(f"| {name} | {found} | {'ok' if is_good else 'FAILED'} |")
    return int(not all(is_good for *_, is_good in rows))


if __name__ == "__main__":
    sys.exit(main())
