"""The function calling loop: the model calls Python functions until it can answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

from pydantic_core import to_json

from llamasrv.api.input.processor import Messages, as_messages
from llamasrv.api.options import ChatOptions
from llamasrv.api.results import Result, ToolCall, ToolRunResult
from llamasrv.chat import function_tool
from llamasrv.errors import RequestError


class ToolLoop:
    """Holds the state, so that the sync and async loops differ only in how they wait."""

    def __init__(self, messages: Messages, max_rounds: int, options: ChatOptions) -> None:
        given = options.get("tools") or ()
        if not given or not all(map(callable, given)):
            raise RequestError("run_tools needs `tools`, and each must be a function that it can call.", "tools")
        if max_rounds < 1:
            raise RequestError("max_rounds must be at least 1.", "max_rounds")
        self.messages: list[Mapping[str, Any]] = list(as_messages(messages))
        tools = [function_tool(cast(Any, function)) for function in given]
        self.options: ChatOptions = {**options, "tools": [tool.definition for tool in tools]}
        self._tools = {tool.name: tool for tool in tools}
        self._rounds_left = max_rounds

    def calls(self, result: Result) -> Sequence[ToolCall]:
        """Record `result`, and return the calls to make before asking again; none if it is the answer."""
        if result.finish_reason != "tool_calls":
            return ()
        self.messages.append(result.message)
        self._rounds_left -= 1
        # A tool_choice that forces a call holds for the first round only, or no answer could ever come.
        self.options["tool_choice"] = "auto" if self._rounds_left else "none"
        return result.tool_calls

    def finish(self, answer: Result) -> ToolRunResult:
        """Return the last result, with the whole conversation."""
        return ToolRunResult(**vars(answer), transcript=[*map(dict, self.messages), answer.message])

    def call(self, call: ToolCall) -> Any:
        """Call a tool. Wrong arguments give an error text for the model; the function's own errors are raised."""
        if call.name not in self._tools:
            return f"Error: there is no tool named {call.name}."
        try:
            return self._tools[call.name].call(call.arguments)
        except RequestError as error:
            if error.param != "arguments":
                raise
            return f"Error: {error}"

    def answer(self, call: ToolCall, value: Any) -> None:
        """Add a call's return value to the conversation."""
        content = value if isinstance(value, str) else to_json(value, fallback=str).decode()
        self.messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
