"""Brings a JSON Schema into the part of the language that llguidance enforces, or says where that fails."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from llamasrv.engine.grammars.guided import grammar_error
from llamasrv.engine.grammars.schema_tree import (
    MAX_SCHEMA_DEPTH,
    NESTING,
    SCHEMA_MAPS,
    Node,
    children,
    lookup,
    resolve,
    walk,
    without,
)
from llamasrv.errors import RequestError

MAX_SCHEMA_BYTES = 1 << 20
MAX_PROPERTIES = 1000

_SHAPES: list[tuple[str, tuple[type, ...], tuple[str, ...]]] = [
    ("an object of schemas", (dict,), SCHEMA_MAPS),
    ("a list", (list,), ("anyOf", "oneOf", "allOf", "prefixItems", "required", "enum")),
    ("a string", (str,), ("pattern", "$ref")),
    ("a number", (int, float), ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")),
    ("a number", (int, float), ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")),
]
_UNSUPPORTED = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
)
_NO_EFFECT: dict[str, list[Any]] = {"uniqueItems": [False], "propertyNames": [True, {}, {"type": "string"}]}
_RELAXABLE = ("pattern", "multipleOf", "minProperties", "maxProperties", "minLength", "maxLength", "patternProperties")
_ANNOTATIONS = ("title", "description", "default", "examples", "$comment", "deprecated", "contentSchema", "x-guidance")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UNSUPPORTED_FORMATS = (
    *("idn-email", "idn-hostname", "iri", "iri-reference", "uri-reference", "uri-template"),
    *("json-pointer", "relative-json-pointer", "regex"),
)
_UUID_PATTERNS = {
    f"uuid{version}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
    for version in range(1, 9)
}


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
        for path, node in walk(root):
            self._tidy(node, path, root)
        _close_objects(root)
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
        self._tidy_format(node, path)
        _drop_decimal_strings(node)
        if "oneOf" in node and "anyOf" not in node and (_require_tag(node, root) or not self.strict):
            node["anyOf"] = node.pop("oneOf")

    def _check_shape(self, node: Node, path: str, root: Node) -> None:
        for expected, types, keywords in _SHAPES:
            for keyword in filter(node.__contains__, keywords):
                if not isinstance(node[keyword], types):
                    self.refuse(f"{path}/{keyword}", f"expected {expected}")
        for step, child in children(node):
            if not isinstance(child, dict | bool):
                self.refuse(f"{path}/{step}", "expected a schema, which is an object")
        if max(len(node.get("properties", ())), len(node.get("required", ()))) > MAX_PROPERTIES:
            self.refuse(path, f"an object may have at most {MAX_PROPERTIES:,} properties")
        reference = node.get("$ref", "#")
        if not reference.startswith("#"):
            self.refuse(f"{path}/$ref", "only references within the schema, which start with #, are followed")
        if reference.startswith("#/") and lookup(root, reference) is None:
            self.refuse(f"{path}/$ref", f"the schema has nothing at {reference[:100]}")

    def _tidy_format(self, node: Node, path: str) -> None:
        name = node.get("format", _FORMATS[0])
        if name in _UNSUPPORTED_FORMATS:
            self.relax(node, "format", path, f"the format {name} is not supported")
        elif name not in _FORMATS:
            # The standard makes a format that it does not define an annotation.
            del node["format"]
            if pattern := _UUID_PATTERNS.get(str(name)):
                node.setdefault("pattern", pattern)

    def _repair(self, root: Node, error: str) -> None:
        """Find the keywords that llguidance objects to, by showing it one node at a time."""
        unexplained = None
        for path, node in walk(root):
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


def _close_objects(root: Node) -> None:
    """Allow no properties but the listed ones, unless the schema says otherwise: given leave, models invent more."""
    nodes = [node for _, node in walk(root)]
    # Where several schemas describe one object, closing one would shut out the properties of the rest.
    for node in nodes:
        parts = len(node.get("allOf", ())) + len(node.keys() & {"$ref", "anyOf", "enum", "const", "properties"})
        if parts > 1 or "oneOf" in node:
            return
    for node in nodes:
        unlisted = any(name not in node.get("properties", ()) for name in map(str, node.get("required", ())))
        if "properties" in node and not unlisted and not node.keys() & {"minProperties", "patternProperties"}:
            node.setdefault("additionalProperties", False)


def _require_tag(node: Node, root: Node) -> bool:
    """If the branches of a `oneOf` differ in a discriminator, as pydantic's do, require it: then only one can match."""
    discriminator = node.get("discriminator")
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    if not isinstance(tag, str):
        return False
    values: list[Any] = []
    for branch in node["oneOf"]:
        properties = resolve(root, branch).get("properties")
        field = resolve(root, properties.get(tag) if isinstance(properties, dict) else None)
        choices = [field["const"]] if "const" in field else field.get("enum")
        if not isinstance(choices, list) or any(choice in values for choice in choices):
            return False
        values += choices
    node["oneOf"] = [{"allOf": [branch], "type": "object", "required": [tag]} for branch in node["oneOf"]]
    return True


def _drop_decimal_strings(node: Node) -> None:
    """pydantic's Decimal is a number, or a string whose pattern looks ahead. The number is enough."""
    match node.get("anyOf"):
        case [{"type": "number"} as number, {"type": "string", "pattern": str(pattern)}, *rest] if "(?!" in pattern:
            node["anyOf"] = [number, *rest]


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
