"""Finds how a template lays out the assistant's reply, by rendering probe messages."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llamasrv.chat.markup import TAG, common_start
from llamasrv.chat.parser import ParseCoroutine, Scanner
from llamasrv.chat.prompt.template import Message, Template
from llamasrv.chat.reasoning import ReasoningFormat

ANSWER = "probe-answer"
_QUESTION = "probe-question"


@dataclass(frozen=True)
class AnswerFormat:
    """The text that a model writes around a plain answer. Most write none."""

    header: str = ""
    footer: str = ""

    def parse(self, scanner: Scanner, is_structured: bool) -> ParseCoroutine[None]:
        """Parse an answer, to the end of the reply. A structured one has no footer, but may quote it."""
        yield from scanner.consume(self.header)
        if self.footer and not is_structured:
            yield from scanner.read_until(self.footer.rstrip(), sink=scanner.emit_text)
            yield from scanner.read_rest(None)
        yield from scanner.read_rest(scanner.emit_text)


class ReplyProbe:
    """Renders assistant messages, and returns only the part that a model would generate after its reasoning.

    `end_markers` are the texts of the tokens that end generation.
    """

    def __init__(self, template: Template, reasoning: ReasoningFormat | None, end_markers: Collection[str]) -> None:
        self._template = template
        self._reasoning = reasoning
        self._end_markers = end_markers

    @cached_property
    def answer(self) -> AnswerFormat:
        header, found, footer = self.reply({"content": ANSWER}).partition(ANSWER)
        if not found:
            return AnswerFormat()
        # A footer ends the answer, so it must not be text that an answer may have, such as "###".
        footer = footer.lstrip()
        return AnswerFormat(header if header.strip() else "", footer if TAG.match(footer) else "")

    def reply(self, message: Message, tools: Sequence[Mapping[str, Any]] = ()) -> str:
        """Return the text of an assistant `message`, or "" if the template refuses it."""
        text = self._turn(message, tools)
        # White space before a tag belongs to the text before it.
        text = text.lstrip() if text.lstrip().startswith(("<", "[")) else text
        ends = [text.index(marker) for marker in self._end_markers if marker and marker in text]
        return text[: min(ends, default=None)]

    def _turn(self, message: Message, tools: Sequence[Mapping[str, Any]]) -> str:
        question = {"role": "user", "content": _QUESTION}
        prompt = self._template.probe([question], tools).rpartition(_QUESTION)[2]
        chat = [question, {"role": "assistant", **message}]
        text = self._template.probe(chat, tools, add_generation_prompt=False).rpartition(_QUESTION)[2]
        if not (reasoning := self._reasoning):
            return text.removeprefix(common_start(prompt, text))
        # The generation prompt may open or close a reasoning block, and the message may have an empty one.
        if reasoning.is_closed(prompt):
            prompt = prompt.rstrip().removesuffix(reasoning.end)
        prompt = prompt.rstrip(" \n").removesuffix(reasoning.start.strip())
        text = text.removeprefix(common_start(prompt, text)).lstrip("\n")
        text = text.removeprefix(reasoning.start.strip()).lstrip("\n")
        if text.startswith(reasoning.end):
            text = text.removeprefix(reasoning.end).removeprefix(reasoning.suffix)
        return text.lstrip("\n")
