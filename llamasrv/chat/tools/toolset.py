"""Checks the tools of a request, and which of them the reply may call."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llamasrv.chat.options import ChatOptions
from llamasrv.engine.grammars.schema import MAX_SCHEMA_BYTES, Schema
from llamasrv.engine.grammars.schema_tree import Node, resolve
from llamasrv.errors import RequestError

MAX_TOOLS = 512

_NAME = re.compile(r"[a-zA-Z0-9_.:-]{1,128}")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    schema: Schema

    @property
    def parameters(self) -> Node:
        """The schema as the caller gave it."""
        parameters: Node = json.loads(self.schema.text)
        return parameters

    @property
    def definition(self) -> dict[str, Any]:
        """What a template is given. Some fail without a description or parameters."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def arguments(self) -> Node:
        """The schema to enforce."""
        schema = self.schema.enforceable()
        types = resolve(schema, schema).get("type", "object")
        if "object" not in (types if isinstance(types, list) else [types]):
            self.schema.refuse("#/type", "the arguments of a tool are an object")
        return schema if resolve(schema, schema).get("type") == "object" else {**schema, "type": "object"}


@dataclass(frozen=True)
class Toolset:
    """The tools that the prompt shows, those the reply may call, and whether it must call one or may call several."""

    offered: list[Tool]
    callable: dict[str, Tool]
    required: bool
    parallel: bool

    @classmethod
    def read(cls, options: ChatOptions) -> Toolset | None:
        """None if the reply cannot call anything."""
        tools, choice = _read_tools(options.tools or ()), options.tool_choice
        if choice == "none" or (choice == "auto" and not tools):
            return None
        if choice in ("auto", "required"):
            names, required, parallel = list(tools), choice == "required", options.parallel_tool_calls
        else:
            names, required, parallel = [_chosen_name(choice)], True, False
        if not tools:
            raise RequestError("tool_choice asks for a call, but there are no tools", "tool_choice")
        if names[0] not in tools:
            raise RequestError(f"tool_choice names {names[0][:128]!r}, which is not among the tools", "tool_choice")
        return cls(list(tools.values()), {name: tools[name] for name in names}, required, parallel)


def _chosen_name(choice: Any) -> str:
    match choice:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    expected = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
    raise RequestError(f"tool_choice must be {expected}", "tool_choice")


def _read_tools(definitions: Any) -> dict[str, Tool]:
    if not isinstance(definitions, list | tuple) or len(definitions) > MAX_TOOLS:
        raise RequestError(f"tools must be a list of at most {MAX_TOOLS} tools", "tools")
    tools: dict[str, Tool] = {}
    size = 0
    for index, definition in enumerate(definitions):
        tool = _read_tool(definition, f"tools[{index}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise RequestError(f"Two tools are named {tool.name}", f"tools[{index}].function.name")
        if (size := size + len(tool.schema.text)) > MAX_SCHEMA_BYTES:
            raise RequestError(f"The parameters of all tools are larger than {MAX_SCHEMA_BYTES:,} bytes", "tools")
    return tools


def _read_tool(definition: Any, place: str) -> Tool:
    is_function = isinstance(definition, Mapping) and definition.get("type", "function") == "function"
    if not is_function or not isinstance(function := definition.get("function"), Mapping):
        raise RequestError(f'{place} must be {{"type": "function", "function": {{"name": ...}}}}', place)
    place += ".function"
    name, description = function.get("name"), function.get("description") or ""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise RequestError(f"{place}.name must be 1 to 128 letters, digits or any of _ . : -", f"{place}.name")
    if not isinstance(description, str):
        raise RequestError(f"{place}.description must be a string", f"{place}.description")
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not isinstance(parameters, Mapping):
        raise RequestError(f"{place}.parameters must be a JSON Schema, which is an object", f"{place}.parameters")
    return Tool(name, description, Schema.read(parameters, f"{place}.parameters", bool(function.get("strict"))))
