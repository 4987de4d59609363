"""Reads a tool's schema for the formats that write arguments in a syntax of their own, and not as JSON."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from llamasrv.chat.lark import ANY_TEXT
from llamasrv.chat.tools.toolset import Tool
from llamasrv.engine.grammars.schema_tree import MAX_SCHEMA_DEPTH, Node, lookup

_RULES = {
    *("type", "enum", "const", "anyOf", "oneOf", "allOf", "pattern", "format", "minLength", "maxLength"),
    *("items", "prefixItems", "additionalItems", "minItems", "maxItems", "properties", "required"),
    *("additionalProperties", "patternProperties", "minProperties", "maxProperties"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
OBJECT_RULES = ("type", "properties", "required", "additionalProperties")


def rules(root: Node, node: Any) -> Node:
    """The keywords that restrict the values of `node`, with references followed.

    Keywords on both ends of a reference are not merged exactly, and `$ref` stays among them to say so.
    """
    found: Node = {}
    for _ in range(MAX_SCHEMA_DEPTH):
        if not isinstance(node, dict):
            break
        own = {keyword: value for keyword, value in node.items() if keyword in _RULES}
        target = own.pop("allOf")[0] if len(own.get("allOf", ())) == 1 and "$ref" not in node else None
        if own and found and found != {"type": own.get("type", "object")}:
            found["$ref"] = None
        found = own | found
        reference = node.get("$ref")
        node = target if reference is None else lookup(root, reference)
        if reference is not None and node is None:
            found["$ref"] = None
    return found


def require_only(tool: Tool, root: Node, node: Any, path: str, known: Collection[str]) -> Node:
    """The rules of `node`. For a strict tool, it is an error if any is not among the `known`."""
    found = rules(root, node)
    unknown = [keyword for keyword in found if keyword not in known]
    if unknown and tool.schema.strict:
        reason = "this model's syntax for calls cannot express it. Remove it, or set strict to false"
        tool.schema.refuse(f"{path}/{unknown[0]}", reason)
    return found


def members(node: Node) -> dict[str, tuple[Any, bool]]:
    """The schema of each named property of an object, and whether it is required."""
    required = node.get("required", [])
    properties = node.get("properties", {})
    named = properties | {name: node.get("additionalProperties", True) for name in required if name not in properties}
    return {name: (schema, name in required) for name, schema in named.items() if schema is not False}


def constants(node: Node) -> list[Any] | None:
    """The only values that `node` takes, if it lists them."""
    return [node["const"]] if "const" in node else node.get("enum")


def text_of_length(node: Node) -> str:
    """A regular expression for any text of the length that `node` asks for."""
    if not node.keys() & {"minLength", "maxLength"}:
        return ANY_TEXT
    return f"/(?s:.{{{int(node.get('minLength', 0))},{int(node['maxLength']) if 'maxLength' in node else ''}}})/"
