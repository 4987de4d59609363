"""Folds a chat's events into a response, and tells each step as the events of the Responses API."""

from __future__ import annotations

import itertools
import secrets
import time
from typing import Any

from llamasrv import Event, Result, ToolCallDelta
from llamasrv.api.wire import scored_tokens
from llamasrv.server.replies import Json, describe, sse
from llamasrv.server.responses.request import ResponseBody, function_tools

# By the type of an item: the prefix of its id, and the name of its content in events.
_KINDS = {
    "message": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "function_call": ("fc", "function_call_arguments"),
}
_ECHOED = (
    *("instructions", "previous_response_id", "max_output_tokens", "max_tool_calls", "temperature", "top_p"),
    *("top_logprobs", "reasoning"),
)


class Reply:
    """One item is open at a time. It is announced before its deltas, and closed before the next."""

    def __init__(self, model: str, body: ResponseBody) -> None:
        self._output: list[Json] = []
        self._item: Json | None = None
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._numbers = itertools.count()
        wanted = body.get("text", {}).get("format") or {"type": "text"}
        self.response: Json = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: body.get(name) for name in _ECHOED},
            "tools": [{"type": "function", **tool} for tool in function_tools(body)],
            "tool_choice": body.get("tool_choice", "auto"),
            "parallel_tool_calls": body.get("parallel_tool_calls", True),
            "text": {"format": {"name": "output", **wanted} if wanted["type"] == "json_schema" else wanted},
            "metadata": body.get("metadata", {}),
            "store": body.get("store", True),
            "truncation": "disabled",
        }

    def start(self) -> bytes:
        return self._event("created", response=self.response) + self._event("in_progress", response=self.response)

    def add(self, event: Event) -> bytes:
        call = event.tool_call
        if call:
            kind, text = "function_call", call.arguments
        elif event.reasoning:
            kind, text = "reasoning", event.reasoning
        elif event.text or (event.logprobs and self._is_open("message")):
            kind, text = "message", event.text
        else:
            self._logprobs += scored_tokens(event.logprobs)
            return b""
        news = b""
        if not self._is_open(kind) or (call and call.id):
            news += self._close("completed") + self._open(kind, call)
        self._pieces.append(text)
        scored = scored_tokens(event.logprobs)
        self._logprobs += scored
        extra = {"logprobs": scored} if kind == "message" else {}
        return news + self._about_item(f"{_KINDS[kind][1]}.delta", delta=text, **extra)

    def add_whole(self, result: Result) -> None:
        self.add(Event(0, reasoning=result.reasoning))
        self.add(Event(0, result.text, logprobs=result.logprobs))
        for index, call in enumerate(result.tool_calls):
            self.add(Event(0, tool_call=ToolCallDelta(index, call.id, call.name, call.arguments)))

    def finish(self, result: Result, reasoning_tokens: int) -> bytes:
        status = "incomplete" if result.finish_reason == "length" else "completed"
        news = self._close(status)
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
        return news + self._event(status, response=self.response)

    def fail(self, error: Exception) -> bytes:
        news = self._close("incomplete")
        self.response |= {
            "status": "failed",
            "error": {"code": "server_error", "message": describe(error)[1]["message"]},
        }
        return news + self._event("failed", response=self.response)

    def _is_open(self, kind: str) -> bool:
        return self._item is not None and self._item["type"] == kind

    def _open(self, kind: str, call: ToolCallDelta | None) -> bytes:
        item: Json = {"type": kind, "id": f"{_KINDS[kind][0]}_{secrets.token_hex(12)}", "status": "in_progress"}
        if call:
            item |= {"call_id": call.id, "name": call.name, "arguments": ""}
        elif kind == "message":
            item |= {"content": [], "role": "assistant"}
        else:
            item |= {"content": [], "summary": []}
        self._item = item
        news = self._event("output_item.added", output_index=len(self._output), item=item)
        return news if call else news + self._about_item("content_part.added", part=_part(kind, "", []))

    def _close(self, status: str) -> bytes:
        if (item := self._item) is None:
            return b""
        kind, text = item["type"], "".join(self._pieces)
        done = f"{_KINDS[kind][1]}.done"
        if kind == "function_call":
            item["arguments"] = text
            news = self._about_item(done, arguments=text, name=item["name"])
        else:
            item["content"] = [_part(kind, text, self._logprobs)]
            news = self._about_item(done, text=text, **({"logprobs": self._logprobs} if kind == "message" else {}))
            news += self._about_item("content_part.done", part=item["content"][0])
        item["status"] = status
        news += self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._item, self._pieces, self._logprobs = None, [], []
        return news

    def _about_item(self, name: str, /, **fields: Any) -> bytes:
        assert self._item is not None
        part = {"content_index": 0} if "content" in self._item else {}
        return self._event(name, item_id=self._item["id"], output_index=len(self._output), **part, **fields)

    def _event(self, name: str, /, **fields: Any) -> bytes:
        kind = f"response.{name}"
        return sse({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)


def _part(kind: str, text: str, logprobs: list[Json]) -> Json:
    part = {"type": _KINDS[kind][1], "text": text}
    return {**part, "annotations": [], "logprobs": logprobs} if kind == "message" else part
