"""Presents the Responses API's function, custom and namespace tools to the model, which knows only functions."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from llamasrv.chat.tools.toolset import MAX_TOOLS
from llamasrv.errors import RequestError
from llamasrv.server.http.responses import Json

_CALLABLE_TYPES = ("function", "custom")
# The namespace of the tools that are in no other.
_DEFAULT_NAMESPACE = "functions"

_INPUT_START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# The whole characters of a JSON string. The first half of a surrogate pair waits until what follows it is known.
_CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\["\\/bfnrt]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}(?:\\u[dD][c-fC-F][0-9a-fA-F]{2}|(?=[^\\]|\\[^u]|\\u[0-9a-fA-F]{4})))*+"
)
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def function_name(name: str, namespace: Any = None) -> str:
    """Return the name by which the model knows a tool. Some formats of calls give a dot a meaning of their own."""
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{str(namespace).removesuffix('__')}__{name}"


@dataclass(frozen=True)
class ClientTool:
    """A function or custom tool as the client defined it, and the `function` that the model sees in its place."""

    name: str
    namespace: str | None
    is_custom: bool
    function: Json


class ClientTools:
    """The tools of a request. Hosted ones, such as web search, are skipped: agents offer them, but work without."""

    def __init__(self, definitions: list[Any]) -> None:
        self.offered: list[Json] = []
        """The definitions that reach the model, in the client's own form."""
        self.skipped: dict[str, None] = {}
        """An ordered set of the fields that are not acted on."""
        self.by_function: dict[str, ClientTool] = {}
        for index, definition in enumerate(definitions):
            self._add(definition, f"tools[{index}]")

    def options(self, choice: str | Mapping[str, Any]) -> Json:
        """Return the `tools` and `tool_choice` of the Python API."""
        names = list(self.by_function)
        if not isinstance(choice, str) and choice["type"] == "allowed_tools":
            allowed = {name for reference in choice["tools"] for name in self._named(reference)}
            names, choice = [name for name in names if name in allowed], choice.get("mode", "auto")
        elif not isinstance(choice, str):
            choice = {"type": "function", "function": {"name": next(self._named(choice), choice["name"])}}
        tools = [{"type": "function", "function": self.by_function[name].function} for name in names]
        return {"tools": tools, "tool_choice": choice}

    def _named(self, reference: Mapping[str, Any]) -> Iterator[str]:
        """Yield the functions that a `tool_choice` refers to. It may leave out a tool's namespace."""
        name, namespace = str(reference.get("name")), reference.get("namespace")
        if reference.get("type") == "namespace":
            yield from (function for function, tool in self.by_function.items() if tool.namespace == name)
        elif (function := function_name(name, namespace)) in self.by_function:
            yield function
        elif not namespace:
            yield from (function for function, tool in self.by_function.items() if tool.name == name)

    def _add(self, definition: Any, path: str) -> None:
        match definition:
            case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                # The namespace is described once, with its first tool: an MCP server's description may be pages long.
                introduction = _text(definition, "description", path)
                kept: list[dict[str, Any]] = []
                for index, member in enumerate(members):
                    if self._add_callable(member, f"{path}.tools[{index}]", namespace, "" if kept else introduction):
                        kept.append({"type": "function", **member})
                self.offered.append({**definition, "tools": kept})
            case {"type": "namespace"}:
                raise RequestError(f"{path} is a namespace, and needs a name and a list of tools.", path)
            case _ if self._add_callable(definition, path):
                self.offered.append({"type": "function", **definition})

    def _add_callable(self, definition: Any, path: str, namespace: str | None = None, introduction: str = "") -> bool:
        """Add a function or custom tool. Return False for any other type."""
        if not isinstance(definition, dict):
            raise RequestError(f"{path} must be an object.", path)
        if (kind := definition.get("type", "function")) not in _CALLABLE_TYPES:
            self.skipped[f"tools.{str(kind)[:40]}"] = None
            return False
        if not (name := _text(definition, "name", path)):
            raise RequestError(f"{path} needs a name.", f"{path}.name")
        function = {"name": function_name(name, namespace), "description": _text(definition, "description", path)}
        if function["name"] in self.by_function:
            raise RequestError(f"Two tools are named {function['name'][:128]!r}.", f"{path}.name")
        if len(self.by_function) == MAX_TOOLS:
            raise RequestError(f"There may be at most {MAX_TOOLS} tools, those in namespaces included.", "tools")
        grammar, parameters = self._custom_input(definition, path) if kind == "custom" else ("", None)
        function["description"] = "\n\n".join(filter(None, [introduction, function["description"], grammar]))
        if definition.get("defer_loading"):
            self.skipped["tools[].defer_loading"] = None
        given = {"parameters": parameters} if parameters else definition
        self.by_function[function["name"]] = ClientTool(name, namespace, kind == "custom", given | function)
        return True

    def _custom_input(self, definition: Json, path: str) -> tuple[str, Json]:
        """Return what the model is told of a custom tool's input, and the parameters of its function."""
        text: Json = {"type": "string"}
        advice = "Pass the tool's whole input, as plain text, in the argument `input`."
        match definition.get("format"):
            case None | {"type": "text"}:
                pass
            case {"type": "grammar", "syntax": "regex", "definition": str(pattern)}:
                text["pattern"] = f"^(?:{pattern})$"
            case {"type": "grammar", "syntax": "lark", "definition": str(grammar)}:
                advice += f" It must follow this Lark grammar:\n{grammar}"
                self.skipped["tools[].format"] = None
            case _:
                forms = "of type text, or of type grammar with a definition whose syntax is lark or regex"
                raise RequestError(f"{path}.format must be {forms}.", f"{path}.format")
        properties = {"input": text}
        return advice, {
            "type": "object",
            "properties": properties,
            "required": ["input"],
            "additionalProperties": False,
        }


def _text(definition: Json, field: str, path: str) -> str:
    if not isinstance(value := definition.get(field) or "", str):
        raise RequestError(f"{path}.{field} must be a string.", f"{path}.{field}")
    return value


class InputDecoder:
    """Extracts a custom tool's input from the arguments `{"input": "..."}` of its function, as they are streamed."""

    def __init__(self) -> None:
        self._pending = ""
        self._has_started = False
        self._has_ended = False

    def feed(self, arguments: str) -> str:
        """Return the characters of the input that `arguments` completes."""
        if self._has_ended:
            return ""
        self._pending += arguments
        if not self._has_started:
            if not (start := _INPUT_START.match(self._pending)):
                return ""
            self._has_started, self._pending = True, self._pending[start.end() :]
        whole = _CHARACTERS.match(self._pending)
        assert whole is not None
        self._pending = self._pending[whole.end() :]
        self._has_ended = self._pending.startswith('"')
        return _SURROGATE.sub("\ufffd", json.loads(f'"{whole[0]}"', strict=False))
