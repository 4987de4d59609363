"""Renders a prompt that ends inside the last assistant message, for the model to continue (assistant prefill)."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from typing import Literal, NoReturn, Protocol

from llamasrv.chat.options import PromptOptions
from llamasrv.chat.prompt.template import Message
from llamasrv.chat.reasoning import ReasoningFormat
from llamasrv.errors import RequestError


class Render(Protocol):
    """Escapes messages and renders them with the request's tools and template variables."""

    def __call__(self, chat: list[Message], *, add_generation_prompt: bool = True) -> str: ...


def render_prompt(
    chat: list[Message],
    options: PromptOptions,
    reasoning: ReasoningFormat | None,
    answer_header: str,
    render: Render,
    escape: Callable[[str], str],
) -> tuple[str, Literal["reasoning", "answer"] | None]:
    """Render `chat` for a new assistant message or, under `continue_final_message`, for the rest of the last one.

    Returns the prompt, and the part of the assistant's message that it ends inside, if any.
    The message's trailing whitespace stays, even if the template trims, so that it and the reply join up exactly.
    """
    if not options.continue_final_message:
        return render(chat), None
    *history, final = chat
    if final["role"] != "assistant" or not history:
        _refuse("needs a conversation that ends with an assistant message, after at least one other")
    if "tool_calls" in final:
        _refuse("cannot continue a message that has tool calls. Send their results instead")
    thought, answer = _read_final(final, reasoning)
    if answer is None:
        if reasoning is None or thought is None:
            return render(history), None
        return _open_block(render(history), reasoning) + escape(thought), "reasoning"
    if options.output is not None or options.tool_choice not in ("auto", "none"):
        demand = "structured output" if options.output is not None else "a required tool call"
        _refuse(f"cannot continue an answer under {demand}, which starts at its first character. Leave out one of them")
    message = {**final, "content": answer} | ({"reasoning_content": thought} if thought else {})
    prompt = _render_unfinished(history, message, render)
    if reasoning and thought is not None and not (thought.strip() and escape(thought.strip()) in prompt):
        # The template leaves reasoning out of the history, but this message's is still in use. Even an empty block
        # counts, as it is the usual way to skip reasoning.
        closing = reasoning.newline + reasoning.end + reasoning.suffix + answer_header
        prompt = _open_block(render(history), reasoning) + escape(thought.rstrip("\n")) + closing + escape(answer)
    return prompt, "answer"


def _read_final(message: Message, reasoning: ReasoningFormat | None) -> tuple[str | None, str | None]:
    """Return the message's reasoning and its answer, each None if it has not begun.

    The reasoning may be in its own field, or at the start of the content between the model's markers.
    """
    content, thought = message["content"], message.get("reasoning_content")
    if reasoning is None or thought is not None or not content.lstrip().startswith(start := reasoning.start.strip()):
        return thought, content or None
    thought, end, answer = content.lstrip().removeprefix(start).lstrip("\n").partition(reasoning.end)
    return thought, answer.lstrip("\n") if end else None


def _open_block(prompt: str, reasoning: ReasoningFormat) -> str:
    """Return the generation prompt, changed if need be to end at the start of a reasoning block."""
    if reasoning.is_open(prompt):
        return prompt
    if reasoning.is_closed(prompt):
        prompt = prompt.rpartition(reasoning.end)[0].rstrip().removesuffix(reasoning.start.strip())
    return prompt + reasoning.start + ("" if reasoning.start.endswith("\n") else reasoning.newline)


def _render_unfinished(history: list[Message], message: Message, render: Render) -> str:
    """Render the conversation, and cut off what the template writes after the content of `message`."""
    # No template changes digits, and no message can forge these.
    mark = str(10**30 + secrets.randbelow(10**30))
    rendered = render([*history, {**message, "content": message["content"] + mark}], add_generation_prompt=False)
    prompt, found, _ = rendered.partition(mark)
    if not found:
        _refuse("cannot be used with this chat template, which leaves the last assistant message out of the prompt")
    return prompt


def _refuse(problem: str) -> NoReturn:
    raise RequestError(f"continue_final_message {problem}", "continue_final_message")
