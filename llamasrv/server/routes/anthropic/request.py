"""A request in Anthropic's terms becomes a chat."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Required

from pydantic import Field, with_config
from typing_extensions import TypedDict

from llamasrv import JsonSchema
from llamasrv.api.options import ChatOptions, LoraScale, StopString
from llamasrv.errors import RequestError
from llamasrv.native._options import STRICT_KEYS, only
from llamasrv.native.sampling import SamplingOptions
from llamasrv.server.openai_shared import Ignored
from llamasrv.server.replies import Json

Content = str | list[dict[str, Any]]


class InputMessage(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: Content


class ClientTool(TypedDict, total=False):
    type: Literal["custom"] | None
    name: Required[str]
    description: str | None
    input_schema: Required[dict[str, Any]]
    strict: bool | None
    defer_loading: Literal[False]
    cache_control: Ignored
    eager_input_streaming: Ignored


class ToolChoice(TypedDict, total=False):
    type: Required[Literal["auto", "any", "tool", "none"]]
    name: str
    disable_parallel_tool_use: bool


class Thinking(TypedDict, total=False):
    type: Required[Literal["enabled", "disabled", "adaptive"]]
    budget_tokens: Annotated[int, Field(ge=0)]
    display: Literal["summarized", "omitted"] | None


class OutputFormat(TypedDict):
    type: Literal["json_schema"]
    schema: dict[str, Any]


@with_config(STRICT_KEYS)
class OutputConfig(TypedDict, total=False):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None
    format: OutputFormat | None


@with_config(STRICT_KEYS)
class CountBody(TypedDict, total=False):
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


@with_config(STRICT_KEYS)
class MessagesBody(CountBody, SamplingOptions, total=False):
    max_tokens: Required[Annotated[int, Field(ge=0, examples=[64])]]
    stop_sequences: Annotated[list[StopString], Field(max_length=256)]
    stream: bool
    cache_salt: str
    lora_scale: LoraScale
    metadata: Ignored
    service_tier: Ignored
    inference_geo: Ignored


def output_form(body: CountBody) -> JsonSchema | None:
    wanted = body.get("output_config", {}).get("format")
    return JsonSchema(wanted["schema"]) if wanted else None


def chat_options(body: CountBody) -> ChatOptions:
    given: Json = {**body}
    choice = body.get("tool_choice") or ToolChoice(type="auto")
    choices = {"any": "required", "tool": {"type": "function", "function": {"name": choice.get("name", "")}}}
    given["tool_choice"] = choices.get(choice["type"], choice["type"])
    given["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
    given["tools"] = [
        {"type": "function", "function": {**tool, "parameters": tool["input_schema"]}} for tool in body.get("tools", [])
    ]
    given["stop"] = given.get("stop_sequences")
    effort = body.get("output_config", {}).get("effort")
    given["reasoning_effort"] = "xhigh" if effort == "max" else effort
    if thinking := body.get("thinking"):
        if thinking["type"] == "disabled":
            given["reasoning_effort"] = "none"
        else:
            given["reasoning_budget"] = thinking.get("budget_tokens")
            given["chat_template_kwargs"] = {"enable_thinking": True, **body.get("chat_template_kwargs", {})}
    return only(ChatOptions, given)


def chat_messages(body: CountBody) -> list[Json]:
    system = body.get("system")
    chat: list[Json] = [{"role": "system", "content": _parts(system, "system")}] if system else []
    for index, message in enumerate(body["messages"]):
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        for position, block in enumerate(blocks):
            _add(chat, message["role"], block, f"messages[{index}].content[{position}]")
    return chat


def refuse_prefill(body: MessagesBody) -> None:
    if body["messages"][-1]["role"] == "assistant":
        advice = "End with a user message, and use output_config.format to shape the reply."
        raise RequestError(f"Continuing an assistant message (prefill) is not supported. {advice}", "messages")


def _add(chat: list[Json], role: str, block: Json, place: str) -> None:
    def turn() -> Json:
        # Anthropic joins neighbouring messages of one role, and many templates insist on that.
        if not chat or chat[-1]["role"] != role:
            chat.append({"role": role, "content": []})
        elif isinstance(chat[-1]["content"], str):
            chat[-1]["content"] = [{"type": "text", "text": chat[-1]["content"]}]
        return chat[-1]

    match role, block:
        case _, {"type": "text", "text": str()}:
            turn()["content"].append(block)
        case "user", {"type": "image"}:
            turn()["content"].append(_part(block, place))
        case "assistant", {"type": "thinking", "thinking": str(thought)}:
            turn()["reasoning_content"] = thought
        case "assistant", {"type": "redacted_thinking"}:
            turn()  # Only Anthropic can read it.
        case "assistant", {"type": "tool_use", "id": str(id), "name": str(name), "input": dict(arguments)}:
            call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            turn().setdefault("tool_calls", []).append(call)
        case "user", {"type": "tool_result", "tool_use_id": str(id)}:
            parts = _parts(block.get("content") or "", f"{place}.content")
            if block.get("is_error"):
                text = parts.pop(0)["text"] if parts[0]["type"] == "text" else ""
                parts.insert(0, {"type": "text", "text": f"Error: {text}"})
            chat.append({"role": "tool", "tool_call_id": id, "content": parts})
        case _:
            raise _refusal(
                block, place, "text, the assistant's thinking and tool_use, and the user's image and tool_result"
            )


def _parts(content: Any, place: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise RequestError(f"{place} must be a string or a list of blocks.", place)
    return [_part(block, f"{place}[{index}]") for index, block in enumerate(content)]


def _part(block: Any, place: str) -> Json:
    match block:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return {"type": "image_url", "image_url": f"data:;base64,{data}"}
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return {"type": "image_url", "image_url": url}
        case _:
            raise _refusal(block, place, "text, and an image whose source is base64 or a url")


def _refusal(block: Any, place: str, supported: str) -> RequestError:
    kind = str(block.get("type") if isinstance(block, dict) else type(block).__name__)[:40]
    return RequestError(f"{place}, of type {kind!r}, is unsupported or lacks a field. Supported: {supported}.", place)
