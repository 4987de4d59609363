"""The soak test's badly behaved clients. Each runs in turn beside a healthy stream and a poll of `/health`."""

from __future__ import annotations

import asyncio
import json
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import httpx

COMPLETIONS = "/v1/completions"
MAX_QUEUE = 256
# The model that one neighbour keeps loading. The server must unload it as soon as it is idle.
SECOND_MODEL = "second"
TIMEOUT_SECONDS = 120
POLL_SECONDS = 0.05
SHORT = {"prompt": "Hi", "max_tokens": 1}
# With logprobs every token has a chunk, even one that is only part of a character.
HEALTHY = {"prompt": "Once upon a time", "max_tokens": 900, "ignore_eos": True, "logprobs": 0, "stream": True}
SCORED = {"prompt": [100 + index % 150 for index in range(1000)], "echo": True, "logprobs": 100, "max_tokens": 1}
# With more choices of that prompt, the server refuses the request.
MAX_SCORED_CHOICES = 19
ARITHMETIC = """root ::= e
e ::= t "+" e | t "-" e | t
t ::= f "*" t | f "/" t | f
f ::= [0-9]+ | "(" e ")"
"""


@dataclass
class Findings:
    """What happened while one neighbour ran."""

    statuses: Counter[int] = field(default_factory=Counter)
    """The responses that the neighbour began to receive."""
    sent: int = 0
    chunks: int = 0
    polls: int = 0
    longest_pause: float = 0.0
    slowest_health: float = 0.0
    problems: list[str] = field(default_factory=list)


class Neighbour:
    """Each of `behaviours` misbehaves once, and is repeated until it is cancelled."""

    def __init__(self, http: httpx.AsyncClient) -> None:
        self.found = Findings()
        self._http = http
        # Made beforehand, as this process must not hold up its own measurements.
        large = ({"prompt": "word " * 6_000_000}, {"prompt": [1] * 990_000}, {"prompt": [[1]] * 490_000})
        self._large_bodies = [json.dumps(body).encode() for body in large]
        self.behaviours: dict[str, Callable[[], Awaitable[None]]] = {
            "A huge response": lambda: self._ask_for_scores(stream=False),
            "A huge stream": lambda: self._ask_for_scores(stream=True),
            "Abandoned requests": self._abandon,
            "Half-sent bodies": self._send_halves,
            "Large bodies": self._send_large_bodies,
            "A recursive grammar": lambda: self._send(
                {"prompt": "((((((1+2)*3)+4)*5)+6)*7)\n" * 2, "grammar": ARITHMETIC, "max_tokens": 64}, 200
            ),
            "Loading a model": self._load_model,
        }

    async def _send(self, body: dict[str, Any] | bytes, *expected: int) -> None:
        """Send a request, and discard its response."""
        self.found.sent += 1
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"content-type": "application/json"}
        async with self._http.stream("POST", COMPLETIONS, content=content, headers=headers) as response:
            self.found.statuses[response.status_code] += 1
            if response.status_code not in expected:
                self.found.problems.append(f"a request got a {response.status_code}: {await response.aread()!r:.200}")
                return
            async for data in response.aiter_raw():
                if b'data: {"error"' in data:
                    self.found.problems.append(f"a stream failed: {data[-200:]!r}")

    async def _ask_for_scores(self, *, stream: bool) -> None:
        await self._send(SCORED | {"n": 128, "stream": stream}, 400)
        await self._send(SCORED | {"n": MAX_SCORED_CHOICES, "stream": stream}, 200)

    async def _abandon(self) -> None:
        body = {"prompt": [f"Prompt {index}" for index in range(16)], "n": 128, "dry_multiplier": 0.8}
        with suppress(TimeoutError):
            async with asyncio.timeout(0.5), asyncio.TaskGroup() as group:
                for index in range(6):
                    group.create_task(self._send(body | {"stream": index % 2 == 0}, 200, 429))

    async def _send_halves(self) -> None:
        """Hold more half-sent bodies than the queue has places, and send whole ones meanwhile."""
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 9"
        async with AsyncExitStack() as connections:
            for _ in range(MAX_QUEUE + 64):
                _, writer = await asyncio.open_connection(self._http.base_url.host, self._http.base_url.port)
                connections.callback(writer.close)
                writer.write(head.encode() + b"\r\n\r\n{")
            for _ in range(10):
                await self._send(SHORT, 200)
                await asyncio.sleep(0.2)

    async def _send_large_bodies(self) -> None:
        for body in self._large_bodies:
            await self._send(body, 400)

    async def _load_model(self) -> None:
        await self._send(SHORT | {"model": SECOND_MODEL}, 200)
        await asyncio.sleep(0.6)


