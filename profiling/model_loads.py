"""What one model's stream notices of another model's load and unload, and whether the memory comes back."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import httpx
import psutil
from soak import own_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDLE_SECONDS = 1
CONFIG = """
draft = "none"
stream_interval = 0
models.steady = {{ model = '{}', idle_timeout = 0 }}
models.passing = {{ model = '{}', idle_timeout = {} }}
"""


def gaps_during(http: httpx.Client, event: Callable[[], object]) -> list[float]:
    """Milliseconds between the chunks of a stream that runs for as long as `event` does."""
    body = {"model": "steady", "prompt": "1, 2,", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    times: list[float] = []
    thread = threading.Thread(target=event)
    with http.stream("POST", "/v1/completions", json=body) as response:
        for _ in filter(None, response.iter_lines()):
            times.append(time.perf_counter() * 1000)
            if len(times) == 1:
                thread.start()
            elif not thread.is_alive():
                break
    thread.join()
    return [later - earlier for earlier, later in pairwise(times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="The one that streams.")
    parser.add_argument("--other", default=MODEL, help="The one that comes and goes.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    names = (Path(name).absolute() if Path(name).exists() else name for name in (arguments.model, arguments.other))
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "server.toml")).write_text(CONFIG.format(*names, IDLE_SECONDS))
        with (
            own_server(["--config", str(config)], Path(folder, "log")) as (process, url),
            httpx.Client(base_url=url, timeout=600) as http,
        ):
            events: dict[str, Callable[[], object]] = {
                "nothing": lambda: time.sleep(1),
                "a load": lambda: http.post("/extras/tokenize", json={"model": "passing", "input": "a"}),
                "an unload": lambda: time.sleep(IDLE_SECONDS + 1),
            }
            print("| During | Seconds | Median gap, ms | Longest gap, ms | MiB afterwards |\n|---|---|---|---|---|")
            for name, event in [*events.items()] * arguments.rounds:
                gaps, memory = gaps_during(http, event), psutil.Process(process.pid).memory_info().rss / 2**20
                cells = f"{sum(gaps) / 1000:.1f} | {statistics.median(gaps):.1f} | {max(gaps):.1f} | {memory:.0f}"
                print(f"| {name} | {cells} |")


if __name__ == "__main__":
    main()
