"""One model's way of chatting: messages become a prompt, a constraint and a parser for the reply."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from llamasrv import native
from llamasrv.chat.constraints import Compiler, Maker
from llamasrv.chat.images import ImagePart, Images
from llamasrv.chat.messages import add_instructions, fit_system, read_messages
from llamasrv.chat.options import ChatOptions, Output
from llamasrv.chat.parser import Parser, Reading, Scanner
from llamasrv.chat.reasoning import HARMONY, Thinking, find_thinking, read_reasoning
from llamasrv.chat.template import Message, Template
from llamasrv.chat.tokenizer import PromptTokenizer
from llamasrv.chat.tools import ToolFormat, Toolset, find_tool_format, shows_tools
from llamasrv.engine.constraint import Constraint
from llamasrv.engine.grammars.combine import Free, Then
from llamasrv.errors import RequestError

Screen = Callable[[str, Callable[[str], list[int]]], None]


@dataclass(frozen=True)
class Turn:
    """All that is needed to generate and read the assistant's next turn.

    Each call of `constraint` or `parser` gives a fresh one, for one reply. The parser needs the text of the `visible`
    control tokens, and of no others.
    """

    tokens: list[int]
    constraint: Callable[[], Constraint] | None
    visible: frozenset[int]
    parser: Callable[[], Parser]
    images: list[tuple[int, ImagePart]]
    """Each with the number of `tokens` that come before it."""


class ChatFormat:
    """A vocabulary and a chat template. Threads may share one. It works out what it needs on first use."""

    def __init__(self, vocab: native.Vocab, template: str | None) -> None:
        self._vocab = vocab
        bos, eos = ("" if token is None else vocab.text(token) for token in (vocab.bos, vocab.eos))
        self._template = Template(template, bos, eos)
        self._compiler_lock = threading.Lock()
        self._built_compiler: Compiler | None = None

    def warm(self) -> None:
        """Do now what the first requests would otherwise wait for."""
        _ = self._template.takes_system, self._thinking
        # The request that needs what failed here will raise the error again.
        with suppress(RequestError):
            _ = self._compiler

    def prepare(
        self, messages: Sequence[Mapping[str, Any]], options: ChatOptions, screen: Screen | None = None
    ) -> Turn:
        """Check, render and tokenize OpenAI-shaped `messages`, and compile the reply's constraint.

        `screen` gets the rendered prompt and the function that tokenizes it, and may raise to refuse it.
        """
        tools = Toolset.read(options)
        variables, budget = read_reasoning(options, self._thinking)
        if not isinstance(extra := options.chat_template_kwargs or {}, Mapping):
            raise RequestError("chat_template_kwargs must be an object", "chat_template_kwargs")
        images = Images()
        prompt = self._render(read_messages(messages, images), tools, {**variables, **extra})
        if screen:
            screen(prompt, self._tokenizer.encode)
        thinking = None if self._thinking is None or self._thinking.is_closed(prompt) else self._thinking
        is_open = thinking is not None and thinking.is_open(prompt)
        constraint = self._constrain_answer(tools, options.output)
        if thinking and (constraint or budget is not None):
            constraint = thinking.before(constraint, self._compiler, is_open, budget)
        calls = self._tool_format if tools or thinking is HARMONY else None
        markers = (calls.markers if calls else ()) + ((thinking.start, thinking.end) if thinking else ())
        visible = frozenset(part for part in self._tokenizer.split("".join(markers)) if isinstance(part, int))
        reader = partial(_read, thinking, is_open, calls, tools, options.output is not None)
        parser = partial(Parser, reader) if thinking or calls else Parser
        opening, rest = images.split(prompt)
        tokens, placed = self._tokenizer.encode(opening), []
        for image, text in rest:
            placed.append((len(tokens), image))
            tokens += self._tokenizer.encode_fragment(text)
        return Turn(tokens, constraint, visible, parser, placed)

    def constrain(self, output: Output) -> Callable[[], Constraint]:
        """The constraint for a plain completion, which needs no template."""
        return self._compiler.output(output)

    def _render(self, chat: list[Message], tools: Toolset | None, variables: Mapping[str, Any]) -> str:
        if self._thinking and self._template.splits_at(self._thinking.end):
            chat = list(map(self._thinking.lift, chat))
        definitions = [tool.definition for tool in tools.offered] if tools else []
        shield = self._tokenizer.shield
        chat, definitions = shield(chat, "messages"), shield(definitions, "tools")
        # What follows adds our own text, whose markers are meant as such.
        if any(message["role"] == "tool" or "tool_calls" in message for message in chat):
            chat = self._tool_format.history(chat)
        if definitions and not self._shows_tools:
            chat, definitions = add_instructions(chat, self._tool_format.instructions(definitions)), []
        variables = shield(variables, "chat_template_kwargs")
        return self._template.render(fit_system(chat, self._template), definitions, variables)

    def _constrain_answer(self, tools: Toolset | None, output: Output | None) -> Maker | None:
        text = self._compiler.output(output) if output is not None else None
        if self._thinking and self._thinking.answer and (text or tools):
            text = self._after(self._thinking.answer, text)
        return self._tool_format.constrain(self._compiler, tools, text) if tools else text

    def _after(self, header: str, text: Maker | None) -> Maker:
        first = self._compiler.lark(header, lambda lark: lark.marked(header), "reasoning")
        return lambda: Then(first(), (text or Free)())

    @cached_property
    def _tokenizer(self) -> PromptTokenizer:
        return PromptTokenizer(self._vocab, self._template.source)

    @cached_property
    def _thinking(self) -> Thinking | None:
        return find_thinking(self._template)

    @cached_property
    def _tool_format(self) -> ToolFormat:
        return find_tool_format(self._template)

    @cached_property
    def _shows_tools(self) -> bool:
        return shows_tools(self._template, self._tool_format)

    @property
    def _compiler(self) -> Compiler:
        # The one thing too costly to build twice when requests race for it.
        if self._built_compiler is None:
            with self._compiler_lock:
                self._built_compiler = self._built_compiler or Compiler(self._vocab, self._tokenizer)
        return self._built_compiler


def _read(
    thinking: Thinking | None,
    is_open: bool,
    calls: ToolFormat | None,
    tools: Toolset | None,
    is_structured: bool,
    scanner: Scanner,
) -> Reading[None]:
    if thinking:
        yield from thinking.read(scanner, is_open)
    if calls:
        yield from calls.read(scanner, tools.callable if tools else {}, is_structured)
    else:
        yield from scanner.rest(scanner.text)
