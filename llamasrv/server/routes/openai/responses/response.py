"""Builds a Responses API response, and its streaming events, from a generation's events."""

from __future__ import annotations

import itertools
import secrets
import time
from typing import Any

from llamasrv import Event, Logprob, Result, ToolCallDelta
from llamasrv.api.output.openai_format import scored_token
from llamasrv.server.http.encoding import LazyList, Parts, sse_parts
from llamasrv.server.http.responses import Json, describe_error
from llamasrv.server.routes.openai.responses.request import ResponseBody
from llamasrv.server.routes.openai.responses.tools import ClientTools, InputDecoder

# By the type of an item: the prefix of its id, and the name of its content in events.
_ITEM_TYPES = {
    "message": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
}
_ECHOED_FIELDS = (
    *("instructions", "previous_response_id", "max_output_tokens", "max_tool_calls", "temperature", "top_p"),
    *("top_logprobs", "reasoning"),
)


class ResponseBuilder:
    """Accumulates `response`. Each method returns the server-sent events that describe its change.

    One output item is open at a time. It is announced before its deltas, and closed before the next.
    """

    def __init__(self, model: str, body: ResponseBody, tools: ClientTools) -> None:
        self._tools = tools.by_function
        self._input: InputDecoder | None = None
        self._output: list[Json] = []
        self._item: Json | None = None
        self._pieces: list[str] = []
        self._logprobs: list[Logprob] = []
        self._sequence_numbers = itertools.count()
        wanted = body.get("text", {}).get("format") or {"type": "text"}
        self.response: Json = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: body.get(name) for name in _ECHOED_FIELDS},
            "tools": tools.offered,
            "tool_choice": body.get("tool_choice", "auto"),
            "parallel_tool_calls": body.get("parallel_tool_calls", True),
            "text": {"format": {"name": "output", **wanted} if wanted["type"] == "json_schema" else wanted},
            "metadata": body.get("metadata", {}),
            "store": body.get("store", True),
            "truncation": "disabled",
        }

    def start(self) -> Parts:
        """Return the events that open the stream."""
        return self._event("created", response=self.response) + self._event("in_progress", response=self.response)

    def add(self, event: Event) -> Parts:
        """Add one event's text, reasoning or tool call, opening a new item if need be."""
        if event.tool_call:
            return self._add_call(event.tool_call)
        if event.reasoning:
            kind, text = "reasoning", event.reasoning
        elif event.text or (event.logprobs and self._is_open("message")):
            kind, text = "message", event.text
        else:
            self._logprobs += event.logprobs
            return []
        data: Parts = []
        if not self._is_open(kind):
            fields: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            data += self._close("completed") + self._open(kind, content=[], **fields)
            data += self._item_event("content_part.added", part=_part(kind, "", []))
        self._pieces.append(text)
        self._logprobs += event.logprobs
        extra = {"logprobs": _scored(event.logprobs)} if kind == "message" else {}
        return data + self._item_event(f"{_ITEM_TYPES[kind][1]}.delta", delta=text, **extra)

    def add_result(self, result: Result) -> None:
        """Add all of a result that was not streamed."""
        self.add(Event(0, reasoning=result.reasoning))
        self.add(Event(0, result.text, logprobs=result.logprobs))
        for index, call in enumerate(result.tool_calls):
            self.add(Event(0, tool_call=ToolCallDelta(index, call.id, call.name, call.arguments)))

    def finish(self, result: Result, reasoning_tokens: int) -> Parts:
        """Close the open item, and set the final status and usage."""
        status = "incomplete" if result.finish_reason == "length" else "completed"
        data = self._close(status)
        used = result.usage
        self.response["status"] = status
        self.response["usage"] = {
            "input_tokens": used.prompt_tokens,
            "input_tokens_details": {"cached_tokens": used.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": used.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": min(reasoning_tokens, used.completion_tokens)},
            "total_tokens": used.total_tokens,
        }
        if status == "incomplete":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self.response["completed_at"] = int(time.time())
        return data + self._event(status, response=self.response)

    def fail(self, error: Exception) -> Parts:
        """Close the open item, and mark the response as failed."""
        data = self._close("incomplete")
        self.response |= {
            "status": "failed",
            "error": {"code": "server_error", "message": describe_error(error)[1]["message"]},
        }
        return data + self._event("failed", response=self.response)

    def without_logprobs(self) -> Json:
        """Return the response with its lists of logprobs left empty."""
        output = [
            item | {"content": [item["content"][0] | {"logprobs": []}]} if item["type"] == "message" else item
            for item in self._output
        ]
        return self.response | {"output": output}

    def _is_open(self, kind: str) -> bool:
        return self._item is not None and self._item["type"] == kind

    def _add_call(self, call: ToolCallDelta) -> Parts:
        data = self._close("completed") + self._open_call(call) if call.id else []
        assert self._item is not None
        text = self._input.feed(call.arguments) if self._input else call.arguments
        self._pieces.append(text)
        return data + self._item_event(f"{_ITEM_TYPES[self._item['type']][1]}.delta", delta=text)

    def _open_call(self, call: ToolCallDelta) -> Parts:
        """Open the item for a call, under the name, namespace and type that the client gave its tool."""
        tool = self._tools.get(call.name or "")
        fields = {"call_id": call.id, "name": tool.name if tool else call.name}
        if tool and tool.namespace:
            fields["namespace"] = tool.namespace
        self._input = InputDecoder() if tool and tool.is_custom else None
        if self._input:
            return self._open("custom_tool_call", **fields, input="")
        return self._open("function_call", **fields, arguments="")

    def _open(self, kind: str, /, **fields: Any) -> Parts:
        id = f"{_ITEM_TYPES[kind][0]}_{secrets.token_hex(12)}"
        self._item = {"type": kind, "id": id, "status": "in_progress", **fields}
        return self._event("output_item.added", output_index=len(self._output), item=self._item)

    def _close(self, status: str) -> Parts:
        if (item := self._item) is None:
            return []
        kind, text = item["type"], "".join(self._pieces)
        done = f"{_ITEM_TYPES[kind][1]}.done"
        if kind == "function_call":
            item["arguments"] = text
            data = self._item_event(done, arguments=text, name=item["name"])
        elif kind == "custom_tool_call":
            item["input"] = text
            data = self._item_event(done, input=text)
        else:
            item["content"] = [_part(kind, text, self._logprobs)]
            data = self._item_event(
                done, text=text, **({"logprobs": _scored(self._logprobs)} if kind == "message" else {})
            )
            data += self._item_event("content_part.done", part=item["content"][0])
        item["status"] = status
        data += self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._item, self._pieces, self._logprobs = None, [], []
        return data

    def _item_event(self, name: str, /, **fields: Any) -> Parts:
        assert self._item is not None
        part = {"content_index": 0} if "content" in self._item else {}
        return self._event(name, item_id=self._item["id"], output_index=len(self._output), **part, **fields)

    def _event(self, name: str, /, **fields: Any) -> Parts:
        kind = f"response.{name}"
        return sse_parts({"type": kind, "sequence_number": next(self._sequence_numbers), **fields}, kind)


def _scored(entries: list[Logprob]) -> LazyList | list[Json]:
    return LazyList(scored_token, entries) if entries else []


def _part(kind: str, text: str, logprobs: list[Logprob]) -> Json:
    part = {"type": _ITEM_TYPES[kind][1], "text": text}
    return {**part, "annotations": [], "logprobs": _scored(logprobs)} if kind == "message" else part
