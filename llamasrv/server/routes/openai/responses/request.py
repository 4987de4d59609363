"""Translates a Responses API request into chat messages and options."""

from __future__ import annotations

import json
import re
from typing import Annotated, Any, Literal, Required

from pydantic import Field
from typing_extensions import TypedDict

from llamasrv import JsonSchema
from llamasrv._options import StrictDict, only
from llamasrv.api.options import MAX_TOP_LOGPROBS, ChatOptions, LoraScale
from llamasrv.chat.tools.toolset import MAX_TOOLS
from llamasrv.errors import RequestError
from llamasrv.native.sampling.options import SamplingOptions
from llamasrv.server.http.responses import Json
from llamasrv.server.protocol.fields import (
    Ignored,
    NamedSchema,
    Unsupported,
    hosted_as_text,
    refused,
    schema_constraint,
)
from llamasrv.server.routes.openai.responses.tools import ClientTools, function_name

LOGPROBS = "message.output_text.logprobs"
_ITEMS = ("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output")
_HOSTED_ITEM = re.compile(r"\w+_(call|output)|mcp_\w+|compaction")

Advice = Annotated[str | None, Field(description="Accepted, and not acted on.")]


class TextFormat(NamedSchema, total=False):
    type: Required[Literal["text", "json_object", "json_schema"]]


class TextConfig(StrictDict, total=False):
    format: TextFormat | None
    verbosity: Advice


class Reasoning(StrictDict, total=False):
    effort: str | None
    summary: Annotated[str | None, Field(description="The thinking comes whole, as `content`, and has no summary.")]
    context: Advice
    mode: Advice


class NamedTool(TypedDict, total=False):
    type: Required[Literal["function", "custom"]]
    name: Required[str]
    namespace: str | None


class AllowedTools(TypedDict, total=False):
    type: Required[Literal["allowed_tools"]]
    mode: Literal["auto", "required"]
    tools: Required[Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)]]


class ResponseBody(SamplingOptions, total=False):
    input: Annotated[str | list[dict[str, Any]], Field(examples=["Hello"])]
    model: str
    instructions: str
    previous_response_id: str
    store: bool
    stream: bool
    max_output_tokens: Annotated[int, Field(ge=0)]
    tools: list[dict[str, Any]]
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools
    parallel_tool_calls: bool
    text: TextConfig
    reasoning: Reasoning
    include: list[str]
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
    metadata: dict[str, str]
    truncation: Annotated[str, Field(description="Accepted, but input is never truncated.")]
    background: Literal[False]
    conversation: Annotated[Unsupported, refused("Use previous_response_id, or send the whole conversation as input.")]
    prompt: Annotated[Unsupported, refused("Send the prompt's text as instructions.")]
    reasoning_budget: int
    chat_template_kwargs: dict[str, Any]
    cache_salt: str
    lora_scale: LoraScale
    max_tool_calls: Annotated[int, Field(description="Limits hosted tools, of which none run.")]
    stream_options: Ignored
    user: Ignored
    service_tier: Ignored
    safety_identifier: Ignored
    storage_routing: Ignored
    prompt_cache_key: Ignored
    prompt_cache_options: Ignored
    prompt_cache_retention: Ignored


def ignored_advice(body: ResponseBody) -> list[str]:
    """Return the names of the advisory fields that ask for something other than what the server does."""
    reasoning = body.get("reasoning", {})
    differs = {
        "text.verbosity": body.get("text", {}).get("verbosity") not in (None, "medium"),
        "truncation": body.get("truncation", "disabled") != "disabled",
        "include": any(name != LOGPROBS for name in body.get("include", [])),
        "reasoning.summary": reasoning.get("summary") not in (None, "none"),
        "reasoning.context": reasoning.get("context") not in (None, "auto"),
        "reasoning.mode": reasoning.get("mode") not in (None, "standard"),
    }
    return [name for name, is_ignored in differs.items() if is_ignored]


def client_tools(body: ResponseBody, items: list[Json]) -> ClientTools:
    """Return the body's tools, and those that the conversation's `items` add."""
    added = [item.get("tools") for item in items if item.get("type") == "additional_tools"]
    return ClientTools(
        [*body.get("tools", []), *(tool for tools in added if isinstance(tools, list) for tool in tools)]
    )


def output_constraint(body: ResponseBody) -> JsonSchema | None:
    """Return the JSON schema constraint of `text.format`, if any."""
    wanted = body.get("text", {}).get("format")
    return schema_constraint(wanted) if wanted and wanted["type"] != "text" else None