async def stream_healthily(http: httpx.AsyncClient, found: Findings, is_streaming: asyncio.Event) -> None:
    """Read one stream, and record the longest pause after its first chunk."""
    last: float | None = None
    ending = ""
    try:
        async with http.stream("POST", COMPLETIONS, json=HEALTHY) as response:
            if response.status_code == 429 and is_streaming.is_set():  # A neighbour's choices fill the queue.
                await asyncio.sleep(POLL_SECONDS)
                return
            async for line in response.aiter_lines():
                if line.startswith("data: "):
                    now, ending = time.monotonic(), line
                    found.longest_pause, last = max(found.longest_pause, now - (last or now)), now
                    found.chunks += 1
                    is_streaming.set()
        if ending != "data: [DONE]":
            found.problems.append(f"the healthy stream got a {response.status_code}, and ended with {ending!r:.200}")
            is_streaming.set()
    finally:
        # A pause that lasts until the neighbour's time is up counts too.
        if last:
            found.longest_pause = max(found.longest_pause, time.monotonic() - last)


async def poll_health(http: httpx.AsyncClient, found: Findings) -> None:
    start = time.monotonic()
    try:
        if (status := (await http.get("/health")).status_code) != 200:
            found.problems.append(f"/health gave a {status}")
    finally:
        found.slowest_health = max(found.slowest_health, time.monotonic() - start)
    found.polls += 1
    await asyncio.sleep(POLL_SECONDS)


async def repeat(action: Callable[[], Awaitable[None]], found: Findings) -> None:
    while True:
        try:
            await action()
        except* (httpx.HTTPError, OSError) as errors:
            found.problems.append(repr(errors.exceptions[0]))
            await asyncio.sleep(1)


async def run_beside(
    http: httpx.AsyncClient, misbehave: Callable[[], Awaitable[None]], found: Findings, seconds: float
) -> None:
    """Repeat `misbehave` for `seconds`, from the healthy stream's first chunk on."""
    is_streaming = asyncio.Event()
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(repeat(lambda: stream_healthily(http, found, is_streaming), found))]
        await asyncio.wait_for(is_streaming.wait(), TIMEOUT_SECONDS)
        tasks += [group.create_task(repeat(action, found)) for action in (lambda: poll_health(http, found), misbehave)]
        await asyncio.sleep(seconds)
        for task in tasks:
            task.cancel()


async def run_neighbours(url: str, seconds: float) -> list[tuple[str, str, bool]]:
    """Run each neighbour for `seconds`, and return the report's rows. Times are reported, and fail no check."""
    findings: dict[str, Findings] = {}
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=url, timeout=TIMEOUT_SECONDS, limits=limits, trust_env=False) as http:
        neighbour = Neighbour(http)
        for name, misbehave in neighbour.behaviours.items():
            found = findings[name] = neighbour.found = Findings()
            await run_beside(http, misbehave, found, seconds)
            # The queue empties a step after the neighbour has left.
            async with asyncio.timeout(TIMEOUT_SECONDS):
                while (status := (await http.post(COMPLETIONS, json=SHORT)).status_code) == 429:
                    await asyncio.sleep(POLL_SECONDS)
            if status != 200:
                found.problems.append(f"the next request got a {status}")
    pause = max(found.longest_pause for found in findings.values())
    health = max(found.slowest_health for found in findings.values())
    return [
        *((name, describe(found), is_good(found)) for name, found in findings.items()),
        ("Longest pause of a healthy stream", f"{pause * 1000:.0f} ms; the target is 1000", True),
        ("Slowest /health", f"{health * 1000:.0f} ms; the target is 250", True),
    ]


def is_good(found: Findings) -> bool:
    return bool(found.sent and found.chunks and found.polls) and not found.problems


def describe(found: Findings) -> str:
    statuses = "".join(f", {count} got {status}" for status, count in sorted(found.statuses.items()))
    stream = f"{found.chunks} chunks, longest pause {found.longest_pause * 1000:.0f} ms"
    health = f"{found.polls} of /health, slowest {found.slowest_health * 1000:.0f} ms"
    return "; ".join([f"{found.sent} sent{statuses}", stream, health, *found.problems[:3]])
