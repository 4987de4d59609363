"""A request in the terms of the Responses API becomes a chat."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Required

from pydantic import Field, with_config
from typing_extensions import TypedDict

from llamasrv import JsonSchema
from llamasrv.api.options import MOST_ALTERNATIVES, ChatOptions, LoraScale
from llamasrv.errors import RequestError
from llamasrv.native._options import STRICT_KEYS, only
from llamasrv.native.sampling import SamplingOptions
from llamasrv.server.openai_shared import Ignored, NamedSchema, schema_form
from llamasrv.server.replies import Json

LOGPROBS = "message.output_text.logprobs"


class TextFormat(NamedSchema, total=False):
    type: Required[Literal["text", "json_object", "json_schema"]]


@with_config(STRICT_KEYS)
class TextConfig(TypedDict, total=False):
    format: TextFormat | None
    verbosity: Literal["medium"] | None


@with_config(STRICT_KEYS)
class Reasoning(TypedDict, total=False):
    effort: str | None
    summary: Annotated[str | None, Field(description="The thinking comes whole, as `content`, and has no summary.")]
    context: Literal["auto"] | None
    mode: Literal["standard"] | None


class NamedFunction(TypedDict):
    type: Literal["function"]
    name: str


@with_config(STRICT_KEYS)
class ResponseBody(SamplingOptions, total=False):
    input: Annotated[str | list[dict[str, Any]], Field(examples=["Hello"])]
    model: str
    instructions: str
    previous_response_id: str
    store: bool
    stream: bool
    max_output_tokens: Annotated[int, Field(ge=0)]
    tools: list[dict[str, Any]]
    tool_choice: Literal["auto", "none", "required"] | NamedFunction
    parallel_tool_calls: bool
    text: TextConfig
    reasoning: Reasoning
    include: list[str]
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
    metadata: dict[str, str]
    truncation: Literal["disabled"]
    background: Literal[False]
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


def function_tools(body: ResponseBody) -> list[Json]:
    """Agents offer hosted tools, such as web search, whatever the server. They work without them."""
    return [tool for tool in body.get("tools", []) if tool.get("type", "function") == "function"]


def output_form(body: ResponseBody) -> JsonSchema | None:
    wanted = body.get("text", {}).get("format")
    return schema_form(wanted) if wanted and wanted["type"] != "text" else None


def chat_options(body: ResponseBody) -> ChatOptions:
    choice = body.get("tool_choice", "auto")
    translated = {
        "max_tokens": body.get("max_output_tokens"),
        "tools": [{"type": "function", "function": tool} for tool in function_tools(body)],
        "tool_choice": choice if isinstance(choice, str) else {"type": "function", "function": choice},
        "reasoning_effort": body.get("reasoning", {}).get("effort"),
        "logprobs": body.get("top_logprobs") or (0 if LOGPROBS in body.get("include", []) else None),
    }
    return only(ChatOptions, {**body, **translated})


def input_items(body: ResponseBody) -> list[Json]:
    given = body.get("input", [])
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def chat_messages(body: ResponseBody, earlier: list[Json], items: list[Json]) -> list[Json]:
    if not earlier and not items:
        raise RequestError("input must be a string or a list of at least one item.", "input")
    chat: list[Json] = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    for index, item in enumerate([*earlier, *items], -len(earlier)):
        _add(chat, item, f"input[{index}]")
    return chat


def _add(chat: list[Json], item: Json, place: str) -> None:
    def turn() -> Json:
        # The thinking, the text and the calls of one turn are items apart here, and one message in a template.
        if not chat or chat[-1]["role"] != "assistant":
            chat.append({"role": "assistant", "content": []})
        return chat[-1]

    match {"type": "message", **item}:
        case {"type": "message", "role": "assistant", "content": content}:
            turn()["content"] += _parts(content, f"{place}.content")
        case {"type": "message", "role": "user" | "system" | "developer" as role, "content": content}:
            chat.append({"role": role, "content": _parts(content, f"{place}.content")})
        case {"type": "reasoning"}:
            thoughts = _parts(item.get("content") or item.get("summary") or "", f"{place}.content")
            turn()["reasoning_content"] = "\n".join(part.get("text", "") for part in thoughts)
        case {"type": "function_call", "call_id": str(id), "name": str(name), "arguments": str(arguments)}:
            call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            turn().setdefault("tool_calls", []).append(call)
        case {"type": "function_call_output", "call_id": str(id), "output": output}:
            chat.append({"role": "tool", "tool_call_id": id, "content": _parts(output, f"{place}.output")})
        case _:
            raise RequestError(
                f"{place}, of type {str(item.get('type', 'message'))[:40]!r}, is unsupported or lacks a field. "
                "Supported: message (role, content), reasoning, function_call (call_id, name, arguments) "
                "and function_call_output (call_id, output).",
                place,
            )


def _parts(content: Any, place: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise RequestError(f"{place} must be a string or a list of parts.", place)
    return [_part(part, f"{place}[{index}]") for index, part in enumerate(content)]


def _part(part: Any, place: str) -> Json:
    match part:
        case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url, "detail": part.get("detail")}}
    raise RequestError(f"{place} is neither text nor an input_image with an image_url, as only those work.", place)
