"""The engine's two shortcuts on greedy replies: how often drafts change the text, and what forced tokens save."""

from __future__ import annotations

import argparse
import statistics
from unittest.mock import patch

from llamasrv import LLM
from llamasrv.engine.grammars.guided import Guided
from llamasrv.profiling import tasks


def changed_by_drafts(llm: LLM) -> str:
    """A reply counts up to its first difference, after which the two have different contexts."""
    compared, replies, gaps, stepper = 0, 0, [], llm._engine.stepper
    for task in tasks.load(["chat", "edit", "summary"]):
        drafted = tasks.run(llm, task, temperature=0)
        with patch.object(stepper, "speculation", None):
            plain = tasks.run(llm, task, temperature=0, logprobs=2)
        for ours, theirs in zip(drafted.results, plain.results, strict=True):
            replies += 1
            for token, entry in zip(ours.tokens, theirs.logprobs, strict=False):
                compared += 1
                if token != entry.token:
                    gaps.append((entry.top[0].logprob or 0) - (entry.top[1].logprob or 0))
                    break
    leads = f" The best token led there by {max(gaps):.3f} in logprob at most." if gaps else ""
    return f"Drafts changed {len(gaps)} of {compared} tokens, in {replies} replies.{leads}"


def saved_by_forcing(llm: LLM, rounds: int) -> str:
    (task,), speedups = tasks.load(["json"]), []
    with patch.object(llm._engine.stepper, "speculation", None):
        for _ in range(rounds):
            forcing = tasks.run(llm, task)
            with patch.object(Guided, "forced", lambda _: []):
                drawing = tasks.run(llm, task)
            speedups.append(drawing.seconds / forcing.seconds)
    return (
        f"JSON took {forcing.tokens} tokens and {forcing.count('passes')} passes; without forced tokens, "
        f"{drawing.tokens} and {drawing.count('passes')}. Forcing is {statistics.median(speedups):.2f} times as fast."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5, help="Of the JSON task.")
    arguments = parser.parse_args()
    with LLM(arguments.model) as llm:
        print(changed_by_drafts(llm))
        print(saved_by_forcing(llm, arguments.rounds))


if __name__ == "__main__":
    main()
