"""Qwen3-Coder, Qwen3.5 and Nemotron 3, which write each argument between tags, and strings without quotes."""

from __future__ import annotations

import json
from enum import Enum, auto
from typing import Any

from llamasrv.chat.lark import Lark, one_of, quote
from llamasrv.chat.parser import Reading, Scanner
from llamasrv.chat.tools import fields
from llamasrv.chat.tools.base import ToolFormat, Tools
from llamasrv.chat.tools.toolset import Tool
from llamasrv.engine.grammars.schema import json_rule
from llamasrv.engine.grammars.schema_tree import Node, detach

_END = "\n</parameter>"
# The templates print these as Python does, so the models may too.
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_NULLS = ("null" + _END, "None" + _END)


class _Kind(Enum):
    """How an argument is written."""

    TEXT = auto()
    TEXT_OR_NULL = auto()
    JSON = auto()
    JSON_OR_TEXT = auto()


class QwenXml(ToolFormat):
    """`<tool_call><function=f><parameter=a>value</parameter></function></tool_call>`, on lines of their own."""

    samples = ("<tool_call>\n<function=probe>\n<parameter=a>\n1\n</parameter>",)
    markers = ("<tool_call>", "</tool_call>")
    trigger = "<tool_call>"
    separator = "\n<tool_call>"

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        root, given = tool.arguments(), tool.parameters
        node = fields.require_only(tool, root, root, "#", fields.OBJECT_RULES)
        parts = [quote(f"\n<function={tool.name}>")]
        for name, (schema, is_required) in fields.members(node).items():
            if ">\n" in name:
                tool.schema.refuse("#/properties", f"this model's syntax for calls cannot express the name {name!r}")
            value = _value_grammar(lark, _kind(tool, given, name), root, schema)
            tag = quote(f"\n<parameter={name}>\n")
            parts.append(f"({tag} {value})" + ("" if is_required else "?"))
        if len(parts) == 1 and node.get("additionalProperties", True) is True:
            parts.append(rf"(/\n<parameter=[a-zA-Z0-9_.-]+>\n/ {lark.until(_END)})*")
        return " ".join([*parts, lark.marked("\n</function>\n</tool_call>")])

    def read_call(self, scanner: Scanner, tools: Tools) -> Reading[None]:
        yield from scanner.until("<function=")
        name, _ = yield from scanner.collect(">")
        scanner.call(name)
        tool = tools.get(name)
        given = tool.parameters if tool else {}
        lead = "{"
        while (yield from scanner.until("<parameter=", "</function>")) == "<parameter=":
            key, _ = yield from scanner.collect(">\n")
            scanner.arguments(f"{lead}{json.dumps(key, ensure_ascii=False)}: ")
            yield from _read_value(scanner, _kind(tool, given, key) if tool else _Kind.JSON_OR_TEXT)
            lead = ", "
        scanner.arguments("{}" if lead == "{" else "}")


def _kind(tool: Tool, given: Node, name: str) -> _Kind:
    """Judged by the schema as it was given, which the grammar and the reader both have."""
    schema, _ = fields.members(fields.rules(given, given)).get(name, (True, False))
    branches = _branches(given, schema)
    texts = [branch for branch in branches if branch.get("type") != "null"]
    if len(texts) == 1 and _is_text(texts[0], tool.schema.strict):
        if len(branches) == 1:
            return _Kind.TEXT
        if not {"null", "None"} & set(fields.constants(texts[0]) or ()):
            return _Kind.TEXT_OR_NULL
    return _Kind.JSON_OR_TEXT if branches == [{}] else _Kind.JSON


def _branches(root: Node, schema: Any) -> list[Node]:
    node = fields.rules(root, schema)
    if node.keys() == {"anyOf"}:
        return [fields.rules(root, branch) for branch in node["anyOf"]]
    if isinstance(node.get("type"), list) and fields.constants(node) is None:
        return [{**node, "type": name} for name in node["type"]]
    return [node]


def _is_text(node: Node, strict: bool) -> bool:
    """Whether the value can go without quotes. Only as JSON can a pattern or a format be enforced."""
    values = fields.constants(node)
    if values is not None:
        is_plain = node.keys() <= {"type", "enum"} or node.keys() <= {"type", "const"}
        are_words = all(isinstance(value, str) and _END not in value for value in values)
        return bool(values) and is_plain and are_words and node.get("type", "string") == "string"
    return node.get("type") == "string" and (not strict or node.keys() <= {"type", "minLength", "maxLength"})


def _value_grammar(lark: Lark, kind: _Kind, root: Node, schema: Any) -> str:
    """A value and its closing tag."""
    if kind is _Kind.JSON_OR_TEXT:
        return lark.until(_END)
    branches = _branches(root, schema)
    if kind is _Kind.JSON:
        types = [branch.get("type") for branch in branches if len(branch) == 1]
        words = ["True", "False"] * ("boolean" in types) + ["None"] * ("null" in types)
        return f"{one_of([lark.rule(json_rule(detach(root, schema), spaced=True)), *map(quote, words)])} {quote(_END)}"
    node = next(branch for branch in branches if branch.get("type") != "null")
    values = fields.constants(node)
    texts = [quote(value + _END) for value in values] if values else [lark.until(_END, fields.text_of_length(node))]
    return one_of(texts + [quote(null) for null in _NULLS if kind is _Kind.TEXT_OR_NULL])


def _read_value(scanner: Scanner, kind: _Kind) -> Reading[None]:
    if kind is _Kind.JSON_OR_TEXT:
        text, _ = yield from scanner.collect(_END)
        scanner.arguments(_as_json(text))
    elif kind is _Kind.JSON:
        if word := (yield from scanner.takes(*_PYTHON)):
            scanner.arguments(_PYTHON[word])
        yield from scanner.until(_END, sink=scanner.arguments)
    elif kind is _Kind.TEXT_OR_NULL and (yield from scanner.takes(*_NULLS)):
        scanner.arguments("null")
    else:
        yield from scanner.json_string(_END)


def _as_json(text: str) -> str:
    try:
        return json.dumps(json.loads(_PYTHON.get(text, text)), ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        return json.dumps(text, ensure_ascii=False)
