"""Brings a JSON Schema into the part of the language that llguidance enforces, or says where that fails."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from llamasrv.engine.grammars.guided import grammar_error
from llamasrv.engine.grammars.schema_narrowing import close_objects, narrow_node, separate_by_tags
from llamasrv.engine.grammars.schema_tree import (
    MAX_SCHEMA_DEPTH,
    NESTING,
    SCHEMA_MAPS,
    Node,
    children,
    lookup,
    reference_depth,
    walk,
    walk_all,
    without,
)
from llamasrv.errors import RequestError

MAX_SCHEMA_BYTES = 1 << 20
MAX_SUBSCHEMAS = 20_000
# Compiling takes time that grows with the square of these two.
MAX_MEMBERS = 1000
MAX_REGEX_BYTES = 8 << 10
# llguidance follows references by recursion, and overflows a stack of 8 MB at three times this.
MAX_REFERENCE_DEPTH = 600

_SHAPES: list[tuple[str, tuple[type, ...], tuple[str, ...]]] = [
    ("an object of schemas", (dict,), SCHEMA_MAPS),
    ("a list", (list,), ("anyOf", "oneOf", "allOf", "prefixItems", "required", "enum")),
    ("a string", (str,), ("pattern", "format", "$ref")),
    ("a number", (int, float), ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")),
    ("a number", (int, float), ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")),
]
_UNSUPPORTED = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
)
_NO_EFFECT: dict[str, list[Any]] = {"uniqueItems": [False], "propertyNames": [True, {}, {"type": "string"}]}
_RELAXABLE = (
    *("pattern", "minLength", "maxLength", "patternProperties", "minProperties", "maxProperties"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)
# llguidance takes some of these for rules when they stand beside a reference, and `x-guidance` for its own options.
_ANNOTATIONS = (
    *("title", "description", "default", "examples", "deprecated", "nullable"),
    *("$comment", "$schema", "contentSchema", "x-guidance"),
)
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UNSUPPORTED_FORMATS = (
    *("idn-email", "idn-hostname", "iri", "iri-reference", "uri-reference", "uri-template"),
    *("json-pointer", "relative-json-pointer", "regex"),
)


@dataclass(frozen=True)
class Schema:
    """A caller's schema as JSON text of a checked size, the parameter it came in, and whether all of it must hold."""

    text: str
    param: str
    strict: bool

    @classmethod
    def read(cls, schema: Any, param: str, strict: bool) -> Schema:
        if not isinstance(schema, Mapping | bool):
            raise RequestError(f"{param} must be a JSON Schema, which is an object", param)
        if _depth([schema]) > MAX_SCHEMA_DEPTH:
            raise RequestError(f"{param} is nested more than {MAX_SCHEMA_DEPTH} levels deep", param)
        try:
            text = json.dumps(schema, ensure_ascii=False, allow_nan=False, default=_as_dict)
            size = len(text.encode())
        except (TypeError, ValueError) as error:
            raise RequestError(f"{param} is not JSON: {error}", param) from error
        if size > MAX_SCHEMA_BYTES:
            raise RequestError(f"{param} is larger than {MAX_SCHEMA_BYTES:,} bytes", param)
        return cls(text, param, strict)

    def enforceable(self) -> Node:
        """A schema that llguidance compiles. If strict, whatever is valid under it is valid under the caller's."""
        root = json.loads(self.text)
        if root is False:
            self.refuse("#", "no document is valid under `false`")
        root = {} if root is True else root
        for count, (path, node) in enumerate(walk_all(root)):
            if count == MAX_SUBSCHEMAS:
                self.refuse(path, f"a schema may have at most {MAX_SUBSCHEMAS:,} subschemas")
            self._tidy(node, path, root)
        if reference_depth(root) > MAX_REFERENCE_DEPTH:
            self.refuse("#", f"its references lead more than {MAX_REFERENCE_DEPTH} levels deep")
        unions = [node for _, node in walk_all(root) if "oneOf" in node and "anyOf" not in node]
        if separate_by_tags(root) or not self.strict:
            for node in unions:
                node["anyOf"] = node.pop("oneOf")
                node.pop("discriminator", None)
        close_objects(root)
        if error := self._error(root):
            self._repair(root, error)
        return dict(root)

    def refuse(self, path: str, reason: str) -> NoReturn:
        raise RequestError(f"{self.param} cannot be enforced at {path}: {reason}", self.param)

    def relax(self, node: Node, keyword: str, path: str, reason: str = "this keyword is not supported") -> None:
        """Drop a keyword that cannot be enforced, or refuse if the schema is strict."""
        if self.strict:
            self.refuse(f"{path}/{keyword}", f"{reason}. Remove it, or set strict to false")
        del node[keyword]

    def _tidy(self, node: Node, path: str, root: Node) -> None:
        for keyword in _ANNOTATIONS:
            node.pop(keyword, None)
        for keyword in filter(node.__contains__, _UNSUPPORTED):
            if node[keyword] in _NO_EFFECT.get(keyword, ()):
                del node[keyword]
            else:
                self.relax(node, keyword, path)
        self._check_shape(node, path, root)
        narrow_node(node)
        if "format" in node:
            self._tidy_format(node, path)

    def _check_shape(self, node: Node, path: str, root: Node) -> None:
        for expected, types, keywords in _SHAPES:
            for keyword in filter(node.__contains__, keywords):
                if not isinstance(node[keyword], types):
                    self.refuse(f"{path}/{keyword}", f"expected {expected}")
        for step, child in children(node):
            if not isinstance(child, dict | bool):
                self.refuse(f"{path}/{step}", "expected a schema, which is an object")
        for keyword in (
            "properties",
            "patternProperties",
            "required",
            "anyOf",
            "oneOf",
            "allOf",
            "prefixItems",
            "items",
        ):
            if isinstance(node.get(keyword), dict | list) and len(node[keyword]) > MAX_MEMBERS:
                self.refuse(f"{path}/{keyword}", f"it may have at most {MAX_MEMBERS:,} members")
        if max(map(len, [node.get("pattern", ""), *node.get("patternProperties", ())])) > MAX_REGEX_BYTES:
            self.refuse(path, f"a pattern may have at most {MAX_REGEX_BYTES:,} characters")
        reference = node.get("$ref", "#")
        if reference.partition("/")[0] != "#":
            self.refuse(f"{path}/$ref", "only references within the schema, such as #/$defs/Name, are followed")
        if not isinstance(lookup(root, reference), dict | bool):
            self.refuse(f"{path}/$ref", f"there is no schema at {reference[:100]}")
        base = str(node.pop("$id", "#"))
        if node is not root and not base.startswith("#") and any("$ref" in part for _, part in walk(node)):
            self.refuse(f"{path}/$id", "references are followed from the root only. Remove the inner $id")

    def _tidy_format(self, node: Node, path: str) -> None:
        name = node["format"]
        if name in _UNSUPPORTED_FORMATS:
            self.relax(node, "format", path, f"the format {name} is not supported")
        elif name not in _FORMATS:
            # The standard makes a format that it does not define an annotation.
            del node["format"]

    def _repair(self, root: Node, error: str) -> None:
        """Find the keywords that llguidance objects to, by showing it one node at a time."""
        unexplained = None
        for path, node in walk_all(root):
            own = {key: value for key, value in node.items() if key not in NESTING and not key.startswith("$")}
            if "patternProperties" in node:
                own["patternProperties"] = dict.fromkeys(node["patternProperties"], True)
            while reason := self._error(own):
                culprit = next((key for key in reversed(own) if self._error(without(own, key)) != reason), "")
                if culprit not in _RELAXABLE or reason.startswith("Unsatisfiable"):
                    unexplained = unexplained or (f"{path}/{culprit}", reason)
                    break
                self.relax(node, culprit, path, reason)
                del own[culprit]
            if "oneOf" in node and "oneOf" in error:
                unexplained = unexplained or (f"{path}/oneOf", "its branches may overlap. Use anyOf")
        if error := self._error(root):
            self.refuse(*(unexplained or ("#", error)))

    def _error(self, schema: Node) -> str:
        return grammar_error(f"start: {json_rule(schema)}", self.param).removeprefix("failed to compile JSON schema: ")


def json_rule(schema: Node, *, spaced: bool = False) -> str:
    """A Lark expression for compact JSON. If `spaced`, one space may follow each comma and colon."""
    space = " ?" if spaced else ""
    options = {"whitespace_flexible": False, "item_separator": "," + space, "key_separator": ":" + space}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def _as_dict(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _depth(value: Any) -> int:
    """How deep containers nest, counted no further than the limit."""
    level, depth = [value], 0
    while level and depth <= MAX_SCHEMA_DEPTH:
        parts = (child for item in level for child in (item.values() if isinstance(item, Mapping) else item))
        containers = {id(child): child for child in parts if isinstance(child, Mapping | list | tuple)}
        level, depth = list(containers.values()), depth + 1
    return depth
