"""`llamasrv chat`."""

from __future__ import annotations

import argparse
from contextlib import suppress
from typing import Any

from rich.console import Console

from llamasrv import LLM, Result
from llamasrv.api.options import ChatOptions, LLMOptions, NamedModel
from llamasrv.cli.flags import add_flags, given_options
from llamasrv.errors import RequestError
from llamasrv.native._options import checked, only

REPLY_FLAGS = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "seed", "max_tokens", "reasoning_effort")
HELP = "Ctrl-C stops a reply, /clear starts over, Ctrl-D or /exit leaves."
# A reply is text: escape sequences in it must not drive the terminal.
CONTROLS = dict.fromkeys(code for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", help="The system message.")
    add_flags(parser, NamedModel)
    add_flags(parser, ChatOptions, without=ChatOptions.__annotations__.keys() - REPLY_FLAGS)


def run(arguments: argparse.Namespace) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 - gives input() line editing and history, where the platform has it
    settings, options = checked(NamedModel, given_options(arguments, NamedModel)), given_options(arguments, ChatOptions)
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    messages: list[dict[str, Any]] = list(opening)
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    with LLM(settings["model"], **only(LLMOptions, settings)) as llm:
        console.print(f"{llm.name}. {HELP}", style="dim")
        while (line := _ask()) != "/exit":
            if line == "/clear":
                messages = list(opening)
            elif line:
                question = {"role": "user", "content": line}
                try:
                    messages += [question, _answer(llm, [*messages, question], options, console).message]
                except RequestError as error:
                    console.print(f"{error} ({HELP})", style="red")


def _ask() -> str:
    try:
        return input("> ").strip()
    except KeyboardInterrupt:
        print()
        return ""
    except EOFError:
        print()
        return "/exit"


def _answer(llm: LLM, messages: list[dict[str, Any]], options: ChatOptions, console: Console) -> Result:
    with llm.stream(messages, **options) as stream, suppress(KeyboardInterrupt):
        for event in stream.events():
            text = (event.text or event.reasoning).translate(CONTROLS)
            console.out(text, end="", style="dim" if event.reasoning else None)
    result = stream.result
    ending = {None: ", stopped", "length": ", cut at the limit"}.get(result.finish_reason, "")
    speed = f"{result.usage.completion_tokens} tokens, {result.timings.tokens_per_second:.0f} a second"
    console.print(f"\n[{speed}{ending}]", style="dim")
    return result
