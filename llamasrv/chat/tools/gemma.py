"""Gemma 4, whose arguments are like JSON with bare keys, and strings between two `<|"|>` with nothing escaped."""

from __future__ import annotations

import json
import re
from typing import Any

from llamasrv.chat.lark import Lark, one_of, quote
from llamasrv.chat.parser import Reading, Scanner
from llamasrv.chat.tools import fields
from llamasrv.chat.tools.base import ToolFormat, Tools
from llamasrv.chat.tools.toolset import Tool
from llamasrv.engine.grammars.schema import json_rule
from llamasrv.engine.grammars.schema_tree import Node

_QUOTE = '<|"|>'
_TYPES = ("object", "array", "string", "number", "boolean", "null")
_NUMBER_RULES = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KNOWN = (*fields.OBJECT_RULES, *_NUMBER_RULES, "items", "minItems", "maxItems", "minLength", "maxLength")
_KEY = re.compile(r"[^:}][^:]*")


class Gemma(ToolFormat):
    """`<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>`."""

    samples = ("<|tool_call>call:probe{a:1}",)
    markers = ("<|tool_call>", _QUOTE)
    trigger = "<|tool_call>"
    separator = "<|tool_call>"

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        root = tool.arguments()
        node = fields.require_only(tool, root, root, "#", fields.OBJECT_RULES)
        members = _Values(lark, tool, root).members(node, "#")
        return f'{quote(f"call:{tool.name}{{")} {members} "}}" {lark.marked("<tool_call|>")}'

    def read_call(self, scanner: Scanner, tools: Tools) -> Reading[None]:
        yield from scanner.until("call:")
        name, _ = yield from scanner.collect("{")
        scanner.call(name)
        scanner.arguments("{")
        opened, mark = ["{"], "{"
        while opened:
            if mark in ("{", ",") and opened[-1] == "{" and not (yield from scanner.sees("}")):
                key, _ = yield from scanner.collect(":")
                scanner.arguments(json.dumps(key, ensure_ascii=False) + ":")
            if (yield from scanner.takes("None")):
                scanner.arguments("null")
            mark = yield from scanner.until(_QUOTE, *"{}[],", sink=scanner.arguments)
            if mark == _QUOTE:
                yield from scanner.json_string(_QUOTE)
                continue
            scanner.arguments(mark)
            if mark in "{[":
                opened.append(mark)
            elif mark in "}]":
                opened.pop()


class _Values:
    """Writes the grammar of the values in one tool's schema."""

    def __init__(self, lark: Lark, tool: Tool, root: Node) -> None:
        self._lark = lark
        self._tool = tool
        self._root = root
        self._names: dict[str, str] = {}
        self._pending: list[tuple[str, Any, str]] = []

    def members(self, node: Node, path: str) -> str:
        """What goes between the braces of an object, with every rule that it needs."""
        expression = self._members(node, path)
        # A work list, since references may chain further than Python recurses.
        for name, schema, place in self._pending:
            if not (alternatives := self._alternatives(schema, place)):
                self._tool.schema.refuse(place, "no value is valid here")
            self._lark.define(name, one_of(alternatives))
        return expression

    def _value(self, schema: Any, path: str) -> str:
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = self._lark.reserve()
            self._pending.append((self._names[key], schema, path))
        return self._names[key]

    def _alternatives(self, schema: Any, path: str) -> list[str]:
        node = fields.rules(self._root, schema)
        if (values := fields.constants(node)) is not None:
            self._require(schema, path, "type", "const" if "const" in node else "enum")
            return [self._constant(value, path) for value in values if _has_type(value, node)]
        if "anyOf" in node:
            self._require(schema, path, "anyOf")
            branches = enumerate(node["anyOf"])
            return [self._value(branch, f"{path}/anyOf/{index}") for index, branch in branches if branch is not False]
        self._require(schema, path, *_KNOWN)
        return [self._typed(name, node, path) for name in _types(node)]

    def _typed(self, name: str, node: Node, path: str) -> str:
        if name == "object":
            return f'"{{" {self._members(node, path)} "}}"'
        if name == "array":
            return f'"[" {self._items(node, path)} "]"'
        if name == "string":
            return f"{self._lark.marked(_QUOTE)} {self._lark.until(_QUOTE, fields.text_of_length(node))}"
        if name == "null":
            # The template prints None as Python does.
            return '"null" | "None"'
        return self._lark.rule(json_rule({"type": name} | {key: node[key] for key in _NUMBER_RULES if key in node}))

    def _items(self, node: Node, path: str) -> str:
        schema, least, most = node.get("items", True), int(node.get("minItems", 0)), node.get("maxItems")
        if isinstance(schema, list):
            self._require({"items": schema}, path)
        if schema is False and "prefixItems" in node:
            schema = True
        if most == 0 or schema is False:
            return ""
        item = self._value(schema, f"{path}/items")
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else int(most) - 1}}}'
        return f"({item} {more})" + ("" if least else "?")

    def _members(self, node: Node, path: str) -> str:
        members = fields.members(node)
        if not members:
            if (schema := node.get("additionalProperties", True)) is False:
                return ""
            pair = f"/[a-zA-Z0-9_.$@ -]+:/ {self._value(schema, f'{path}/additionalProperties')}"
            return f'({pair} ("," {pair})*)?'
        # `first` is the members from here on when none came before, and `later` when one did, so a comma is due.
        first = later = ""
        # The template sorts keys, so the model has learnt to.
        for name in sorted(members, key=str.lower)[::-1]:
            schema, is_required = members[name]
            pair = f"{self._key(name, path)} {self._value(schema, f'{path}/properties/{name}')}"
            first = self._lark.rule(f"{pair} {later}" + ("" if is_required else f" | {first}"))
            later = self._lark.rule(f'("," {pair}){"" if is_required else "?"} {later}')
        return first

    def _key(self, name: str, path: str) -> str:
        if not _KEY.fullmatch(name):
            self._tool.schema.refuse(path, f"this model's syntax for calls cannot express the name {name!r}")
        return quote(name + ":")

    def _constant(self, value: Any, path: str) -> str:
        if isinstance(value, str):
            if _QUOTE in value:
                self._tool.schema.refuse(path, f"this model's syntax for calls cannot express {value!r}")
            mark = self._lark.marked(_QUOTE)
            # Where the mark is no token, it must share a lexeme with a value that may be the start of another.
            return f"{mark} {quote(value)} {mark}" if mark.startswith("<") else quote(_QUOTE + value + _QUOTE)
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(self._constant(item, path) for item in value) + ' "]"'
        if isinstance(value, dict):
            pairs = (f"{self._key(key, path)} {self._constant(item, path)}" for key, item in value.items())
            return '"{" ' + ' "," '.join(pairs) + ' "}"'
        return quote(json.dumps(value))

    def _require(self, schema: Any, path: str, *known: str) -> None:
        fields.require_only(self._tool, self._root, schema, path, known)


def _types(node: Node) -> list[str]:
    types = node.get("type", _TYPES)
    return [types] if isinstance(types, str) else list(types)


def _has_type(value: Any, node: Node) -> bool:
    names = {
        bool: ["boolean"],
        int: ["integer", "number"],
        float: ["number"],
        str: ["string"],
        list: ["array"],
        dict: ["object"],
    }
    return any(name in _types(node) for name in names.get(type(value), ["null"]))
