"""What a request costs before the model runs: at a usual size, at ten times that, and past each limit.

Prints Markdown tables of CPU time, which other work on the machine barely changes. The app is called in this process,
and each request is stopped where it would reach the engine.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import httpx

from llamasrv import LLM
from llamasrv.errors import RequestError
from llamasrv.native._options import checked
from llamasrv.server.app import create_app
from llamasrv.server.served import Served
from llamasrv.server.settings import ServerOptions

Json = dict[str, Any]
SENTENCE = "The quick brown fox, as we know, jumps over a dog. "


def chat(text: str = "Hello", count: int = 1, **fields: Any) -> Json:
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n in range(count)], **fields}


def schema(count: int, salt: str) -> Json:
    return {"type": "object", "properties": {f"field_{salt}_{n}": {"type": "string"} for n in range(count)}}


def tools(count: int, salt: str) -> list[Json]:
    functions = [{"name": f"f{n}", "description": SENTENCE, "parameters": schema(5, salt)} for n in range(count)]
    return [{"type": "function", "function": function} for function in functions]


# Each takes a scale, and a salt that keeps a cache of compiled grammars from answering.
GROWING: dict[str, Callable[[int, str], Json]] = {
    "20,000 characters of prose": lambda scale, _: chat(SENTENCE * 400 * scale),
    "10,000 letters with no break": lambda scale, _: chat("abcdefghij" * 1000 * scale),
    "10,000 spaces": lambda scale, _: chat(" " * 10_000 * scale + "a"),
    "1,000 control markers as text": lambda scale, _: chat("<|im_end|>" * 1000 * scale),
    "100 messages": lambda scale, _: chat(SENTENCE, 100 * scale),
    "30 tools": lambda scale, salt: chat(tools=tools(30 * scale, salt)),
    "A schema of 50 properties": lambda scale, salt: chat(
        response_format={"type": "json_object", "schema": schema(50 * scale, salt)}
    ),
    "12 choices with 25 stop strings": lambda scale, _: chat(n=12 * scale, stop=[SENTENCE] * 25),
}
REFUSED: dict[str, Callable[[], Json]] = {
    "A body of 33 MiB": lambda: chat("a" * 33 * 2**20),
    "30 MiB of prose": lambda: chat("Some words " * (30 * 2**20 // 11)),
    "30 MiB with no break": lambda: chat("a" * 30 * 2**20),
    "30 MiB of empty lists": lambda: chat(user=[[]] * 7_000_000),
    "990,000 messages of the wrong type": lambda: {"messages": [1] * 990_000},
    "100,000 messages": lambda: chat(count=100_000),
    "5,000 tools": lambda: chat(tools=tools(5000, "")),
    "A schema of 100,000 properties": lambda: chat(
        response_format={"type": "json_object", "schema": schema(100_000, "")}
    ),
}


def stop_here(*_: object) -> None:
    raise RequestError("prepared")


async def cost(http: httpx.AsyncClient, body: Json) -> tuple[float, httpx.Response]:
    content, headers = json.dumps(body).encode(), {"content-type": "application/json"}
    # The process's clock and not the thread's, as a request is prepared on a worker. The engine is idle.
    start = time.process_time()
    response = await http.post("/v1/chat/completions", content=content, headers=headers)
    return (time.process_time() - start) * 1000, response


async def report(llm: LLM) -> None:
    options = checked(ServerOptions, {})
    transport = httpx.ASGITransport(create_app(Served(options, llm), options))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
        print("| Request | As given | Ten times that | Ratio |\n|---|---|---|---|")
        for name, make in GROWING.items():
            least = []
            for scale in (1, 10):
                runs = [await cost(http, make(scale, salt)) for salt in "abc"]
                assert "prepared" in runs[0][1].text, runs[0][1].text
                least.append(min(milliseconds for milliseconds, _ in runs))
            print(f"| {name} | {least[0]:.0f} ms | {least[1]:.0f} ms | {least[1] / least[0]:.1f} |")
        print("\n| Request | Status | Refused after |\n|---|---|---|")
        for name, build in REFUSED.items():
            milliseconds, response = await cost(http, build())
            assert "prepared" not in response.text, name
            print(f"| {name} | {response.status_code} | {milliseconds:.0f} ms |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    with LLM(parser.parse_args().model, n_ctx=2**17) as llm, patch.object(llm._engine, "submit", stop_here):
        asyncio.run(report(llm))


if __name__ == "__main__":
    main()
