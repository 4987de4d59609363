"""Rewrites that make a schema stricter, so that llguidance can enforce it or a model does better under it."""

from __future__ import annotations

import re
from typing import Any

from llamasrv.constraints.schema.tree import Node, children, lookup, resolve, walk_all

# Schemas made from typed languages give the range of a 64-bit type, which llguidance cannot compile.
_HUGE = 2**62
_UPPER_BOUNDS = {"maximum": 2**53, "exclusiveMaximum": 2**53, "maxLength": 2**31 - 1}
_LEAP = "(0[48]|[2468][048]|[13579][26])"
_VALID_DATE = f"(....-(0[^2]|1|02-([^2]|2[^9]))|(..{_LEAP}|{_LEAP}00)-02-29)"
# llguidance allows 29 February in any year, a leap second in any minute, and any punycode, and ignores UUID versions.
_FORMAT_PATTERNS = {
    "date": f"^{_VALID_DATE}",
    "time": "^..:..:[0-5]",
    "date-time": f"^{_VALID_DATE}[^Tt]*[Tt]..:..:[0-5]",
    "hostname": "^([^-]|-[^-]){1,126}$",
    **{
        f"uuid{n}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{n}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
        for n in range(1, 9)
    },
}


def narrow_node(node: Node) -> None:
    """Add exact patterns for formats, and clamp huge bounds. The keywords' types must already be checked."""
    if node.get("format") in _FORMAT_PATTERNS:
        node.setdefault("pattern", _FORMAT_PATTERNS[node["format"]])
    if "pattern" in node:
        # ECMAScript counts the byte order mark as whitespace, and Rust's regex does not.
        node["pattern"] = re.sub(
            r"\\.", lambda found: "[^\\s\ufeff]" if found[0] == r"\S" else found[0], node["pattern"]
        )
    for keyword, ceiling in _UPPER_BOUNDS.items():
        if node.get(keyword, 0) > (ceiling if keyword == "maxLength" else _HUGE):
            node[keyword] = ceiling
    for keyword in ("minimum", "exclusiveMinimum"):
        if node.get(keyword, 0) < -_HUGE:
            node[keyword] = -_UPPER_BOUNDS["maximum"]
    # pydantic's Decimal may be a number, or a string whose pattern looks ahead. The number is enough.
    match node.get("anyOf"):
        case [{"type": "number"} as number, {"type": "string", "pattern": str(pattern)}, *rest] if "(?!" in pattern:
            node["anyOf"] = [number, *rest]


def close_objects(root: Node) -> None:
    """Default `additionalProperties` to false, because models invent properties when they are allowed to."""
    nodes = [node for _, node in walk_all(root)]
    # Where several schemas describe one object, closing one would shut out the properties of the rest.
    for node in nodes:
        parts = len(node.get("allOf", ())) + len(node.keys() & {"$ref", "anyOf", "enum", "const", "properties"})
        if parts > 1 or "oneOf" in node:
            return
    for node in nodes:
        unlisted = any(name not in node.get("properties", ()) for name in map(str, node.get("required", ())))
        if "properties" in node and not unlisted and not node.keys() & {"minProperties", "patternProperties"}:
            node.setdefault("additionalProperties", False)


def has_free_keys(node: Node) -> bool:
    """Whether a value of `node` may be or hold an object with keys that no schema lists."""
    if node.keys() & {"enum", "const"} or ("type" not in node and node.keys() & {"$ref", "anyOf", "oneOf", "allOf"}):
        return False
    types = node.get("type", "object")
    if "array" in types and not isinstance(node.get("items"), dict):
        return True
    is_open = node.get("additionalProperties") is not False or bool(node.get("patternProperties"))
    return ("object" in types and is_open) or any(child is True for _, child in children(node))


def require_discriminators(root: Node) -> bool:
    """Make the discriminator of every `oneOf` required, so that no two branches can match at once.

    Return False, changing nothing, unless each one has a discriminator, as those from pydantic do.
    """
    tagged = [_tagged_branches(root, node) for _, node in walk_all(root) if "oneOf" in node]
    if not all(tagged):
        return False
    for branches in tagged:
        for branch, tag in branches:
            if tag not in branch.setdefault("required", []):
                branch["required"].append(tag)
    return True


def _tagged_branches(root: Node, union: Node) -> list[tuple[Node, str]]:
    """Return each branch of a union with its discriminator's name, or [] if that does not tell them apart."""
    discriminator = union.get("discriminator")
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    branches: list[tuple[Node, str]] = []
    values: set[Any] = set()
    for branch in union["oneOf"]:
        target = lookup(root, branch["$ref"]) if isinstance(branch, dict) and "$ref" in branch else branch
        if not isinstance(tag, str) or not isinstance(target, dict) or target.get("type") != "object":
            return []
        field = resolve(root, target.get("properties", {}).get(tag))
        choices = [field["const"]] if "const" in field else field.get("enum", [None])
        if not all(isinstance(choice, str | int) and choice not in values for choice in choices):
            return []
        values.update(choices)
        branches.append((target, tag))
    return branches
