"""The fallback for templates with no known tool format: tools, calls and results go in ordinary messages."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from llamasrv.chat.prompt.template import Message
from llamasrv.chat.tools.json_calls import JsonCalls
from llamasrv.chat.tools.syntax import json_objects

# Small changes of wording decide whether a small model calls a tool for everything, or repeats a call for ever.
# tests/chat/test_round_trip.py checks these on SmolLM2-1.7B-Instruct.
_INSTRUCTIONS = """\
You have access to the following tools:
<tools>{tools}</tools>

If one of the tools fits the request, call it like this:
<tool_call>[{{"name": "function_name", "arguments": {{"parameter": "value"}}}}]</tool_call>
If none of them fits, do not call any: answer the question yourself, as you would without tools."""

_RESULT = "The function {name} returned:\n{content}"
_AFTER_RESULTS = (
    "The call is done, so do not repeat it. If you need another tool, call it. "
    "If this is enough, tell me the answer in a plain sentence."
)


class Generic(JsonCalls):
    """`<tool_call>[{"name": "f", "arguments": {...}}, ...]</tool_call>`, which SmolLM2 was trained on."""

    def instructions(self, definitions: Sequence[Mapping[str, Any]]) -> str:
        return _INSTRUCTIONS.format(tools=json.dumps(definitions, ensure_ascii=False))

    def format_history(self, chat: list[Message]) -> list[Message]:
        return results_as_text(list(map(self.calls_as_text, chat)))


GENERIC = Generic("generic", json_objects("<tool_call>", "[", ", ", "]</tool_call>"))


def result_as_text(message: Message) -> str:
    """Return a tool's result as the user would report it."""
    return _RESULT.format(name=message.get("name", "that you called"), content=message["content"])


def results_as_text(chat: list[Message]) -> list[Message]:
    """Join results to the user's messages beside them, since many templates insist that roles alternate."""
    plain: list[Message] = []
    for _, group in groupby(chat, lambda message: message["role"] in ("user", "tool")):
        messages = list(group)
        plain += [_as_one_message(messages)] if any(message["role"] == "tool" for message in messages) else messages
    return plain


def _as_one_message(messages: list[Message]) -> Message:
    parts = [result_as_text(message) if message["role"] == "tool" else message["content"] for message in messages]
    if messages[-1]["role"] == "tool":
        parts.append(_AFTER_RESULTS)
    return {"role": "user", "content": "\n\n".join(parts)}
