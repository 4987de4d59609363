"""Prints what the hop through Ray Serve costs: the plain server against one replica, with the same model and threads.

Both are up throughout, and take each request in turn, in an order that alternates. Drafts are off and every prompt is
new, so both do the same work. Ray's idle processes run beside both.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ray_cluster import cluster

from llamasrv.models import resolve
from llamasrv.profiling.intervals import paired, spelled
from llamasrv.profiling.servers import Client, MeasurementError, serving


class Timing(NamedTuple):
    first_token: float
    """Milliseconds, for a lone request."""
    alone: float
    """Tokens a second over that whole request. Counting from its first token would reward a late one."""
    together: float
    """Tokens a second over all of the clients, from first byte to last."""


def chat(client: Client, opening: str, tokens: int) -> tuple[float, float]:
    """The seconds until the first token, and until the last."""
    body = {"messages": [{"role": "user", "content": f"{opening}. Tell a long story."}], "temperature": 0}
    events = client.stream(
        "/v1/chat/completions",
        {**body, "max_tokens": tokens, "ignore_eos": True, "stream_options": {"include_usage": True}},
    )
    if (made := events[-1][1]["usage"]["completion_tokens"]) != tokens:
        raise MeasurementError(f"{client.name} made {made} tokens, not {tokens}.")
    texts = [seconds for seconds, event in events if event["choices"] and event["choices"][0]["delta"].get("content")]
    return texts[0], events[-1][0]


def measure(client: Client, number: int, tokens: int, clients: int) -> Timing:
    first, last = chat(client, f"{number}", tokens)
    with ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        list(pool.map(lambda index: chat(client, f"{number}-{index}", tokens // 2), range(clients)))
        seconds = time.perf_counter() - start
    return Timing(1000 * first, tokens / last, clients * (tokens // 2) / seconds)


def report(plain: list[Timing], behind: list[Timing], clients: int) -> None:
    print(f"| Medians of {len(plain)} pairs | Plain server | Behind Ray | Difference | Ratio | 95% interval |")
    print("|---|---|---|---|---|---|")
    names = ("First token, ms", "Tokens a second, one client", f"Tokens a second, {clients} clients")
    for index, name in enumerate(names):
        before, after = [one[index] for one in plain], [one[index] for one in behind]
        difference = statistics.median(b - a for a, b in zip(before, after, strict=True))
        ratio = paired(after, before).fields()
        medians = f"{statistics.median(before):.1f} | {statistics.median(after):.1f} | {difference:+.1f}"
        print(f"| {name} | {medians} | {ratio['ratio']:.3f} | {spelled(ratio['low'], ratio['high'])} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--n-threads", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=32, help="Of a lone reply. The clients' have half as many.")
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=75, help="To measure for, after start-up.")
    arguments = parser.parse_args()
    model = resolve(arguments.model).absolute()
    options = {"model": str(model), "n_threads": arguments.n_threads, "n_ctx": 2048, "draft": "none"}
    command = [sys.executable, "-m", "llamasrv.server", "--port={port}"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with (
        cluster(arguments.n_threads, {"import_path": "llamasrv.ray:build", "args": options}) as ray,
        serving("The plain server", command, ray.variables) as (_, plain),
    ):
        timings: dict[Client, list[Timing]] = {plain: [], Client(ray.url): []}
        for client in timings:
            measure(client, 0, arguments.tokens, arguments.clients)
        deadline, number = time.monotonic() + arguments.seconds, 0
        while not number or time.monotonic() < deadline:
            number += 1
            for client in list(timings)[:: 1 if number % 2 else -1]:
                timings[client].append(measure(client, number, arguments.tokens, arguments.clients))
    without, behind = timings.values()
    report(without, behind, arguments.clients)


if __name__ == "__main__":
    main()
