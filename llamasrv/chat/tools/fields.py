"""Inspects a tool's schema, for the formats that write arguments in their own syntax instead of JSON."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from llamasrv.chat.lark import ANY_TEXT
from llamasrv.chat.tools.toolset import Tool
from llamasrv.constraints.schema.tree import MAX_SCHEMA_DEPTH, Node, lookup

_VALIDATION_KEYWORDS = {
    *("type", "enum", "const", "anyOf", "oneOf", "allOf", "pattern", "format", "minLength", "maxLength"),
    *("items", "prefixItems", "additionalItems", "minItems", "maxItems", "properties", "required"),
    *("additionalProperties", "patternProperties", "minProperties", "maxProperties"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
# Some templates print JSON's constants as Python does, so the models may too.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def validation_keywords(root: Node, node: Any) -> Node:
    """Return the keywords that restrict the values of `node`, following references.

    Keywords on both ends of a reference are not merged exactly. In that case the result has a `$ref` key to say so.
    """
    found: Node = {}
    for _ in range(MAX_SCHEMA_DEPTH):
        if not isinstance(node, dict):
            break
        own = {keyword: value for keyword, value in node.items() if keyword in _VALIDATION_KEYWORDS}
        # An allOf with a single schema is followed like a reference.
        target = own.pop("allOf")[0] if len(own.get("allOf", ())) == 1 and "$ref" not in node else None
        if own and found and found != {"type": own.get("type", "object")}:
            found["$ref"] = None
        found = own | found
        reference = node.get("$ref")
        node = target if reference is None else lookup(root, reference)
        if reference is not None and node is None:
            found["$ref"] = None
    return found


def check_keywords(tool: Tool, root: Node, node: Any, path: str, supported: Collection[str]) -> Node:
    """Return the validation keywords of `node`. For a strict tool, raise if any is not in `supported`."""
    found = validation_keywords(root, node)
    unknown = [keyword for keyword in found if keyword not in supported]
    if unknown and tool.schema.strict:
        reason = "this model's syntax for calls cannot express it. Remove it, or set strict to false"
        tool.schema.refuse(f"{path}/{unknown[0]}", reason)
    return found


def named_properties(node: Node) -> dict[str, tuple[Any, bool]]:
    """Map each named property of an object to its schema and whether it is required."""
    required = node.get("required", [])
    properties = node.get("properties", {})
    named = properties | {name: node.get("additionalProperties", True) for name in required if name not in properties}
    return {name: (schema, name in required) for name, schema in named.items() if schema is not False}


def allowed_values(node: Node) -> list[Any] | None:
    """Return the values of `const` or `enum`, or None if `node` has neither."""
    return [node["const"]] if "const" in node else node.get("enum")


def length_range(node: Node) -> str:
    """Return the regex quantifier for the `minLength` and `maxLength` of `node`."""
    return f"{{{int(node.get('minLength', 0))},{int(node['maxLength']) if 'maxLength' in node else ''}}}"


def text_regex(node: Node) -> str:
    """Return a regex for any text within the `minLength` and `maxLength` of `node`."""
    return f"/(?s:.{length_range(node)})/" if node.keys() & {"minLength", "maxLength"} else ANY_TEXT
