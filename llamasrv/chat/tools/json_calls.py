"""The formats that write a name and then the arguments as JSON."""

from __future__ import annotations

import hashlib

from llamasrv.chat.lark import Lark, quote
from llamasrv.chat.parser import Reading, Scanner
from llamasrv.chat.template import Message
from llamasrv.chat.tools.base import ToolFormat, Tools, json_arguments
from llamasrv.chat.tools.toolset import Tool


def read_named_object(scanner: Scanner) -> Reading[None]:
    """Read `name", "arguments": {...}`, the rest of a call that is one JSON object."""
    name, _ = yield from scanner.collect('"')
    scanner.call(name)
    yield from scanner.until(":")
    yield from scanner.json_object(scanner.arguments)


class Hermes(ToolFormat):
    """Hermes 2 and 3, Qwen2.5, Qwen3, Granite 4: `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`."""

    samples = ('<tool_call>\n{"name": "probe", "arguments": {"a": 1}',)
    markers = ("<tool_call>", "</tool_call>")
    trigger = "<tool_call>"
    separator = "\n<tool_call>"

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        head, tail = f'\n{{"name": "{tool.name}", "arguments": ', "}\n</tool_call>"
        return f"{quote(head)} {json_arguments(lark, tool)} {lark.marked(tail)}"

    def read_call(self, scanner: Scanner, tools: Tools) -> Reading[None]:
        yield from scanner.until('"name": "')
        yield from read_named_object(scanner)


class Llama(ToolFormat):
    """Llama 3.1 to 3.3: the whole reply is `{"name": "f", "parameters": {...}}`."""

    samples = ('<|end_header_id|>\n\n{"name": "probe", "parameters": {"a": 1}',)
    markers = ()
    trigger = '{"name": "'
    separator = None
    follows_text = False

    def opening_grammar(self, lark: Lark) -> str:
        # The model may announce a call with this control token, which has no text.
        tag = lark.marked("<|python_tag|>")
        return (f"{tag}? " if tag.startswith("<") else "") + quote(self.trigger)

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        head = f'{tool.name}", "parameters": '
        return f'{quote(head)} {json_arguments(lark, tool)} "}}"'

    def read_call(self, scanner: Scanner, tools: Tools) -> Reading[None]:
        if (yield from scanner.sees(*(f'{name}"' for name in tools))):
            yield from read_named_object(scanner)
        else:
            scanner.text(self.trigger)
            yield from scanner.rest(scanner.text)


class Mistral(ToolFormat):
    """Mistral Small 3.2, Devstral, Ministral 3: `[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{...}`, the id optional."""

    samples = ("[TOOL_CALLS]probe[CALL_ID]", "[TOOL_CALLS]probe[ARGS]")
    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    trigger = "[TOOL_CALLS]"
    separator = "[TOOL_CALLS]"

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        with_id = f"{lark.marked(tool.name + '[CALL_ID]')} /[a-zA-Z0-9]{{9}}/ {lark.marked('[ARGS]')}"
        return f"({with_id} | {lark.marked(tool.name + '[ARGS]')}) {json_arguments(lark, tool)}"

    def read_call(self, scanner: Scanner, tools: Tools) -> Reading[None]:
        name, marker = yield from scanner.collect("[CALL_ID]", "[ARGS]")
        scanner.call(name)
        if marker == "[CALL_ID]":
            yield from scanner.until("[ARGS]")
        yield from scanner.json_object(scanner.arguments)

    def history(self, chat: list[Message]) -> list[Message]:
        chat = [dict(message) for message in chat]
        for message in chat:
            if "tool_calls" in message:
                message["tool_calls"] = [{**call, "id": _nine_characters(call["id"])} for call in message["tool_calls"]]
            if "tool_call_id" in message:
                message["tool_call_id"] = _nine_characters(message["tool_call_id"])
        return chat


def _nine_characters(call_id: str) -> str:
    """The only kind of id that Mistral's templates take."""
    if len(call_id) == 9 and call_id.isascii() and call_id.isalnum():
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]


class DeepSeek(ToolFormat):
    """DeepSeek V3.1: a block of calls, each a name, a separator and JSON."""

    samples = ("<｜tool▁call▁begin｜>probe<｜tool▁sep｜>{",)
    markers = ("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>")
    trigger = "<｜tool▁calls▁begin｜>"
    separator = ""
    closing = "<｜tool▁calls▁end｜>"
    example = f"{trigger}<｜tool▁call▁begin｜>function_name<｜tool▁sep｜>{{JSON arguments}}<｜tool▁call▁end｜>{closing}"

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        head = lark.marked(f"<｜tool▁call▁begin｜>{tool.name}<｜tool▁sep｜>")
        return f"{head} {json_arguments(lark, tool)} {lark.marked('<｜tool▁call▁end｜>')}"

    def read_call(self, scanner: Scanner, tools: Tools) -> Reading[None]:
        yield from scanner.until("<｜tool▁call▁begin｜>")
        name, _ = yield from scanner.collect("<｜tool▁sep｜>")
        scanner.call(name)
        yield from scanner.json_object(scanner.arguments)
