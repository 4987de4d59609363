"""Rewrites a tool's definition for a template that would refuse it, or leave part of it out of the prompt.

Only the prompt changes. Calls are constrained and parsed by the schema that the caller gave.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from llamasrv.chat.prompt.marks import Marks, renders_whole
from llamasrv.chat.prompt.template import Template, tojson
from llamasrv.chat.tools.repair import repair
from llamasrv.constraints.schema.tree import MAX_SCHEMA_DEPTH, NESTING, Node, lookup, walk

Function = dict[str, Any]
"""The `function` of a definition: a name, a description and parameters."""

MAX_REMEMBERED = 4096
# Writing out references may make a schema this many times as long, and this many characters more.
_MAX_GROWTH, _MAX_EXTRA = 4, 16_000
_SCALARS = ("string", "integer", "number", "boolean")
_KEYWORDS = ("description", "type", "properties", "required", "nullable", "items", "enum", "default", "title")


class DefinitionAdapter:
    """Gives each tool the first of `_FORMS` that one template renders whole. Thread-safe."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._chosen: dict[bytes, Callable[[Function], Function] | None] = {}

    def adapt(self, definitions: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        """Return the definitions to give the template, or None if there is one that it renders in no form."""
        adapted = []
        for definition in definitions:
            if not (form := self._form(definition["function"])):
                return None
            adapted.append({**definition, "function": form(definition["function"])})
        return adapted

    def _form(self, function: Function) -> Callable[[Function], Function] | None:
        key = hashlib.sha256(json.dumps(function).encode()).digest()
        with suppress(KeyError):
            return self._chosen[key]
        if len(self._chosen) >= MAX_REMEMBERED:
            self._chosen.clear()
        form = self._chosen[key] = next((form for form in _FORMS if self._renders(form, function)), None)
        return form

    def _renders(self, form: Callable[[Function], Function], function: Function) -> bool:
        def render(function: Function) -> str:
            chat = [{"role": "user", "content": "a"}]
            return self._template.probe(chat, [{"type": "function", "function": function}])

        try:
            return renders_whole(render, form(function), _marked)
        except _TooLargeError:
            return False


class _TooLargeError(Exception):
    """Writing out a schema's references makes it too long or too deep."""


def _marked(function: Function, marks: Marks) -> Function:
    """Return a copy with a mark on each name, description and listed value."""
    root = json.loads(json.dumps(function["parameters"]))
    for node in [node for _, node in walk(root)]:
        # A pydantic model's docstring is often the description of both the tool and its schema.
        if "description" in node and not (node is root and str(node["description"]) in function["description"]):
            node["description"] = marks.add(node["description"])
        if "const" in node:
            node["const"] = marks.add(node["const"])
        if isinstance(node.get("enum"), list):
            node["enum"] = list(map(marks.add, node["enum"]))
        if isinstance(properties := node.get("properties"), dict):
            names = {name: marks.add(name) for name in properties}
            node["properties"] = {names[name]: child for name, child in properties.items()}
            if isinstance(node.get("required"), list):
                node["required"] = [names.get(str(name), name) for name in node["required"]]
    return {"name": marks.add(function["name"]), "description": marks.add(function["description"]), "parameters": root}


def _inlined(function: Function) -> Function:
    """Write out references, and spell a value that may be null as OpenAPI does."""
    repair(root := json.loads(json.dumps(function["parameters"])))
    room = _MAX_GROWTH * len(json.dumps(root)) + _MAX_EXTRA

    def inline(given: Any, trail: tuple[str, ...]) -> Node:
        nonlocal room
        node = dict(given) if isinstance(given, dict) else {}
        room -= len(json.dumps([{key: node[key] for key in node.keys() - NESTING}, list(node.get("properties", ()))]))
        if room < 0 or len(trail) > MAX_SCHEMA_DEPTH:
            raise _TooLargeError
        for keyword in ("$defs", "definitions"):
            node.pop(keyword, None)
        inner = _unwrap(node)
        if isinstance(reference := node.pop("$ref", None), str):
            if reference in trail:
                inner = {"type": "object", "description": "It has the same form as the object around it."}
            else:
                inner, trail = lookup(root, reference), (*trail, reference)
        for keyword, value in node.items():
            if keyword in ("properties", "patternProperties") and isinstance(value, dict):
                node[keyword] = {name: inline(child, (*trail, "")) for name, child in value.items()}
            elif keyword in NESTING and isinstance(value, list):
                node[keyword] = [inline(child, (*trail, "")) for child in value]
            elif keyword in NESTING and isinstance(value, dict):
                node[keyword] = inline(value, (*trail, ""))
        return node if inner is None else _merged(inline(inner, (*trail, "")), node)

    parameters = {"type": "object", "properties": {}} | inline(root, ("#",))
    return _with_note({**function, "parameters": parameters}, str(parameters.pop("description", "")))


def _unwrap(node: Node) -> Any:
    """Take null out of the node's types. Remove and return the only schema of its `allOf` or `anyOf`, if any."""
    if isinstance(types := node.get("type"), list) and len(named := [name for name in types if name != "null"]) == 1:
        node.update({"type": named[0]} | ({"nullable": True} if len(types) > 1 else {}))
    for keyword in ("allOf", "anyOf", "oneOf") if "$ref" not in node else ():
        branches = node.get(keyword)
        if isinstance(branches, list) and len(rest := [one for one in branches if one != {"type": "null"}]) == 1:
            node.update({"nullable": True} if len(node.pop(keyword)) > 1 else {})
            return rest[0]
    return None


def _merged(inner: Node, outer: Node) -> Node:
    merged = inner | outer
    if "properties" in inner and "properties" in outer:
        merged["properties"] = inner["properties"] | outer["properties"]
    if "description" in inner and "description" in outer:
        merged["description"] = _joined(outer["description"], inner["description"])
    return merged


def _described(function: Function) -> Function:
    """As `_inlined`, and give each parameter that is not simple its schema as text, in its description."""
    function = _inlined(function)
    parameters = function["parameters"]
    properties = {name: node if _is_simple(node) else _as_text(node) for name, node in parameters["properties"].items()}
    return {**function, "parameters": {**parameters, "properties": properties}}


def _is_simple(node: Node) -> bool:
    """Whether the node is a scalar, a choice of strings or a list of scalars, which nearly all templates render."""
    if node.keys() & (NESTING - {"items"}) or "const" in node:
        return False
    if "enum" in node:
        return node.get("type") == "string" and isinstance(node.get("default", ""), str)
    if node.get("type") == "array":
        return any(node.get("items") == {"type": name} for name in _SCALARS)
    return node.get("type") in _SCALARS and "items" not in node


def _as_text(node: Node) -> Node:
    def type_of(node: Any) -> str:
        if not isinstance(node, dict):
            return "object"
        given = node.get("type")
        if given is None and isinstance(branches := node.get("anyOf") or node.get("oneOf"), list):
            return type_of(branches[0])
        if given is None and isinstance(values := node.get("enum") or [node.get("const")], list):
            return {str: "string", int: "integer", float: "number", bool: "boolean"}.get(type(values[0]), "object")
        return str(given[0] if isinstance(given, list) and given else given)

    schema = {keyword: value for keyword, value in node.items() if keyword != "description"}
    reduced = {"type": type_of(node), "description": _joined(node.get("description", ""), f"Schema: {tojson(schema)}")}
    return reduced | ({"items": {"type": type_of(node.get("items"))}} if reduced["type"] == "array" else {})


def _without_keywords(function: Function) -> Function:
    """As `_described`, and move the parameters that are named like keywords of a schema to the tool's description."""
    moved = {name: node for name, node in _inlined(function)["parameters"]["properties"].items() if name in _KEYWORDS}
    function = _described(function)
    kept = {name: node for name, node in function["parameters"]["properties"].items() if name not in moved}
    function["parameters"]["properties"] = kept
    return _with_note(function, f"It also takes these parameters: {tojson(moved)}") if moved else function


def _in_description(function: Function) -> Function:
    """Move the whole schema to the tool's description."""
    emptied = {**function, "parameters": {"type": "object", "properties": {}}}
    return _with_note(emptied, f"Its parameters have this schema: {tojson(function['parameters'])}")


def _with_note(function: Function, note: str) -> Function:
    return {**function, "description": _joined(function["description"], note)}


def _joined(text: Any, more: Any) -> str:
    # A space joins them, because some templates write a description as a comment of one line.
    return str(text) if str(more) in str(text) else f"{text} {more}".strip()


# The forms are tried in this order, from the least changed to the most.
_FORMS: tuple[Callable[[Function], Function], ...] = (dict, _inlined, _described, _without_keywords, _in_description)
