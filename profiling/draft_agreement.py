"""Print how often a drafter of the same vocabulary guesses a model's greedy token.

`llamasrv profile speculative` cannot tell that for a drafter which the engine finds too dear ever to try.
"""

from __future__ import annotations

import argparse

from llamasrv import LLM, native
from llamasrv.models import resolve
from llamasrv.models.early_exit import first_layers
from llamasrv.profiling import documents, tasks


def agreement(draft: native.Model, replies: list[tuple[list[int], list[int]]]) -> float:
    right = 0
    with draft.context() as context:
        for prompt, reply in replies:
            with context.slot() as slot:
                for known, token in zip([prompt, *([token] for token in reply)], reply, strict=False):
                    right += int(slot.eval(known, copy=False).argmax()) == token
    return right / sum(len(reply) for _, reply in replies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("drafters", nargs="+", help="Each is a model, or layers:N.")
    arguments, rows = parser.parse_args(), []
    with LLM(arguments.model) as llm:
        prompts = [task.prompts[0] for task in tasks.load(["chat", "edit", "summary"])]
        results = llm.batch(prompts, max_tokens=100, temperature=0)
        replies = [(llm.prompt_tokens(prompt), result.tokens) for prompt, result in zip(prompts, results, strict=True)]
        for name in arguments.drafters:
            kind, _, layers = name.partition(":")
            with native.Model(first_layers(llm.model, int(layers)) if kind == "layers" else resolve(name)) as draft:
                rows.append([name, f"{draft.n_params / llm.model.n_params:.0%}", f"{agreement(draft, replies):.0%}"])
    print(documents.markdown_table(["Drafter", "Size", "Right guesses"], rows))


if __name__ == "__main__":
    main()
