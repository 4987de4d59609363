"""Translates a Messages API request into chat messages and options."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Required

from pydantic import Field
from typing_extensions import TypedDict

from llamasrv import JsonSchema
from llamasrv._options import StrictDict, only
from llamasrv.api.options import ChatOptions, LoraScale, StopString
from llamasrv.errors import RequestError
from llamasrv.native.sampling.options import SamplingOptions
from llamasrv.server.http.responses import Json
from llamasrv.server.protocol.fields import Ignored, Unsupported, hosted_as_text, refused

Content = str | list[dict[str, Any]]

# Claude Code starts its system prompt with this line, for Anthropic's servers. Its values change with each
# request, so nothing after it could come from the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w-]+=[^;\r\n]*;?)*+\s*", re.IGNORECASE)
_BLOCKS = ("text", "image", "document", "search_result", "thinking", "tool_use", "tool_result")
_HOSTED_USER_BLOCKS = ("container_upload", "mcp_tool_result")


class InputMessage(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: Content


class ClientTool(TypedDict, total=False):
    type: Annotated[str | None, Field(description="Anthropic's own tools, of any type but `custom`, are skipped.")]
    name: str
    description: str | None
    input_schema: dict[str, Any]
    strict: bool | None
    defer_loading: Annotated[bool | None, Field(description="Accepted, but the model sees every tool.")]
    cache_control: Ignored
    eager_input_streaming: Ignored


class ToolChoice(TypedDict, total=False):
    type: Required[Literal["auto", "any", "tool", "none"]]
    name: str
    disable_parallel_tool_use: bool


class Thinking(TypedDict, total=False):
    type: Required[Annotated[str, Field(description="Any but `disabled` turns thinking on.", examples=["adaptive"])]]
    budget_tokens: Annotated[int | None, Field(ge=0)]
    display: Annotated[str | None, Field(description="With any but `omitted`, the thinking is returned whole.")]


class OutputFormat(TypedDict):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(StrictDict, total=False):
    effort: Annotated[str | None, Field(description="`low`, `medium`, `high`, `xhigh` or `max`.")]
    format: OutputFormat | None


class CountBody(StrictDict, total=False):
    messages: Required[
        Annotated[list[InputMessage], Field(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])]
    ]
    model: str
    system: Content
    tools: list[ClientTool]
    tool_choice: ToolChoice
    thinking: Thinking
    output_config: OutputConfig
    chat_template_kwargs: dict[str, Any]
    cache_control: Ignored
    speed: Ignored
    thread: Annotated[Unsupported, refused("Send the whole conversation in messages.")]
    compaction: Annotated[Unsupported, refused("Ask for a summary in a message.")]


class MessagesBody(CountBody, SamplingOptions, total=False):
    max_tokens: Required[Annotated[int, Field(ge=0, examples=[64])]]
    stop_sequences: Annotated[list[StopString], Field(max_length=256)]
    stream: bool
    cache_salt: str
    lora_scale: LoraScale
    metadata: Ignored
    service_tier: Ignored
    inference_geo: Ignored


def output_constraint(body: CountBody) -> JsonSchema | None:
    """Return the JSON schema constraint of `output_config.format`, if any."""
    wanted = body.get("output_config", {}).get("format")
    return JsonSchema(wanted["schema"]) if wanted else None


def ignored_fields(body: CountBody) -> list[str]:
    """Return the names of the fields that ask for something that the server does not do."""
    tools = body.get("tools", [])
    names = [f"tools.{str(tool['type'])[:40]}" for tool in tools if not _is_custom(tool)]
    if any(tool.get("defer_loading") for tool in tools):
        names.append("tools[].defer_loading")
    if thinking := body.get("thinking"):
        if thinking["type"] not in ("enabled", "disabled", "adaptive"):
            names.append("thinking.type")
        if thinking.get("display") not in (None, "summarized", "omitted"):
            names.append("thinking.display")
    return list(dict.fromkeys(names))


def chat_options(body: CountBody, chat: list[Json]) -> ChatOptions:
    """Translate the body, whose messages have become `chat`, into the options of the Python API."""
    given: Json = {**body}
    # A last message from the assistant is a prefill.
    given["continue_final_message"] = len(chat) > 1 and chat[-1]["role"] == "assistant" and "tool_calls" not in chat[-1]
    choice = body.get("tool_choice") or ToolChoice(type="auto")
    choices = {"any": "required", "tool": {"type": "function", "function": {"name": choice.get("name", "")}}}
    given["tool_choice"] = choices.get(choice["type"], choice["type"])
    given["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
    given["tools"] = _functions(body.get("tools", []))
    given["stop"] = given.get("stop_sequences")
    given["reasoning_effort"] = body.get("output_config", {}).get("effort")
    if thinking := body.get("thinking"):
        if thinking["type"] == "disabled":
            given["reasoning_effort"] = "none"
        else:
            given["reasoning_budget"] = thinking.get("budget_tokens")
            given["chat_template_kwargs"] = {"enable_thinking": True, **body.get("chat_template_kwargs", {})}
    given.pop("system", None)  # It is among the messages.
    return only(ChatOptions, given)


def _is_custom(tool: ClientTool) -> bool:
    return tool.get("type") in (None, "custom")


def _functions(tools: list[ClientTool]) -> list[Json]:
    """Translate the client's tools. An agent works without Anthropic's own, unless it has no others."""
    functions = []
    for index, tool in enumerate(tools):
        if not _is_custom(tool):
            continue
        if missing := next((field for field in ("name", "input_schema") if field not in tool), None):
            raise RequestError(f"tools[{index}].{missing}: Field required", f"tools[{index}].{missing}")
        functions.append({"type": "function", "function": {**tool, "parameters": tool["input_schema"]}})
    if tools and not functions:
        # Claude Code's web search is such a request, and would take the model's inventions for results.
        advice = "Anthropic's own tools do not run here. Give a tool with an input_schema."
        raise RequestError(f"tools[0].type is {str(tools[0]['type'])[:40]!r}, and {advice}", "tools[0].type")
    return functions


def chat_messages(body: CountBody) -> list[Json]:
    """Translate the system prompt and the content blocks into chat messages."""
    system = _parts(body.get("system", []), "system")
    if system and system[0]["type"] == "text":
        text = _BILLING_LINE.sub("", system[0]["text"])
        system[:1] = [_text(text)] if text else []
    chat: list[Json] = [{"role": "system", "content": system}] if system else []
    for index, message in enumerate(body["messages"]):
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        for position, block in enumerate(blocks):
            _add_block(chat, message["role"], block, f"messages[{index}].content[{position}]")
    return chat


def refuse_unanswered_calls(chat: list[Json]) -> None:
    """Raise if the conversation ends with tool calls, which can be neither continued nor answered."""
    if chat and "tool_calls" in chat[-1]:
        raise RequestError("The last message has a tool_use block. Follow it with its tool_result.", "messages")


def _add_block(chat: list[Json], role: str, block: Json, path: str) -> None:
    """Add one content block to `chat`. `path` is its position in the body, for error messages."""

    def current_message() -> Json:
        # Anthropic merges consecutive messages of one role, and many templates insist on that.
        if not chat or chat[-1]["role"] != role:
            chat.append({"role": role, "content": []})
        elif isinstance(chat[-1]["content"], str):
            chat[-1]["content"] = [{"type": "text", "text": chat[-1]["content"]}]
        return chat[-1]

    match role, block:
        case _, {"type": "text", "text": str()}:
            current_message()["content"].append(block)
        case "user", {"type": "image" | "document" | "search_result"}:
            current_message()["content"] += _block_parts(block, path)
        case "system", {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
            current_message()["content"].append(_text(f"The tool {name} is now available."))
        case "system", {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
            current_message()["content"].append(_text(f"The tool {name} is no longer available."))
        case "assistant", {"type": "thinking", "thinking": str(thought)}:
            current_message()["reasoning_content"] = thought
        case "assistant", {"type": "redacted_thinking"}:
            current_message()  # Only Anthropic can read it.
        case "assistant", {"type": "tool_use", "id": str(id), "name": str(name), "input": dict(arguments)}:
            call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            current_message().setdefault("tool_calls", []).append(call)
        case "user", {"type": "tool_result", "tool_use_id": str(id)}:
            parts = _parts(block.get("content") or "", f"{path}.content")
            if block.get("is_error"):
                text = parts.pop(0)["text"] if parts[0]["type"] == "text" else ""
                parts.insert(0, {"type": "text", "text": f"Error: {text}"})
            chat.append({"role": "tool", "tool_call_id": id, "content": parts})
        case _, {"type": str(kind)} if kind not in _BLOCKS and (role == "assistant" or kind in _HOSTED_USER_BLOCKS):
            current_message()["content"].append(hosted_as_text(block))
        case _:
            users = "the user's image, document, search_result and tool_result"
            raise _unsupported(block, path, f"text, the assistant's thinking and tool_use, and {users}")


def _parts(content: Any, path: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise RequestError(f"{path} must be a string or a list of blocks.", path)
    return [part for index, block in enumerate(content) for part in _block_parts(block, f"{path}[{index}]")]


def _block_parts(block: Any, path: str) -> list[Json]:
    match block:
        case {"type": "text", "text": str(text)}:
            return [_text(text)]
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return _document(block, [_text(text.removeprefix("\ufeff"))])
        case {"type": "document", "source": {"type": "content", "content": content}}:
            return _document(block, _parts(content, f"{path}.source.content"))
        case {"type": "document"}:
            return _document(block, [{"type": "file"}])
        case {"type": "image", "source": {"type": "file"}}:
            return [{"type": "file"}]
        case {"type": "search_result", "content": content}:
            return _document(block, _parts(content, f"{path}.content"))
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [_text(f"The tool {name} is now available.")]
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return [{"type": "image_url", "image_url": f"data:;base64,{data}"}]
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return [{"type": "image_url", "image_url": url}]
        case _:
            raise _unsupported(block, path, "text, document, and an image whose source is base64 or a url")


def _document(block: Json, parts: list[Json]) -> list[Json]:
    """Set a document's `parts` apart from the text around them, under its title, source and context."""
    labels = [(name, block.get(name)) for name in ("title", "source", "context")]
    heading = [_text(f"{name.capitalize()}: {value}") for name, value in labels if value and isinstance(value, str)]
    return [_text("<document>"), *heading, *parts, _text("</document>")]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _unsupported(block: Any, path: str, supported: str) -> RequestError:
    kind = str(block.get("type") if isinstance(block, dict) else type(block).__name__)[:40]
    return RequestError(f"{path}, of type {kind!r}, is unsupported or lacks a field. Supported: {supported}.", path)