def chat_options(body: ResponseBody, tools: ClientTools) -> ChatOptions:
    """Translate the body into the options of the Python API."""
    translated = {
        "max_tokens": body.get("max_output_tokens"),
        **tools.options(body.get("tool_choice", "auto")),
        "reasoning_effort": body.get("reasoning", {}).get("effort"),
        "logprobs": body.get("top_logprobs") or (0 if LOGPROBS in body.get("include", []) else None),
    }
    return only(ChatOptions, {**body, **translated})


def input_items(body: ResponseBody) -> list[Json]:
    """Return `input` as a list of items."""
    given = body.get("input", [])
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def item_references(items: list[Json]) -> dict[str, int]:
    """Return the id that each `item_reference` names, and its index. One may leave out its type."""
    references: dict[str, int] = {}
    for index, item in enumerate(items):
        kind = item.get("type") or ("message" if "role" in item else "item_reference")
        id = item.get("id")
        # Repeats would let a small body stand for a prompt of any size.
        if kind == "item_reference" and isinstance(id, str) and references.setdefault(id, index) != index:
            raise RequestError(f"input[{index}] refers to the same item as input[{references[id]}].", "input")
    return references


def chat_messages(body: ResponseBody, history: list[Json], items: list[Json]) -> list[Json]:
    """Translate the instructions, the stored `history` and the new `items` into chat messages."""
    if not history and not items:
        raise RequestError("input must be a string or a list of at least one item.", "input")
    chat: list[Json] = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    for index, item in enumerate([*history, *items], -len(history)):
        _add_item(chat, item, f"input[{index}]")
    return chat


def _add_item(chat: list[Json], item: Json, path: str) -> None:
    """Add one input item to `chat`. `path` is its position in the body, for error messages."""

    def assistant_message() -> Json:
        # A turn's reasoning, text and tool calls are separate items here, and one message in a chat template.
        if not chat or chat[-1]["role"] != "assistant":
            chat.append({"role": "assistant", "content": []})
        return chat[-1]

    def add_call(id: str, name: str, arguments: str) -> None:
        function = {"name": function_name(name, item.get("namespace")), "arguments": arguments}
        assistant_message().setdefault("tool_calls", []).append({"id": id, "type": "function", "function": function})

    match {**item, "type": item.get("type") or "message"}:
        case {"type": "message", "role": "assistant", "content": content}:
            assistant_message()["content"] += _parts(content, f"{path}.content")
        case {"type": "message", "role": "user" | "system" | "developer" as role, "content": content}:
            chat.append({"role": role, "content": _parts(content, f"{path}.content")})
        case {"type": "reasoning"}:
            thoughts = _parts(item.get("content") or item.get("summary") or "", f"{path}.content")
            assistant_message()["reasoning_content"] = "\n".join(part.get("text", "") for part in thoughts)
        case {"type": "function_call", "call_id": str(id), "name": str(name), "arguments": str(arguments)}:
            add_call(id, name, arguments)
        case {"type": "custom_tool_call", "call_id": str(id), "name": str(name), "input": str(text)}:
            add_call(id, name, json.dumps({"input": text}))
        case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(id), "output": output}:
            chat.append({"role": "tool", "tool_call_id": id, "content": _parts(output, f"{path}.output")})
        case {"type": "additional_tools", "tools": list()}:
            pass  # `client_tools` reads it.
        case {"type": str(kind)} if kind not in _ITEMS and _HOSTED_ITEM.fullmatch(kind):
            if kind.endswith(("_output", "_response")):
                chat.append({"role": "user", "content": [hosted_as_text(item)]})
            else:
                assistant_message()["content"].append(hosted_as_text(item))
        case _:
            raise RequestError(
                f"{path}, of type {str(item.get('type', 'message'))[:40]!r}, is unsupported or lacks a field. "
                "Supported: message (role, content), reasoning, function_call (call_id, name, arguments), "
                "custom_tool_call (call_id, name, input), function_call_output and custom_tool_call_output "
                "(call_id, output), additional_tools (tools) and item_reference (id).",
                path,
            )


def _parts(content: Any, path: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise RequestError(f"{path} must be a string or a list of parts.", path)
    return [_part(part, f"{path}[{index}]") for index, part in enumerate(content)]


def _part(part: Any, path: str) -> Json:
    match part:
        case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url, "detail": part.get("detail")}}
        case {"type": "input_file"} | {"type": "input_image", "file_id": str()}:
            return {"type": "file"}
        case {"type": "input_audio"}:
            return {"type": "input_audio"}
    raise RequestError(f"{path} is neither text nor an input_image with an image_url, as only those work.", path)
