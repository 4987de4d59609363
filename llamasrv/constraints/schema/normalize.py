"""Normalizes a JSON Schema to the subset that llguidance enforces, or reports the path at which that fails."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NoReturn

from llamasrv.constraints.guided import grammar_error
from llamasrv.constraints.schema import long_numbers
from llamasrv.constraints.schema.key_patterns import too_few_keys
from llamasrv.constraints.schema.multiples import slow_multiples
from llamasrv.constraints.schema.narrowing import close_objects, narrow_node, require_discriminators
from llamasrv.constraints.schema.numbers import BOUNDS, restate_bounds
from llamasrv.constraints.schema.recursion import prune_endless
from llamasrv.constraints.schema.tree import (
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
MAX_REQUIRED_VALUES = 1_000_000
# Compiling takes time that grows with the square of these two.
MAX_MEMBERS = 1000
MAX_REGEX_BYTES = 8 << 10
# llguidance follows references by recursion, and overflows a stack of 8 MB at three times this.
MAX_REFERENCE_DEPTH = 600

_KEYWORD_TYPES: list[tuple[str, tuple[type, ...], tuple[str, ...]]] = [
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
# llguidance treats some of these as constraints when they are beside a reference, and `x-guidance` as its own options.
_ANNOTATIONS = (
    *("title", "description", "default", "examples", "deprecated", "nullable"),
    *("$comment", "$schema", "contentSchema", "x-guidance"),
)
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UNSUPPORTED_FORMATS = (
    *("idn-email", "idn-hostname", "iri", "iri-reference", "uri-reference", "uri-template"),
    *("json-pointer", "relative-json-pointer", "regex"),
)
_FLEXIBLE_SPACE = r" |\n{1,2}[ \t]{0,64}"
_WHITESPACE_OPTIONS = {
    "none": {"whitespace_flexible": False},
    "inline": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"},
    "flexible": {"whitespace_pattern": _FLEXIBLE_SPACE},
}
_GAPS = {"none": '""', "inline": '" "?', "flexible": f"/{_FLEXIBLE_SPACE}/?"}


@dataclass(frozen=True)
class Schema:
    """A caller's schema as JSON text, the request parameter it came in, and whether every keyword must be enforced."""

    text: str
    param: str
    strict: bool

    @classmethod
    def parse(cls, schema: Any, param: str, strict: bool) -> Schema:
        """Check the type, depth and size of a caller's schema, and serialize it."""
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
        """Return a schema that llguidance compiles. If strict, it accepts nothing that the caller's rejects."""
        root = json.loads(self.text)
        if root is False:
            self.refuse("#", "no document is valid under `false`")
        root = {} if root is True else root
        for count, (path, node) in enumerate(walk_all(root)):
            if count == MAX_SUBSCHEMAS:
                self.refuse(path, f"a schema may have at most {MAX_SUBSCHEMAS:,} subschemas")
            self._normalize_node(node, path, root)
        if reference_depth(root) > MAX_REFERENCE_DEPTH:
            self.refuse("#", f"its references lead more than {MAX_REFERENCE_DEPTH} levels deep")
        if prune_endless(root) > MAX_REQUIRED_VALUES:
            reason = f"every valid document is endless, or has more than {MAX_REQUIRED_VALUES:,} values"
            self.refuse("#", f"{reason}. Make a recursive property optional, or lower minItems")
        unions = [node for _, node in walk_all(root) if "oneOf" in node and "anyOf" not in node]
        if require_discriminators(root) or not self.strict:
            for node in unions:
                node["anyOf"] = node.pop("oneOf")
                node.pop("discriminator", None)
        close_objects(root)
        for path, node, reason in slow_multiples(root):
            self.relax(node, "multipleOf", path, reason)
        for path in too_few_keys(root):
            self.refuse(f"{path}/minProperties", "the object allows fewer keys than that")
        self._check_long_numbers(root)
        if error := self._compile_error(root):
            self._relax_or_refuse(root, error)
        return dict(root)

    def refuse(self, path: str, reason: str) -> NoReturn:
        """Raise `RequestError` for the subschema at the JSON Pointer `path`."""
        raise RequestError(f"{self.param} cannot be enforced at {path}: {reason}", self.param)

    def relax(self, node: Node, keyword: str, path: str, reason: str = "this keyword is not supported") -> None:
        """Drop a keyword that cannot be enforced, or refuse if the schema is strict."""
        if self.strict:
            self.refuse(f"{path}/{keyword}", f"{reason}. Remove it, or set strict to false")
        del node[keyword]

    def _normalize_node(self, node: Node, path: str, root: Node) -> None:
        for keyword in _ANNOTATIONS:
            node.pop(keyword, None)
        for keyword in filter(node.__contains__, _UNSUPPORTED):
            if node[keyword] in _NO_EFFECT.get(keyword, ()):
                del node[keyword]
            else:
                self.relax(node, keyword, path)
        self._check_node(node, path, root)
        narrow_node(node)
        if "format" in node:
            self._normalize_format(node, path)

    def _check_node(self, node: Node, path: str, root: Node) -> None:
        """Check the types and sizes of a node's keywords, and that its reference resolves."""
        for keyword, expected in wrong_keywords(node):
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

    def _normalize_format(self, node: Node, path: str) -> None:
        name = node["format"]
        if name in _UNSUPPORTED_FORMATS:
            self.relax(node, "format", path, f"the format {name} is not supported")
        elif name not in _FORMATS:
            # The standard makes a format that it does not define an annotation.
            del node["format"]

    def _check_long_numbers(self, root: Node) -> None:
        try:
            if any(long_numbers.lists_long_number(node) for _, node in walk_all(root)):
                long_numbers.Writer(root, lambda _: "", "").grammar()
        except long_numbers.UnsupportedError:
            reason = "a number of so many digits can be listed only within plain objects, arrays and anyOf"
            for path, node in walk_all(root):
                for keyword in ("const", "enum"):
                    if long_numbers.lists_long_number({keyword: node.get(keyword)}):
                        self.relax(node, keyword, path, reason)

    def _relax_or_refuse(self, root: Node, error: str) -> None:
        """Find the keywords that llguidance rejects by compiling one node at a time, and drop them or raise."""
        unexplained = None
        for path, node in walk_all(root):
            own = {key: value for key, value in node.items() if key not in NESTING and not key.startswith("$")}
            if "patternProperties" in node:
                own["patternProperties"] = dict.fromkeys(node["patternProperties"], True)
            while reason := self._compile_error(own):
                # The offender is the last keyword whose removal changes the error.
                offender = next((key for key in reversed(own) if self._compile_error(without(own, key)) != reason), "")
                if offender not in _RELAXABLE or reason.startswith("Unsatisfiable"):
                    unexplained = unexplained or (f"{path}/{offender}", reason)
                    break
                self.relax(node, offender, path, reason)
                del own[offender]
            if "oneOf" in node and "oneOf" in error:
                unexplained = unexplained or (f"{path}/oneOf", "its branches may overlap. Use anyOf")
        if error := self._compile_error(root):
            self.refuse(*(unexplained or ("#", error)))

    def _compile_error(self, schema: Node) -> str:
        return grammar_error(f"start: {json_rule(schema)}", self.param).removeprefix("failed to compile JSON schema: ")


