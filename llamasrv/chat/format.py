"""A model's chat format: turns messages into a prompt, plus a constraint and a parser for the reply."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from llamasrv import native
from llamasrv.chat.constraints import ConstraintCompiler, ConstraintFactory
from llamasrv.chat.layout import AnswerFormat, ReplyProbe
from llamasrv.chat.options import Output, PromptOptions, Regex
from llamasrv.chat.parser import Parser
from llamasrv.chat.prompt.effort import EffortLevels
from llamasrv.chat.prompt.images import ImageCheck, ImagePart, ImagePlaceholders
from llamasrv.chat.prompt.messages import normalize_messages
from llamasrv.chat.prompt.prefill import render_prompt
from llamasrv.chat.prompt.renderer import Renderer
from llamasrv.chat.prompt.template import Template
from llamasrv.chat.prompt.tokenizer import PromptTokenizer
from llamasrv.chat.reasoning import HARMONY, ReasoningFormat, find_reasoning_format
from llamasrv.chat.reply import ReplyFormat
from llamasrv.chat.tools import NAMED_FORMATS, ToolFormat, Toolset, find_tool_format
from llamasrv.constraints.base import Constraint
from llamasrv.constraints.text_matcher import TextMatcher
from llamasrv.errors import RequestError

PromptCheck = Callable[[str, Callable[[str], list[int]]], None]
"""Checks a rendered prompt, given the function that tokenizes it, and raises to reject it."""


@dataclass(frozen=True)
class ChatPrompt:
    """Everything needed to generate and parse the assistant's next message.

    `constraint` and `parser` are factories: call each once per sequence. `visible` holds the control tokens whose text
    the parser needs; the detokenizer must drop all others.
    """

    tokens: list[int]
    constraint: Callable[[], Constraint] | None
    visible: frozenset[int]
    parser: Callable[[], Parser]
    images: list[tuple[int, ImagePart]]
    """Each image, with its position in `tokens`."""


class ChatFormat:
    """A vocabulary and its chat template. Thread-safe; its parts are built on first use.

    `tool_template`, if given, replaces `template` in requests that offer tools. `tool_format`, if given, names the
    syntax of tool calls, in place of the one that is detected.
    """

    def __init__(
        self,
        vocab: native.Vocab,
        template: str | None,
        tool_template: str | None = None,
        tool_format: str | None = None,
    ) -> None:
        if tool_format is not None and tool_format not in NAMED_FORMATS:
            raise RequestError(f"tool_format must be one of {', '.join(NAMED_FORMATS)}", "tool_format")
        self._chosen_tool_format = tool_format
        self._for_tools = ChatFormat(vocab, tool_template, tool_format=tool_format) if tool_template else None
        self._vocab = vocab
        bos, eos = ("" if token is None else vocab.text(token) for token in (vocab.bos, vocab.eos))
        self._template = Template(template, bos, eos)
        self._compiler_lock = threading.Lock()
        self._built_compiler: ConstraintCompiler | None = None

    def thinks(self, *, with_tools: bool = False) -> bool:
        """Return whether the template has reasoning."""
        return self._for_tools.thinks() if with_tools and self._for_tools else self._reasoning is not None

    def describe_tools(self) -> str:
        """Return the name of the tool call format, and a call in it."""
        if self._for_tools:
            return self._for_tools.describe_tools()
        call = self._tool_format.write_calls([{"id": "ID", "function": {"name": "NAME", "arguments": {}}}])
        return f"{self._tool_format.name}: {' '.join(call.split())}"

    def warm(self) -> None:
        """Build the lazy parts now, so that the first requests do not wait for them."""
        _ = self._template.supports_system, self._answer, self._tool_format
        # The request that needs what failed here will raise the error again.
        with suppress(RequestError):
            _ = self._compiler
        if self._for_tools:
            self._for_tools.warm()

    def prepare(
        self,
        messages: Sequence[Mapping[str, Any]],
        options: PromptOptions,
        check_prompt: PromptCheck | None = None,
        check_image: ImageCheck | None = None,
    ) -> ChatPrompt:
        """Validate, render and tokenize OpenAI-style `messages`, and compile the reply's constraint.

        `check_prompt` is called before the prompt is tokenized, and may raise to reject it.
        """
        if self._for_tools and options.tools:
            return self._for_tools.prepare(messages, options, check_prompt, check_image)
        tools = Toolset.from_options(options)
        variables, budget = self._efforts.resolve(options)
        images = ImagePlaceholders(check_image)
        prompt, ends_in = render_prompt(
            normalize_messages(messages, images),
            options,
            self._reasoning,
            self._answer.header,
            partial(self._renderer.render, tools=tools, variables=variables),
            partial(self._tokenizer.escape, param="messages"),
        )
        if check_prompt:
            check_prompt(prompt, self._tokenizer.encode)
        reasoning = self._reasoning
        if reasoning is not None and (ends_in == "answer" or reasoning.is_closed(prompt)):
            reasoning = None  # The reasoning is over, or the template has turned it off for this reply.
        is_open = reasoning is not None and (ends_in == "reasoning" or reasoning.is_open(prompt))
        if tools and ends_in == "answer" and not self._tool_format.allows_text_before:
            tools = None  # It is too late for a call.
        # A continued answer has its header in the prompt.
        answer = replace(self._answer, header="") if ends_in == "answer" else self._answer
        allowed = tools.allowed if tools else {}
        constraint = self._constrain_answer(tools, options.output, answer)
        call_token = self._call_token() if allowed else None
        if reasoning and (constraint or budget is not None):
            constraint = reasoning.constrain(constraint, self._compiler, is_open, budget, call_token)
        reply = ReplyFormat(
            reasoning=reasoning,
            starts_in_reasoning=is_open,
            answer=answer,
            is_structured=options.output is not None,
            # Harmony puts even a plain answer on a channel, which its tool format parses.
            tool_format=replace(self._tool_format, answer=answer) if allowed or reasoning is HARMONY else None,
            tools=allowed,
            calls_while_reasoning=call_token is not None,
        )
        parts = (part for text in reply.texts for part in self._tokenizer.split(text))
        visible = frozenset(part for part in parts if isinstance(part, int))
        tokens, positions = self._tokenize(prompt, images)
        return ChatPrompt(tokens, constraint, visible, reply.parser, positions)

    def encode_continuation(self, text: str, *, starts_text: bool = False) -> list[int]:
        """Tokenize a user's text that follows other tokens. Markers in it stay text."""
        return self._tokenizer.encode_text(text, continues=not starts_text)

    def constrain(self, output: Output) -> Callable[[], Constraint]:
        """Compile the constraint for a plain completion, which needs no template."""
        return self._compiler.output(output)

    def text_matcher(self, output: Regex) -> Callable[[], TextMatcher]:
        """Compile the check of whether a reply that is cut at a stop string still matches `output`."""
        return self._compiler.text_matcher(output)

    def _tokenize(self, prompt: str, images: ImagePlaceholders) -> tuple[list[int], list[tuple[int, ImagePart]]]:
        """Return the tokens of the prompt's text, and the position of each image among them."""
        first_text, rest = images.split(prompt)
        tokens, positions = self._tokenizer.encode(first_text), []
        for image, text in rest:
            positions.append((len(tokens), image))
            tokens += self._tokenizer.encode_fragment(text)
        return tokens, positions

    def _constrain_answer(
        self, tools: Toolset | None, output: Output | None, answer: AnswerFormat
    ) -> ConstraintFactory | None:
        """Return the constraint for what follows the reasoning, or None if that is free text."""
        text = self._compiler.output(output) if output is not None else None
        if tools and tools.allowed:
            return replace(self._tool_format, answer=answer).constrain(self._compiler, tools, text)
        if tools and not text:
            # Under tool_choice "none" the model still sees the tools, so it must be kept from calling them.
            prefixes = self._tool_format.call_prefixes({tool.name: tool for tool in tools.offered})
            triggers = [trigger.text for trigger in self._tool_format.syntax.triggers]
            text = self._compiler.text_without(prefixes + triggers)
        return self._compiler.after(answer.header, text) if text else None

    def _call_token(self) -> int | None:
        """Return the special token with which the model may start a call while it reasons, if there is one."""
        if not self._tool_format.calls_while_reasoning:
            return None
        return self._tokenizer.markers.get(self._tool_format.syntax.triggers[0].text)

    @cached_property
    def _tokenizer(self) -> PromptTokenizer:
        return PromptTokenizer(self._vocab, self._template.source)

    @cached_property
    def _reasoning(self) -> ReasoningFormat | None:
        return find_reasoning_format(self._template)

    @cached_property
    def _probe(self) -> ReplyProbe:
        return ReplyProbe(self._template, self._reasoning, [self._vocab.text(token) for token in self._vocab.eog])

    @cached_property
    def _answer(self) -> AnswerFormat:
        return self._tool_format.answer if self._reasoning is HARMONY else self._probe.answer

    @cached_property
    def _tool_format(self) -> ToolFormat:
        return find_tool_format(self._template, self._probe, self._chosen_tool_format)

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self._template, self._tokenizer, self._reasoning, self._tool_format)

    @cached_property
    def _efforts(self) -> EffortLevels:
        return EffortLevels(self._template, self._reasoning)

    @property
    def _compiler(self) -> ConstraintCompiler:
        # Unlike the cached properties, the compiler is too costly to build twice when requests race, so it is locked.
        if self._built_compiler is None:
            with self._compiler_lock:
                self._built_compiler = self._built_compiler or ConstraintCompiler(self._vocab, self._tokenizer)
        return self._built_compiler
