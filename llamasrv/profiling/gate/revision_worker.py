"""Times one checkout's default path, for `revisions.py`. It runs on older checkouts too, so it uses only public names.

It reads its setup from stdin's first line, and then answers each `[phase, seed]` with that block's seconds a token.
"""

from __future__ import annotations

import json
import random
import sys
from time import perf_counter
from typing import Any

from llamasrv import LLM


def main(model: str, options: dict[str, Any], depth: int, edit: str) -> None:
    # What drafters have learned differs from process to process, so they run only in their own phase.
    drafting, llm = LLM(model, **options), LLM(model, **{**options, "draft": "none"})
    words = llm.model.vocab.encode(edit, add_special=False)
    prefix = random.Random(0).choices(words, k=depth)
    llm.complete(prefix, max_tokens=1)
    print(json.dumps(dict(drafting.options), default=str), flush=True)
    for phase, seed in map(json.loads, sys.stdin):
        tails = [random.Random(seed + client).choices(words, k=2) for client in range(8)]
        # A process that has just been resumed is slow at first.
        (drafting if phase == "drafting" else llm).complete(prefix[:64], max_tokens=2, ignore_eos=True)
        start = perf_counter()
        if phase == "prefill":
            result = llm.complete(prefix[:128], max_tokens=1, cache_salt=str(seed))
        elif phase == "decode at depth":
            result = llm.complete(prefix + tails[0], max_tokens=12, ignore_eos=True)
        elif phase == "eight clients":
            result = llm.complete([prefix[:64] + tail for tail in tails], max_tokens=6, ignore_eos=True)
        else:
            # The start of a second copy makes any model go on copying. The prompt is cached from the last round.
            result = drafting.complete(words + words[: len(words) // 4], max_tokens=80, temperature=0, ignore_eos=True)
        tokens = result.usage.prompt_tokens if phase == "prefill" else result.usage.completion_tokens
        print(json.dumps((perf_counter() - start) / tokens), flush=True)


if __name__ == "__main__":
    main(**json.loads(input()))
