"""What all formats of tool calls share."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from llamasrv.chat.constraints import Compiler, Maker
from llamasrv.chat.lark import ANY_TEXT, Lark, one_of
from llamasrv.chat.parser import Reading, Scanner
from llamasrv.chat.template import Message
from llamasrv.chat.tools.toolset import Tool, Toolset
from llamasrv.engine.grammars.schema import json_rule

Tools = Mapping[str, Tool]


class ToolFormat(ABC):
    """Markers, a grammar and a reader. Calls are `trigger call (separator call)* closing`, and end the reply."""

    samples: ClassVar[tuple[str, ...]]
    """How a template of this format renders the start of the call `probe(a=1)`."""
    markers: ClassVar[tuple[str, ...]]
    """Those that the reader looks for."""
    trigger: ClassVar[str]
    separator: ClassVar[str | None]
    """None if a reply makes one call at most."""
    closing: ClassVar[str] = ""
    example: ClassVar[str] = ""
    """A call to show the model, for formats whose templates have no place for tools."""
    follows_text: ClassVar[bool] = True
    """Whether calls may begin after some text, or only at the start."""

    @abstractmethod
    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        """One call of `tool`."""

    @abstractmethod
    def read_call(self, scanner: Scanner, tools: Tools) -> Reading[None]:
        """Read what `call_grammar` allows."""

    def constrain(self, compiler: Compiler, tools: Toolset, text: Maker | None) -> Maker:
        """Calls, or unless they are required an answer that `text` allows."""
        among_text = self.follows_text and not tools.required and text is None

        def write(lark: Lark) -> str:
            call = lark.rule(one_of(self.call_grammar(lark, tool) for tool in tools.callable.values()))
            calls = self.calls_grammar(lark, call, tools.parallel)
            if among_text:
                return f"{lark.terminal(ANY_TEXT)} | {lark.until(self.trigger)} {calls}"
            return f"{self.opening_grammar(lark)} {calls}"

        key = [(tool.name, tool.schema) for tool in tools.callable.values()], tools.parallel, among_text
        calls = compiler.lark(key, write, "tools")
        return calls if among_text or tools.required else compiler.either(calls, text, self.trigger)

    def opening_grammar(self, lark: Lark) -> str:
        """What opens a reply that starts with a call."""
        return lark.marked(self.trigger)

    def calls_grammar(self, lark: Lark, call: str, parallel: bool) -> str:
        """What follows the trigger."""
        more = f"({lark.marked(self.separator)} {call})*" if parallel and self.separator is not None else ""
        return f"{call} {more} {lark.marked(self.closing)}"

    def read(self, scanner: Scanner, tools: Tools, is_structured: bool) -> Reading[None]:
        """Read the reply after its thinking. An answer that `is_structured` may hold the trigger as text."""
        if self.follows_text and not is_structured:
            yield from scanner.until("\n\n" + self.trigger, "\n" + self.trigger, self.trigger, sink=scanner.text)
        elif not (yield from scanner.takes(self.trigger)):
            yield from scanner.rest(scanner.text)
        yield from self.read_call(scanner, tools)
        while self.separator is not None:
            if self.separator:
                yield from scanner.until(self.separator.strip())
            yield from self.read_call(scanner, tools)
        yield from scanner.rest(None)

    def history(self, chat: list[Message]) -> list[Message]:
        """A chat that has calls or results, in the form that the template takes."""
        return chat if self.separator is not None else _one_call_at_a_time(chat)

    def instructions(self, definitions: Sequence[Mapping[str, Any]]) -> str:
        """What to tell the model of its tools, if the template has no place for them."""
        listing = "\n".join(json.dumps(definition["function"], ensure_ascii=False) for definition in definitions)
        how = f"\n\nWrite calls like this:\n{self.example}" if self.example else ""
        return f"You can call these functions:\n{listing}{how}"


def json_arguments(lark: Lark, tool: Tool) -> str:
    """Arguments as JSON, which models have learnt with or without a space after commas and colons."""
    return lark.rule(json_rule(tool.arguments(), spaced=True))


def _one_call_at_a_time(chat: list[Message]) -> list[Message]:
    """Follow each call with its result: such a template refuses, or drops, all but the first call of a message."""
    turns: list[list[Message]] = []
    unanswered: dict[str, list[Message]] = {}
    for message in chat:
        if message["role"] == "tool" and message["tool_call_id"] in unanswered:
            unanswered.pop(message["tool_call_id"]).append(message)
        elif "tool_calls" not in message:
            turns.append([message])
        for index, call in enumerate(message.get("tool_calls", ())):
            turns.append([{**(message if index == 0 else {"role": "assistant", "content": ""}), "tool_calls": [call]}])
            unanswered[call["id"]] = turns[-1]
    return [message for turn in turns for message in turn]
