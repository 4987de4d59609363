"""Writes the grammar for arguments that are like JSON, but spell their strings, keys or constants in another way."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NoReturn

from llamasrv.chat.lark import LarkBuilder, one_of, quote
from llamasrv.chat.tools import fields
from llamasrv.chat.tools.members import Member, any_order
from llamasrv.chat.tools.toolset import Tool
from llamasrv.constraints.schema.normalize import json_rule
from llamasrv.constraints.schema.tree import OBJECT_KEYWORDS, Node, has_type

_TYPES = ("object", "array", "string", "number", "boolean", "null")
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_SUPPORTED_KEYWORDS = (
    *OBJECT_KEYWORDS,
    *_NUMBER_KEYWORDS,
    "items",
    "minItems",
    "maxItems",
    "minLength",
    "maxLength",
)


class LiteralGrammar(ABC):
    """Builds the grammar for one tool's arguments. A subclass says how its syntax spells strings and keys."""

    comma: ClassVar[str]
    """The expression between two items or members."""
    python_words: ClassVar[dict[str, str]]
    """The JSON constants that may also be written as Python's."""

    def __init__(self, lark: LarkBuilder, tool: Tool) -> None:
        self._lark = lark
        self._tool = tool
        self._root = tool.enforceable_schema()
        self._names: dict[str, str] = {}
        self._pending: list[tuple[str, Any, str]] = []

    @abstractmethod
    def string(self, node: Node) -> str:
        """Return the expression for any string within the lengths that `node` sets."""

    @abstractmethod
    def constant_string(self, value: str, path: str) -> str:
        """Return the expression for the string `value`."""

    @abstractmethod
    def key(self, name: str | None, path: str, is_argument: bool) -> str:
        """Return the expression for what precedes the value of the member `name`, or of any member if None."""

    def arguments(self) -> str:
        """Return the expression for the arguments, with no brackets, and define every rule that it needs."""
        node = fields.check_keywords(self._tool, self._root, self._root, "#", OBJECT_KEYWORDS)
        expression = self._members(node, "#", is_argument=True)
        # This is a work list, since references may chain further than Python recurses.
        for name, schema, schema_path in self._pending:
            if not (alternatives := self._alternatives(schema, schema_path)):
                self._tool.schema.refuse(schema_path, "no value is valid here")
            self._lark.define(name, one_of(alternatives))
        return expression

    def _value(self, schema: Any, path: str) -> str:
        """Return the name of the rule for `schema`, queueing its definition if it is new."""
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = self._lark.reserve()
            self._pending.append((self._names[key], schema, path))
        return self._names[key]

    def _alternatives(self, schema: Any, path: str) -> list[str]:
        node = fields.validation_keywords(self._root, schema)
        if (values := fields.allowed_values(node)) is not None:
            self._check_keywords(schema, path, "type", "const" if "const" in node else "enum")
            return [self._constant(value, path) for value in values if has_type(value, node)]
        if "anyOf" in node:
            self._check_keywords(schema, path, "anyOf")
            branches = enumerate(node["anyOf"])
            return [self._value(branch, f"{path}/anyOf/{index}") for index, branch in branches if branch is not False]
        self._check_keywords(schema, path, *_SUPPORTED_KEYWORDS)
        types = node.get("type", _TYPES)
        return [self._typed(name, node, path) for name in ([types] if isinstance(types, str) else types)]

    def _typed(self, name: str, node: Node, path: str) -> str:
        if name == "object":
            return f'"{{" {self._members(node, path)} "}}"'
        if name == "array":
            return f'"[" {self._items(node, path)} "]"'
        if name == "string":
            return self.string(node)
        if name in ("boolean", "null"):
            return one_of(self._constant(value, path) for value in ([None] if name == "null" else [True, False]))
        return self._lark.rule(json_rule({"type": name} | {key: node[key] for key in _NUMBER_KEYWORDS if key in node}))

    def _items(self, node: Node, path: str) -> str:
        schema, min_items, max_items = node.get("items", True), int(node.get("minItems", 0)), node.get("maxItems")
        if isinstance(schema, list):
            self._check_keywords({"items": schema}, path)
        if schema is False and "prefixItems" in node:
            schema = True
        if max_items == 0 or schema is False:
            return ""
        item = self._value(schema, f"{path}/items")
        min_more = max(min_items - 1, 0)
        max_more = "" if max_items is None else int(max_items) - 1
        more = "" if max_items == 1 else f"({self.comma} {item}){{{min_more},{max_more}}}"
        return f"({item} {more})" + ("" if min_items else "?")

    def _members(self, node: Node, path: str, *, is_argument: bool = False) -> str:
        if not (properties := fields.named_properties(node)):
            if (schema := node.get("additionalProperties", True)) is False:
                return ""
            pair = f"{self.key(None, path, is_argument)} {self._value(schema, f'{path}/additionalProperties')}"
            return f"({pair} ({self.comma} {pair})*)?"
        members = [
            Member(f"{self.key(name, path, is_argument)} {self._value(schema, f'{path}/properties/{name}')}", required)
            for name, (schema, required) in properties.items()
        ]
        return any_order(self._lark, members, self.comma)

    def _constant(self, value: Any, path: str) -> str:
        if isinstance(value, str):
            return self.constant_string(value, path)
        if isinstance(value, list):
            return '"[" ' + f" {self.comma} ".join(self._constant(item, path) for item in value) + ' "]"'
        if isinstance(value, dict):
            pairs = (f"{self.key(key, path, False)} {self._constant(item, path)}" for key, item in value.items())
            return '"{" ' + f" {self.comma} ".join(pairs) + ' "}"'
        text = json.dumps(value)
        return one_of(map(quote, dict.fromkeys([text, self.python_words.get(text, text)])))

    def _refuse(self, path: str, what: str) -> NoReturn:
        self._tool.schema.refuse(path, f"this model's syntax for calls cannot express {what}")

    def _check_keywords(self, schema: Any, path: str, *supported: str) -> None:
        fields.check_keywords(self._tool, self._root, schema, path, supported)
