"""Finds the parts of a schema that only an endless document matches. llguidance would follow them for ever."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from llamasrv.constraints.schema.tree import Node, lookup, walk, walk_all


def prune_endless(root: Node) -> float:
    """Make every reference that no finite document satisfies `false`.

    Return a lower bound on the number of values in a valid document, which is infinite if there is none.
    """
    referring = [node for _, node in walk_all(root) if "$ref" in node]
    sizes = dict.fromkeys(["#", *(node["$ref"] for node in referring)], math.inf)
    targets = {reference: lookup(root, reference) for reference in sizes}
    users: defaultdict[str, set[str]] = defaultdict(set)
    for reference, target in targets.items():
        for _, node in walk(target):
            users[node.get("$ref", "")].add(reference)
    pending = dict.fromkeys(sizes)
    while pending:
        reference = next(iter(pending))
        del pending[reference]
        if (size := _min_size(targets[reference], sizes)) < sizes[reference]:
            sizes[reference] = size
            pending |= dict.fromkeys(sorted(users[reference]))
    for node in referring:
        if sizes[node["$ref"]] == math.inf:
            del node["$ref"]
            node["allOf"] = [*node.get("allOf", ()), False]
    return sizes["#"]


def _min_size(node: Any, sizes: dict[str, float]) -> float:
    """Return a lower bound on the values in a document that matches `node`, given that of each reference."""
    if not isinstance(node, dict):
        return 1
    types = node.get("type")
    bounds = [
        min((_min_size_as(name, node, sizes) for name in (types if isinstance(types, list) else [types])), default=1),
        sizes[node["$ref"]] if "$ref" in node else 1,
        *(_min_size(part, sizes) for part in node.get("allOf", ())),
    ]
    for keyword in ("anyOf", "oneOf"):
        branches = (branch for branch in node.get(keyword, ()) if branch is not False)
        bounds.append(min((_min_size(branch, sizes) for branch in branches), default=1))
    return max(bounds)


def _min_size_as(name: Any, node: Node, sizes: dict[str, float]) -> float:
    if name == "object":
        properties = node.get("properties", {})
        other = True if "patternProperties" in node else node.get("additionalProperties")
        required = set(map(str, node.get("required", ())))
        listed = sum(_min_size(properties[key], sizes) for key in required & properties.keys())
        return 1 + listed + (_min_size(other, sizes) if required - properties.keys() else 0)
    if name == "array":
        first, rest = node.get("prefixItems", []), node.get("items")
        if isinstance(rest, list):
            first, rest = rest, node.get("additionalItems")
        count = max(0, int(node.get("minItems", 0)))
        more = min(count - len(first), 2**53) * _min_size(rest, sizes) if count > len(first) else 0
        return 1 + sum(_min_size(item, sizes) for item in first[:count]) + more
    return 1
