"""The base class of tool call formats. The package's docstring shows how to add one."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from llamasrv.chat.constraints import ConstraintCompiler, ConstraintFactory
from llamasrv.chat.lark import ANY_TEXT, LarkBuilder, one_of
from llamasrv.chat.layout import AnswerFormat
from llamasrv.chat.parser import ParseCoroutine, Scanner
from llamasrv.chat.prompt.template import Message
from llamasrv.chat.tools.syntax import NAME, CallSyntax, fill, grammar, literal_start, skip
from llamasrv.chat.tools.toolset import NAME_PATTERN, Tool, Toolset

Tools = Mapping[str, Tool]

_NAME_CHARACTERS = re.compile(NAME_PATTERN + "+")


@dataclass(frozen=True)
class ToolFormat(ABC):
    """One syntax for tool calls: its grammar, its parser, and how earlier calls are given to the template.

    This class handles the text around the calls. A subclass handles their arguments.
    """

    name: str
    syntax: CallSyntax
    answer: AnswerFormat = field(default=AnswerFormat(), kw_only=True)
    renders_calls: bool = field(default=True, kw_only=True)
    """Whether the template renders a message's calls. If not, we write them into its content."""

    @abstractmethod
    def arguments_grammar(self, lark: LarkBuilder, tool: Tool) -> str:
        """Return the Lark expression for the arguments of a call of `tool`."""

    @abstractmethod
    def parse_arguments(self, scanner: Scanner, tool: Tool | None) -> ParseCoroutine[None]:
        """Parse what `arguments_grammar` allows, and emit it as JSON."""

    @abstractmethod
    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        """Return `arguments` as the model would write them."""

    @property
    def texts(self) -> list[str]:
        """The texts whose special tokens the parser needs to see."""
        return [*self.syntax.texts, self.answer.header, self.answer.footer]

    @property
    def allows_text_before(self) -> bool:
        """Whether calls may begin after some text, or only at the start."""
        return bool(self.syntax.triggers)

    @property
    def calls_while_reasoning(self) -> bool:
        """Whether the model is known to start a call without ending its reasoning."""
        return False

    def constrain(
        self, compiler: ConstraintCompiler, tools: Toolset, output: ConstraintFactory | None
    ) -> ConstraintFactory:
        """Allow tool calls or, unless a call is required, an answer that `output` allows (any, if None)."""
        after_free_text = self.allows_text_before and not tools.required and output is None

        def write(lark: LarkBuilder) -> str:
            calls = lark.rule(self._calls_grammar(lark, tools))
            if not after_free_text:
                return f"{self.opening_grammar(lark)} {calls}"
            # Without a header the text may be empty, so a trigger covers the opening.
            at_start = [f"{self.opening_grammar(lark)} {calls}"] if self.answer.header else []
            return " | ".join([*at_start, self._text_grammar(lark, calls)])

        key = [(tool.name, tool.schema) for tool in tools.allowed.values()], tools.parallel, after_free_text, self
        calls = compiler.lark(key, write, "tools")
        if after_free_text or tools.required:
            return calls
        prefixes = self.call_prefixes(tools.allowed) if output or self.answer.header else [self.syntax.opening]
        return compiler.either(calls, compiler.after(self.answer.header, output), prefixes)

    def call_prefixes(self, tools: Tools) -> list[str]:
        """Return the starts of a reply that make it a call, and not an answer."""
        opening = self.syntax.opening
        if triggers := [trigger.text for trigger in self.syntax.triggers if opening.startswith(trigger.text)]:
            return triggers
        return [literal_start(opening + name + self.syntax.head.replace(NAME, name)) for name in tools]

    def opening_grammar(self, lark: LarkBuilder) -> str:
        """Return the expression for what precedes the first name in a reply that starts with a call."""
        return grammar(lark, self.syntax.opening)

    def call_grammar(self, lark: LarkBuilder, tool: Tool) -> str:
        """Return the expression for one call of `tool`, from its name to the end of its arguments."""
        return f"{grammar(lark, NAME + self.syntax.head, tool.name)} {self.arguments_grammar(lark, tool)}"

    def parse(self, scanner: Scanner, tools: Tools, is_structured: bool) -> ParseCoroutine[None]:
        """Parse the reply after its reasoning.

        If `is_structured`, a call counts only at the start, since structured output may contain a trigger as text.
        """
        if (yield from scanner.peek(*self.call_prefixes(tools))):
            yield from skip(scanner, self.syntax.opening)
        elif is_structured or not self.allows_text_before:
            yield from self.answer.parse(scanner, is_structured)
        else:
            yield from self._parse_text(scanner)
        while True:
            name = yield from _read_name(scanner, tools)
            scanner.start_call(tools[name].given_name if name in tools else name)
            yield from skip(scanner, self.syntax.head)
            yield from self.parse_arguments(scanner, tools.get(name))
            if self.syntax.separator is None:
                yield from scanner.read_rest(None)
            else:
                yield from skip(scanner, self.syntax.separator)

    def format_history(self, chat: list[Message]) -> list[Message]:
        """Rewrite a chat that has tool calls or results into the form that the template accepts."""
        chat = chat if self.syntax.separator is not None else _one_call_at_a_time(chat)
        return chat if self.renders_calls else list(map(self.calls_as_text, chat))

    def calls_as_text(self, message: Message) -> Message:
        """Return `message` with any calls written into its content."""
        message = dict(message)
        if calls := message.pop("tool_calls", None):
            message["content"] += self.write_calls(calls)
        return message

    def instructions(self, definitions: Sequence[Mapping[str, Any]]) -> str:
        """Return system prompt text that describes the tools, for a template that does not render them."""
        listing = "\n".join(json.dumps(definition["function"], ensure_ascii=False) for definition in definitions)
        example = self.write_calls([{"id": "a1b2c3d4e", "function": {"name": "name", "arguments": {"key": "value"}}}])
        return f"You can call these functions:\n{listing}\n\nWrite calls like this:\n{example}"

    def write_calls(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Return `calls`, which are in OpenAI's form with decoded arguments, as the model would write them."""
        text = ""
        for index, call in enumerate(calls):
            before = (self.syntax.separator or "") if index else self.syntax.opening
            text += fill(before + NAME + self.syntax.head, call["function"]["name"], call["id"], index)
            text += self.write_arguments(call["function"]["arguments"])
        return text + fill(self.syntax.closing, call_id=calls[-1]["id"])

    def _calls_grammar(self, lark: LarkBuilder, tools: Toolset) -> str:
        call = lark.rule(one_of(self.call_grammar(lark, tool) for tool in tools.allowed.values()))
        separator = self.syntax.separator if tools.parallel else None
        more = "" if separator is None else f"({grammar(lark, separator)} {call})*"
        # Generation may end in place of the footer, as after an answer, or of white space.
        closing, footer = self.syntax.closing, self.answer.footer.rstrip()
        closings = dict.fromkeys([closing, closing.rstrip(), closing.rstrip().removesuffix(footer)])
        return f"{call} {more} {lark.rule(' | '.join(grammar(lark, text) for text in closings))}"

    def _text_grammar(self, lark: LarkBuilder, calls: str) -> str:
        """Return the expression for a plain answer, which `calls` may follow."""
        follows: dict[str, list[str]] = {}
        for trigger in self.syntax.triggers:
            follows.setdefault(trigger.text, []).append(f"{grammar(lark, trigger.rest)} {calls}")
        if footer := self.answer.footer:
            start = next(filter(footer.startswith, follows), footer.rstrip())
            rests = dict.fromkeys(text.removeprefix(start) for text in (footer, footer.rstrip()))
            follows.setdefault(start, []).extend(map(lark.with_markers, rests))
        endings = (f"{lark.until(start)} {lark.rule(' | '.join(rests))}" for start, rests in follows.items())
        return f"{lark.with_markers(self.answer.header)} {one_of([lark.terminal(ANY_TEXT), *endings])}"

    def _parse_text(self, scanner: Scanner) -> ParseCoroutine[None]:
        """Parse a plain answer, and then up to the name of a call, if one follows."""
        yield from scanner.consume(self.answer.header)
        rests = {gap + trigger.text: trigger.rest for trigger in self.syntax.triggers for gap in ("\n\n", "\n", "")}
        found = yield from scanner.read_until(
            *rests, *filter(None, [self.answer.footer.rstrip()]), sink=scanner.emit_text
        )
        yield from skip(scanner, rests.get(found, self.syntax.opening))


def _read_name(scanner: Scanner, tools: Tools) -> ParseCoroutine[str]:
    name = yield from scanner.peek_match(_NAME_CHARACTERS)
    if name not in tools:
        # What follows a name may look like more of it, as in Kimi's `name:0`.
        name = max(filter(name.startswith, tools), key=len, default=name)
    if not name:
        yield from scanner.read_rest(None)
    yield from scanner.consume(name)
    return name


def _one_call_at_a_time(chat: list[Message]) -> list[Message]:
    """Give each call its own message, followed by its result.

    Templates without parallel calls reject or drop all but the first call of a message.
    """
    groups: list[list[Message]] = []
    unanswered: dict[str, list[Message]] = {}
    for message in chat:
        if message["role"] == "tool" and message["tool_call_id"] in unanswered:
            unanswered.pop(message["tool_call_id"]).append(message)
        elif "tool_calls" not in message:
            groups.append([message])
        for index, call in enumerate(message.get("tool_calls", ())):
            # The message's text stays with its first call.
            base = message if index == 0 else {"role": "assistant", "content": ""}
            groups.append([{**base, "tool_calls": [call]}])
            unanswered[call["id"]] = groups[-1]
    return [message for group in groups for message in group]
