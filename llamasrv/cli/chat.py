"""`llamasrv chat`: a chat in the terminal, or one reply to a prompt and to piped input."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rich.console import Console

from llamasrv import LLM, Event, Result, Stream
from llamasrv._cache import announce
from llamasrv._options import as_text, checked, only
from llamasrv._progress import progress
from llamasrv.api.options import ChatOptions, LLMOptions, NamedModel
from llamasrv.cli.flags import MODEL_HELP, add_flags, add_words, given_options, take_model
from llamasrv.errors import RequestError

Messages = list[dict[str, Any]]

GENERATION_FLAGS = (
    "system",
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
    about = f"{MODEL_HELP} With a prompt, piped input or both, it prints one reply and ends. - is an empty prompt."
    parser.epilog = "With no positional argument, each line of piped input is a message of a conversation."
    add_words(parser, "[MODEL] [PROMPT]", about)
    add_flags(parser, ChatOptions, without=ChatOptions.__annotations__.keys() - GENERATION_FLAGS)
    add_flags(parser.add_argument_group("model"), NamedModel)


def run(arguments: argparse.Namespace) -> None:
    has_words = bool(arguments.words)
    prompt = _take_prompt(arguments)
    settings, options = checked(NamedModel, given_options(arguments, NamedModel)), given_options(arguments, ChatOptions)
    options["return_progress"] = True
    if system := options.get("system"):
        options["system"] = as_text(system)
    is_one_reply = bool(prompt) if sys.stdin.isatty() else has_words
    if is_one_reply and not sys.stdin.isatty():
        piped = sys.stdin.read().removeprefix("\ufeff").replace("\r\n", "\n").strip("\n")
        if not (prompt := "\n\n".join(filter(None, [prompt, piped]))):
            raise RequestError("The input is empty. Give a prompt, or run it in a terminal to chat.")
    with LLM(settings["model"], **only(LLMOptions, settings)) as llm:
        if is_one_reply:
            _answer_once(llm, [{"role": "user", "content": prompt}], options)
        else:
            _converse(llm, options)


def _take_prompt(arguments: argparse.Namespace) -> str:
    """Split the positional arguments into the model and the prompt. A first one with a space in it is no model."""
    words = [word for word in arguments.words if word != "-"]
    has_model = bool(words) and "model" not in arguments and (len(words[0].split()) == 1 or os.path.exists(words[0]))  # noqa: PTH110 - Path.exists raises for a long name
    arguments.words = words[:has_model]
    take_model(arguments)
    return as_text(" ".join(words[has_model:]))


def _console(*, stderr: bool = False) -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)


def _answer_once(llm: LLM, messages: Messages, options: ChatOptions) -> None:
    """Print the answer alone on standard output, and all else on standard error."""
    notes = _console(stderr=True)
    with llm.stream(messages, **options) as stream:
        _print_reply(stream, notes)
    print()
    if stream.result.finish_reason == "length":
        notes.print("[cut at the limit]", style="dim")


def _converse(llm: LLM, options: ChatOptions) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 - gives input() line editing and history, where the platform has it
    messages: Messages = []
    console = _console()
    console.print(f"{llm.name}. {HELP}", style="dim")
    if not sys.stdin.isatty():
        announce("Each line of the input is a message. To send all of it as one, add a prompt, or -.")
    while (line := _read_line()) != "/exit":
        if line == "/clear":
            messages = []
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, _stream_reply(llm, asked, options, console).message]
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


def _after_prompt(events: Iterator[Event]) -> Iterator[Event]:
    """Show the prompt's progress on a terminal, and then yield the reply's events."""
    with progress("Reading the conversation", 1) as report:
        while (event := next(events, None)) and event.progress:
            report(event.progress.processed / event.progress.total)
    yield from filter(None, [event])
    yield from events


def _print_reply(stream: Stream, for_reasoning: Console) -> None:
    for event in _after_prompt(stream.events()):
        if event.reasoning:
            for_reasoning.out(event.reasoning.translate(CONTROL_CHARACTERS), end="", style="dim")
        else:
            print(event.text.translate(CONTROL_CHARACTERS), end="", flush=True)


def _stream_reply(llm: LLM, messages: Messages, options: ChatOptions, console: Console) -> Result:
    """Print the reply as it is generated, until it ends or Ctrl-C stops it."""
    with llm.stream(messages, **options) as stream, suppress(KeyboardInterrupt):
        _print_reply(stream, console)
    result = stream.result
    ending = {None: ", stopped", "length": ", cut at the limit"}.get(result.finish_reason, "")
    speed = f"{result.usage.completion_tokens} tokens, {result.timings.tokens_per_second:.0f} a second"
    console.print(f"\n[{speed}{ending}]", style="dim")
    return result
