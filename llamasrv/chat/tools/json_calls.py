"""The tool call formats whose arguments are a JSON object."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llamasrv.chat.lark import LarkBuilder, quote
from llamasrv.chat.parser import ParseCoroutine, Scanner
from llamasrv.chat.tools import fields
from llamasrv.chat.tools.base import ToolFormat
from llamasrv.chat.tools.members import Member, any_order
from llamasrv.chat.tools.toolset import Tool
from llamasrv.constraints.schema.normalize import json_rule
from llamasrv.constraints.schema.tree import OBJECT_KEYWORDS, detach

_PYTHON_TAG = "<|python_tag|>"


@dataclass(frozen=True)
class JsonCalls(ToolFormat):
    """Such as Hermes's `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`."""

    def arguments_grammar(self, lark: LarkBuilder, tool: Tool) -> str:
        # Models differ on a space after commas and colons, so it is optional.
        root = tool.enforceable_schema()
        node = fields.validation_keywords(root, root)
        properties = fields.named_properties(node)
        is_plain = node.keys() <= OBJECT_KEYWORDS and node.get("additionalProperties") is False
        if not is_plain or len(properties) < 2:
            return lark.rule(json_rule(root, "inline"))
        members = []
        for name, (schema, is_required) in properties.items():
            key = lark.terminal(f'{quote(json.dumps(name, ensure_ascii=False) + ":")} " "?')
            members.append(Member(f"{key} {lark.rule(json_rule(detach(root, schema), 'inline'))}", is_required))
        return f'"{{" {any_order(lark, members, "/, ?/")} "}}"'

    def parse_arguments(self, scanner: Scanner, tool: Tool | None) -> ParseCoroutine[None]:
        yield from scanner.read_json_object(scanner.emit_arguments)

    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def opening_grammar(self, lark: LarkBuilder) -> str:
        # Llama may start a call with this control token, which has no text.
        tag = lark.with_markers(_PYTHON_TAG)
        return (f"{tag}? " if tag.startswith("<") else "") + super().opening_grammar(lark)
