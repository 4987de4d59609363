"""Traverses a JSON Schema's subschemas and references."""

from __future__ import annotations

import graphlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

MAX_SCHEMA_DEPTH = 100

Node = dict[str, Any]

SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_SCHEMAS = ("items", "additionalItems", "additionalProperties")
NESTING = {*SCHEMA_MAPS, *_SCHEMA_LISTS, *_SCHEMAS, "$ref"}
OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}


def walk(node: Any, path: str = "#") -> Iterator[tuple[str, Node]]:
    """Yield every object subschema with its JSON Pointer. Parents come first, and may be modified when yielded."""
    if isinstance(node, dict):
        yield path, node
        for step, child in list(children(node)):
            yield from walk(child, f"{path}/{step}")


def walk_all(root: Node) -> Iterator[tuple[str, Node]]:
    """Like `walk`, but also yield schemas that only a reference reaches, such as OpenAPI's components."""
    seen: set[int] = set()
    starts = [("#", root)]
    for start, target in starts:  # A work list: it grows as references are found.
        if id(target) in seen:
            continue
        for path, node in walk(target, start):
            if id(node) not in seen:
                seen.add(id(node))
                yield path, node
                if isinstance(reference := node.get("$ref"), str):
                    starts.append((reference, lookup(root, reference)))


def reference_depth(root: Node) -> int:
    """Return an upper bound on the depth, in keys, reached by following each reference at most once."""
    depths: dict[str, int] = {}
    leads_to: dict[str, set[str]] = {}
    references = ["#"]
    for reference in references:
        if reference not in depths:
            found = [(path, node["$ref"]) for path, node in walk(lookup(root, reference)) if "$ref" in node]
            depths[reference] = 1 + max((path.count("/") for path, _ in found), default=0)
            leads_to[reference] = {target for _, target in found} - {reference}
            references += leads_to[reference]
    order = graphlib.TopologicalSorter(leads_to)
    with suppress(graphlib.CycleError):
        order.prepare()
    longest: dict[str, int] = {}
    while ready := order.get_ready():
        for reference in ready:
            longest[reference] = depths[reference] + max((longest[target] for target in leads_to[reference]), default=0)
        order.done(*ready)
    # What is left is in a cycle or leads to one, and a path might visit all of it.
    return max(longest.values(), default=0) + sum(depths[reference] for reference in depths.keys() - longest.keys())


def lookup(root: Any, reference: str) -> Any:
    """Return the target of a reference such as `#/$defs/City`, or None."""
    start, *steps = unquote(reference).split("/")
    node = root if start == "#" else None
    for step in steps:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def resolve(root: Any, node: Any) -> Node:
    """Return `node` merged with the targets of its references. Its own keywords take precedence."""
    merged: Node = dict(node) if isinstance(node, Mapping) else {}
    for _ in range(MAX_SCHEMA_DEPTH):
        if "$ref" not in merged:
            break
        target = lookup(root, str(merged.pop("$ref")))
        merged = {**target, **merged} if isinstance(target, dict) else merged
    return merged


def detach(root: Node, node: Any) -> Node:
    """Return the subschema `node` of `root` as a standalone schema whose references still resolve."""
    if not any("$ref" in part for _, part in walk(node)):
        return {"allOf": [node]}
    node, root = json.loads(json.dumps([node, root]))
    whole = {"allOf": [node], "$defs": {"root": root}}
    for _, part in [*walk(node), *walk_all(root)]:
        if "$ref" in part:
            part["$ref"] = "#/$defs/root" + part["$ref"][1:]
    return whole


def children(node: Node) -> Iterator[tuple[str, Any]]:
    """Yield each direct subschema with its JSON Pointer relative to `node`."""
    for keyword, value in node.items():
        if keyword in SCHEMA_MAPS and isinstance(value, dict):
            for name, child in value.items():
                yield f"{keyword}/{name.replace('~', '~0').replace('/', '~1')}", child
        elif keyword in _SCHEMA_LISTS and isinstance(value, list):
            for index, child in enumerate(value):
                yield f"{keyword}/{index}", child
        elif keyword in _SCHEMAS:
            yield keyword, value


def has_type(value: Any, node: Node) -> bool:
    """Return whether the `type` of `node` allows the JSON value `value`."""
    names = {bool: "boolean", int: "integer number", float: "number", str: "string", list: "array", dict: "object"}
    return node.get("type") is None or any(name in node["type"] for name in names.get(type(value), "null").split())


def without(node: Node, keyword: str) -> Node:
    return {key: value for key, value in node.items() if key != keyword}
