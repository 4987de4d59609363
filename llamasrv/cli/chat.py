"""`llamasrv chat`: an interactive chat in the terminal."""

from __future__ import annotations

import argparse
from contextlib import suppress
from typing import Any

from rich.console import Console

from llamasrv import LLM, Result
from llamasrv._options import as_text, checked, only
from llamasrv.api.options import ChatOptions, LLMOptions, NamedModel
from llamasrv.cli.flags import add_flags, given_options
from llamasrv.errors import RequestError

GENERATION_FLAGS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repeat_penalty",
    "seed",
    "max_tokens",
    "reasoning_effort",
)
HELP = "Ctrl-C stops a reply, /clear starts over, Ctrl-D or /exit leaves."
# Removed from the output, so that a model cannot send escape sequences to the terminal.
CONTROL_CHARACTERS = dict.fromkeys(code for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", help="The system message.")
    add_flags(parser, NamedModel)
    add_flags(parser, ChatOptions, without=ChatOptions.__annotations__.keys() - GENERATION_FLAGS)


def run(arguments: argparse.Namespace) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 - gives input() line editing and history, where the platform has it
    settings, options = checked(NamedModel, given_options(arguments, NamedModel)), given_options(arguments, ChatOptions)
    system = [{"role": "system", "content": as_text(arguments.system)}] if arguments.system else []
    messages: list[dict[str, Any]] = list(system)
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    with LLM(settings["model"], **only(LLMOptions, settings)) as llm:
        console.print(f"{llm.name}. {HELP}", style="dim")
        while (line := _read_line()) != "/exit":
            if line == "/clear":
                messages = list(system)
            elif line:
                question = {"role": "user", "content": line}
                try:
                    messages += [question, _stream_reply(llm, [*messages, question], options, console).message]
                except RequestError as error:
                    console.print(f"{error} ({HELP})", style="red")


def _read_line() -> str:
    """Prompt for a line. Ctrl-C discards it, and Ctrl-D means /exit."""
    try:
        return input("> ").strip()
    except KeyboardInterrupt:
        print()
        return ""
    except EOFError:
        print()
        return "/exit"


def _stream_reply(llm: LLM, messages: list[dict[str, Any]], options: ChatOptions, console: Console) -> Result:
    """Print the reply as it is generated, until it ends or Ctrl-C stops it."""
    with llm.stream(messages, **options) as stream, suppress(KeyboardInterrupt):
        for event in stream.events():
            text = (event.text or event.reasoning).translate(CONTROL_CHARACTERS)
            console.out(text, end="", style="dim" if event.reasoning else None)
    result = stream.result
    ending = {None: ", stopped", "length": ", cut at the limit"}.get(result.finish_reason, "")
    speed = f"{result.usage.completion_tokens} tokens, {result.timings.tokens_per_second:.0f} a second"
    console.print(f"\n[{speed}{ending}]", style="dim")
    return result
