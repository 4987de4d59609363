"""Writes the grammar of a schema that lists long numbers, which llguidance would round.

Those are integers beyond 2^53, and fractions of more than 15 digits. Only the way from the root to them is written
here. Everything beside it is still llguidance's.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from llamasrv.constraints.schema.numbers import is_read_exactly
from llamasrv.constraints.schema.tree import OBJECT_KEYWORDS, Node, children, detach, has_type, lookup, walk_all


class UnsupportedError(Exception):
    """A long number is listed under a keyword that this module does not write."""


def lists_long_number(node: Node) -> bool:
    def has(value: Any) -> bool:
        if isinstance(value, dict | list):
            return any(map(has, value.values() if isinstance(value, dict) else value))
        return isinstance(value, int | float) and not is_read_exactly(value)

    return has([node.get("const"), node.get("enum")])


class Writer:
    """`json_rule` gives the expression for a schema without long numbers, and `gap` is the space between tokens."""

    def __init__(self, root: Node, json_rule: Callable[[Node], str], gap: str) -> None:
        self._root = root
        self._json_rule = json_rule
        self._gap = gap
        self._comma = f'{gap} "," {gap}'
        self._leading = _leading_to_long_numbers(root)
        self._rules: list[str] = []
        self._names: dict[int, str] = {}
        self._pending: list[tuple[int, Any]] = []

    def grammar(self) -> str:
        """Return a Lark expression for the root, or raise `UnsupportedError`."""
        start = self._value(self._root)
        for index, node in self._pending:  # A work list: it grows as subschemas are found.
            body = self._body(node) if id(node) in self._leading else self._json_rule(detach(self._root, node))
            self._rules[index] = f"v{index}: {body}"
        return "%lark {\n" + "\n".join([f"start: {start}", *self._rules]) + "\n}"

    def _value(self, node: Any) -> str:
        if id(node) not in self._names:
            self._pending.append((len(self._rules), node))
            self._names[id(node)] = self._rule("")
        return self._names[id(node)]

    def _rule(self, body: str) -> str:
        self._rules.append(f"v{len(self._rules)}: {body}")
        return f"v{len(self._rules) - 1}"

    def _body(self, node: Node) -> str:
        keywords = node.keys() - {"$defs", "definitions"}
        if keywords - {"type"} in ({"const"}, {"enum"}):
            values = [node["const"]] if "const" in node else node["enum"]
            if allowed := [value for value in values if has_type(value, node)]:
                return " | ".join(map(self._constant, allowed))
        elif keywords == {"$ref"}:
            return self._value(lookup(self._root, node["$ref"]))
        elif keywords == {"anyOf"} or (keywords == {"allOf"} and len(node["allOf"]) == 1):
            return " | ".join(self._value(branch) for branch in node[keywords.pop()] if branch is not False)
        elif keywords <= OBJECT_KEYWORDS and node.get("type", "object") == "object":
            return f'"{{" {self._gap} {self._members(node)} "}}"'
        elif keywords <= {"type", "items", "minItems", "maxItems"} and node.get("type", "array") == "array":
            return f'"[" {self._gap} {self._items(node)} "]"'
        raise UnsupportedError

    def _members(self, node: Node) -> str:
        properties = {name: child for name, child in node.get("properties", {}).items() if child is not False}
        required = set(node.get("required", ()))
        if not required <= properties.keys():
            raise UnsupportedError
        if not properties:
            key = self._rule(self._json_rule({"type": "string"}))
            pair = f'{key} ":" {self._gap} {self._value(node.get("additionalProperties", True))}'
            return f"({pair} ({self._comma} {pair})* {self._gap})?"
        # Each of these matches the members from one on: the first after an earlier member, the second without one.
        after, first = self._gap, '""'
        for name, child in reversed(properties.items()):
            member = f'{self._constant(name)} ":" {self._gap} {self._value(child)}'
            is_required = name in required
            first = self._rule(f"{member} {after}" + ("" if is_required else f" | {first}"))
            after = self._rule(f"({self._comma} {member}){'' if is_required else '?'} {after}")
        return first

    def _items(self, node: Node) -> str:
        least, most = int(node.get("minItems", 0)), node.get("maxItems")
        if not isinstance(node.get("items"), dict) or (most is not None and most < max(least, 1)):
            raise UnsupportedError
        item = self._value(node["items"])
        counts = f"{{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
        more = "" if most == 1 else f"({self._comma} {item}){counts}"
        return f"({item} {more} {self._gap}){'' if least else '?'}"

    def _constant(self, value: Any) -> str:
        if isinstance(value, dict):
            pairs = (f'{self._constant(key)} ":" {self._gap} {self._constant(item)}' for key, item in value.items())
            return f'"{{" {self._comma.join(f" {pair} " for pair in pairs)} "}}"'
        if isinstance(value, list):
            return f'"[" {self._comma.join(f" {self._constant(item)} " for item in value)} "]"'
        return json.dumps(json.dumps(value, ensure_ascii=False), ensure_ascii=False).replace("\x7f", "\\u007f")


def _leading_to_long_numbers(root: Node) -> set[int]:
    """Return the ids of the subschemas whose values may hold a long number that the schema lists."""
    parents = defaultdict[int, list[Node]](list)
    nodes = [node for _, node in walk_all(root)]
    for node in nodes:
        used = [child for step, child in children(node) if not step.startswith(("$defs/", "definitions/"))]
        for child in [*used, lookup(root, node["$ref"]) if "$ref" in node else None]:
            parents[id(child)].append(node)
    found = list(filter(lists_long_number, nodes))
    for node in found:  # A work list: it grows as parents are found.
        found += parents.pop(id(node), ())
    return set(map(id, found))