def wrong_keywords(node: Node) -> Iterator[tuple[str, str]]:
    """Yield each keyword of `node` whose value has the wrong type, with the type that it should have."""
    for expected, types, keywords in _KEYWORD_TYPES:
        for keyword in filter(node.__contains__, keywords):
            if not isinstance(node[keyword], types) or isinstance(node[keyword], bool):
                yield keyword, expected


def json_rule(schema: Node, whitespace: Literal["none", "inline", "flexible"] = "none") -> str:
    """Return a Lark expression for JSON.

    With "inline", one space may follow each comma and colon. With "flexible", a space or an indented new line may
    come between any two tokens.
    """
    if any(long_numbers.lists_long_number(node) for _, node in walk_all(schema)):
        # llguidance's own parts stay on one line, since their flexible whitespace would run into that around them.
        others = partial(_llguidance_rule, whitespace="none" if whitespace == "none" else "inline")
        return long_numbers.Writer(schema, others, _GAPS[whitespace]).grammar()
    return _llguidance_rule(schema, whitespace)


def _llguidance_rule(schema: Node, whitespace: str) -> str:
    schema = json.loads(json.dumps(schema))
    for node in [node for _, node in walk_all(schema) if node.keys() & BOUNDS]:
        restate_bounds(node)
    return "%json " + json.dumps({**schema, "x-guidance": _WHITESPACE_OPTIONS[whitespace]})


def _as_dict(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _depth(value: Any) -> int:
    """Return how deeply containers are nested, stopping just past the limit."""
    level, depth = [value], 0
    while level and depth <= MAX_SCHEMA_DEPTH:
        parts = (child for item in level for child in (item.values() if isinstance(item, Mapping) else item))
        containers = {id(child): child for child in parts if isinstance(child, Mapping | list | tuple)}
        level, depth = list(containers.values()), depth + 1
    return depth
