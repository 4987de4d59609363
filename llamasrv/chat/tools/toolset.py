"""Validates a request's `tools` and `tool_choice`."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from llamasrv.chat.options import PromptOptions
from llamasrv.chat.prompt.template import Message, map_calls
from llamasrv.chat.tools.repair import repair
from llamasrv.constraints.schema.narrowing import has_free_keys
from llamasrv.constraints.schema.normalize import MAX_SCHEMA_BYTES, Schema
from llamasrv.constraints.schema.tree import Node, resolve, walk_all
from llamasrv.errors import RequestError

MAX_TOOLS = 512
MAX_NAME_LENGTH = 128
NAME_PATTERN = r"[\w.:-]"

_NAME_PART = re.compile(NAME_PATTERN + "+")


@dataclass(frozen=True)
class Tool:
    """One validated tool."""

    name: str
    """What the model calls it: the caller's name, or an alias if that has a character that may end a name."""
    given_name: str
    description: str
    schema: Schema

    @property
    def parameters(self) -> Node:
        """The schema as the caller gave it."""
        parameters: Node = json.loads(self.schema.text)
        return parameters

    @property
    def definition(self) -> dict[str, Any]:
        """The definition to give a template. It always has a description and parameters, which some require."""
        alias = "" if self.name == self.given_name else f"Also called {self.given_name}. "
        function = {"name": self.name, "description": alias + self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def enforceable_schema(self) -> Node:
        """Return the normalized schema of the arguments, which must describe an object."""
        schema = self.schema.enforceable()
        for path, node in walk_all(schema):
            # Only structured output keeps track of the keys that have been written, so here one could count twice.
            if has_free_keys(node) and node.get("minProperties", 0) > len(set(map(str, node.get("required", ())))) + 1:
                self.schema.relax(node, "minProperties", path, "in a tool, it may ask for one key beyond the required")
        types = resolve(schema, schema).get("type", "object")
        if "object" not in (types if isinstance(types, list) else [types]):
            self.schema.refuse("#/type", "the arguments of a tool are an object")
        return schema if resolve(schema, schema).get("type") == "object" else {**schema, "type": "object"}


@dataclass(frozen=True)
class Toolset:
    """The tools that the prompt shows (`offered`), those the reply may call (`allowed`), and how it may call them.

    `tool_choice` changes only what is allowed, never what is offered, so that the prompt stays cached when it changes.
    """

    offered: list[Tool]
    allowed: dict[str, Tool]
    required: bool
    parallel: bool

    @classmethod
    def from_options(cls, options: PromptOptions) -> Toolset | None:
        """Validate the tool options. Return None if there are no tools."""
        tools, choice = _read_tools(options.tools or ()), options.tool_choice
        if choice in ("auto", "none") and not tools:
            return None
        if choice == "none":
            return cls(list(tools.values()), {}, required=False, parallel=False)
        if choice in ("auto", "required"):
            names, required, parallel = list(tools), choice == "required", options.parallel_tool_calls
        else:
            names, required, parallel = [_chosen_name(choice)], True, False
        if not tools:
            raise RequestError("tool_choice asks for a call, but there are no tools", "tool_choice")
        if names[0] not in tools:
            raise RequestError(f"tool_choice names {names[0][:128]!r}, which is not among the tools", "tool_choice")
        return cls(list(tools.values()), {tools[name].name: tools[name] for name in names}, required, parallel)

    def with_aliases(self, chat: list[Message]) -> list[Message]:
        """Return `chat` with its calls and results under the names by which the model knows their tools."""
        aliases = {tool.given_name: tool.name for tool in self.offered if tool.name != tool.given_name}

        def renamed(named: Message) -> Message:
            return {**named, "name": aliases[named["name"]]} if named.get("name") in aliases else named

        return [renamed(one) if one["role"] == "tool" else map_calls(one, renamed) for one in chat] if aliases else chat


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
        if tool.name in tools:
            raise RequestError(f"Two tools are named {tool.name}", f"tools[{index}].function.name")
        tools[tool.name] = tool
        size += len(tool.schema.text)
        if size > MAX_SCHEMA_BYTES:
            raise RequestError(f"The parameters of all tools are larger than {MAX_SCHEMA_BYTES:,} bytes", "tools")
    taken = set(tools)
    for name, tool in tools.items():
        if not _NAME_PART.fullmatch(name):
            alias = "_".join(_NAME_PART.findall(name)) or "tool"
            while alias in taken:
                alias += "_"
            taken.add(alias)
            tools[name] = replace(tool, name=alias)
    return tools


def _read_tool(definition: Any, param: str) -> Tool:
    is_function = isinstance(definition, Mapping) and definition.get("type", "function") == "function"
    if not is_function or not isinstance(function := definition.get("function"), Mapping):
        raise RequestError(f'{param} must be {{"type": "function", "function": {{"name": ...}}}}', param)
    param += ".function"
    name, description = function.get("name"), function.get("description") or ""
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise RequestError(f"{param}.name must be 1 to {MAX_NAME_LENGTH} printable characters", f"{param}.name")
    if not isinstance(description, str):
        raise RequestError(f"{param}.description must be a string", f"{param}.description")
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not isinstance(parameters, Mapping):
        raise RequestError(f"{param}.parameters must be a JSON Schema, which is an object", f"{param}.parameters")
    schema = Schema.parse(parameters, f"{param}.parameters", bool(function.get("strict")))
    if not schema.strict:
        repair(root := json.loads(schema.text))
        schema = replace(schema, text=json.dumps(root, ensure_ascii=False))
    return Tool(name, name, description, schema)
