"""Drops the malformed parts of a tool's schema. Agents pass on whatever their plug-ins and MCP servers declare."""

from __future__ import annotations

from typing import Any

from llamasrv.constraints.schema.normalize import wrong_keywords
from llamasrv.constraints.schema.tree import SCHEMA_MAPS, Node, lookup, walk_all

_TYPES = {name: name for name in ("object", "array", "string", "integer", "number", "boolean", "null")}
_TYPES |= {"dict": "object", "list": "array", "str": "string", "int": "integer", "float": "number", "bool": "boolean"}


def repair(root: Node) -> None:
    """Change `root` in place to a well-formed schema that allows at least what its author meant."""
    for _, node in walk_all(root):
        for keyword, _ in list(wrong_keywords(node)):
            # Templates read `properties` without checking.
            if keyword == "properties":
                node[keyword] = {}
            else:
                del node[keyword]
        _repair_type(node)
        _repair_children(node)
        if "required" in node:
            node["required"] = [name for name in node["required"] if isinstance(name, str)]
        for keyword in ("enum", "anyOf", "oneOf", "allOf"):
            if node.get(keyword) == []:
                del node[keyword]
        if "$ref" in node and not isinstance(lookup(root, node["$ref"]), dict | bool):
            del node["$ref"]


def _repair_type(node: Node) -> None:
    if "type" not in node:
        return
    given = node["type"]
    names = [_TYPES.get(str(name).lower()) for name in (given if isinstance(given, list) else [given])]
    if not names or None in names:
        del node["type"]
    else:
        node["type"] = names if isinstance(given, list) else names[0]


def _repair_children(node: Node) -> None:
    for keyword in filter(node.__contains__, SCHEMA_MAPS):
        node[keyword] = {name: _as_schema(child) for name, child in node[keyword].items()}
    for keyword in ("anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalItems", "additionalProperties"):
        if keyword in node:
            value, is_list = node[keyword], isinstance(node[keyword], list) and not keyword.startswith("additional")
            node[keyword] = list(map(_as_schema, value)) if is_list else _as_schema(value)


def _as_schema(value: Any) -> Any:
    """Return `value` if it is a schema, the schema of the type that it names, or else one that allows anything."""
    if isinstance(value, dict | bool):
        return value
    return {"type": value} if isinstance(value, str) else {}
