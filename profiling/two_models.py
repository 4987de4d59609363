"""Measure what two models cost each other, in one server and in two.

The cases take turns within each round. The last one oversubscribes the cores, and can take minutes.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from race_events import chat

from llamasrv.models import resolve
from llamasrv.profiling import documents
from llamasrv.profiling.servers import Client, serving

STORY = [{"role": "user", "content": "Tell me a story."}]


def tokens_per_second(targets: Sequence[tuple[Client, str]], tokens: int) -> float:
    def ask(target: tuple[Client, str]) -> int:
        return chat(target[0], STORY, model=target[1], max_tokens=tokens, ignore_eos=True).tokens

    start = time.perf_counter()
    with ThreadPoolExecutor(len(targets)) as clients:
        return sum(clients.map(ask, targets)) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="It is loaded under two names.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=64, help="In each reply.")
    arguments = parser.parse_args()
    path = resolve(arguments.model)
    command = [sys.executable, "-m", "llamasrv.server", "--port", "{port}", "--draft", "none"]
    with ExitStack() as stack:
        both, first, second = (
            stack.enter_context(serving("llamasrv", [*command, *(f"--model={name}={path}" for name in names)]))[1]
            for names in ("ab", "a", "b")
        )
        cases = {
            "One model": [(first, "a")],
            "One busy, and one idle in the same server": [(both, "a")],
            "Two busy in one server": [(both, "a"), (both, "b")],
            "Two busy in a server each": [(first, "a"), (second, "b")],
        }
        for targets in cases.values():
            tokens_per_second(targets, 4)
        rounds = [
            [tokens_per_second(case, arguments.tokens) for case in cases.values()] for _ in range(arguments.rounds)
        ]
    rows = []
    for index, name in enumerate(cases):
        ratios = [figures[index] / figures[0] for figures in rounds]
        speed = statistics.median(figures[index] for figures in rounds)
        rows.append([name, f"{speed:.0f}", f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"])
    print(documents.markdown_table(["", "Tokens/s in all", "Against one model"], rows))


if __name__ == "__main__":
    main()
