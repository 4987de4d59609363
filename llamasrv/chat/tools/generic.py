"""Tools for a template that knows none, or none in a format that we can read: all of it goes in ordinary messages."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from llamasrv.chat.lark import Lark, quote
from llamasrv.chat.parser import Reading, Scanner
from llamasrv.chat.template import Message
from llamasrv.chat.tools.base import ToolFormat, Tools, json_arguments
from llamasrv.chat.tools.json_calls import read_named_object
from llamasrv.chat.tools.toolset import Tool

# Small changes of wording decide whether a small model calls a tool for everything, or repeats a call for ever.
# tests/chat/test_round_trip.py checks these on SmolLM2-1.7B-Instruct.
_INSTRUCTIONS = """\
You have access to the following tools:
<tools>{tools}</tools>

If one of the tools fits the request, call it like this:
<tool_call>[{{"name": "function_name", "arguments": {{"parameter": "value"}}}}]</tool_call>
If none of them fits, do not call any: answer the question yourself, as you would without tools."""

_RESULT = "The function {name} returned:\n{content}"
_AFTER_RESULTS = "The call is done, so do not repeat it. If this is enough, tell me the answer in a plain sentence."


class Generic(ToolFormat):
    """`<tool_call>[{"name": "f", "arguments": {...}}, ...]</tool_call>`, which SmolLM2 was trained on."""

    samples = ()
    markers = ("<tool_call>", "</tool_call>")
    trigger = "<tool_call>"
    separator = ", "
    closing = "]</tool_call>"

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        head = f'{{"name": "{tool.name}", "arguments": '
        return f'{quote(head)} {json_arguments(lark, tool)} "}}"'

    def calls_grammar(self, lark: Lark, call: str, parallel: bool) -> str:
        return f'"[" {super().calls_grammar(lark, call, parallel)}'

    def read_call(self, scanner: Scanner, tools: Tools) -> Reading[None]:
        yield from scanner.until('"name": "')
        yield from read_named_object(scanner)

    def instructions(self, definitions: Sequence[Mapping[str, Any]]) -> str:
        return _INSTRUCTIONS.format(tools=json.dumps(definitions, ensure_ascii=False))

    def history(self, chat: list[Message]) -> list[Message]:
        plain: list[Message] = []
        # Results join the user's messages beside them, since many templates insist that roles alternate.
        for _, group in groupby(chat, lambda message: message["role"] in ("user", "tool")):
            messages = list(group)
            has_results = any(message["role"] == "tool" for message in messages)
            plain += [_results_as_text(messages)] if has_results else map(_calls_as_text, messages)
        return plain


def _calls_as_text(message: Message) -> Message:
    message = dict(message)
    if calls := message.pop("tool_calls", None):
        listing = json.dumps([call["function"] for call in calls], ensure_ascii=False)
        message["content"] += f"<tool_call>{listing}</tool_call>"
    return message


def _results_as_text(messages: list[Message]) -> Message:
    parts = [
        _RESULT.format(name=message.get("name", "that you called"), content=message["content"])
        if message["role"] == "tool"
        else message["content"]
        for message in messages
    ]
    if messages[-1]["role"] == "tool":
        parts.append(_AFTER_RESULTS)
    return {"role": "user", "content": "\n\n".join(parts)}
