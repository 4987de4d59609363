"""Translates the bodies of `/api/chat` and `/api/generate` into chat messages and options."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Annotated, Any, Literal, Required

from fastapi import Request
from pydantic import Field, StrictInt
from pydantic_core import from_json, to_json
from typing_extensions import TypedDict

from llamasrv import JsonSchema
from llamasrv._options import checked
from llamasrv.api.options import MAX_TOP_LOGPROBS
from llamasrv.errors import RequestError
from llamasrv.server.http.request_context import request_context
from llamasrv.server.http.responses import Json
from llamasrv.server.protocol.fields import ANY_OBJECT, logprobs_option
from llamasrv.server.protocol.ignored import note_ignored
from llamasrv.server.routes.ollama.protocol import ModelFields, read_options

# The options that have the same name and meaning in the Python API.
SHARED_OPTIONS = (
    *("seed", "temperature", "top_k", "top_p", "min_p", "typical_p", "mirostat", "mirostat_tau", "mirostat_eta"),
    *("repeat_last_n", "repeat_penalty", "presence_penalty", "frequency_penalty", "stop"),
)
# Ollama takes any value of these, and treats one outside this range as the nearest end.
_CLAMPED = {"temperature": (0, 100), "top_p": (0, 1), "min_p": (0, 1)}
_EFFORTS: dict[object, str] = {True: "medium", False: "none"}

NeverTrimmed = Annotated[bool, Field(description="Ignored if true: a prompt that is too long is an error.")]


class OllamaFunction(TypedDict, total=False):
    name: Required[str]
    arguments: dict[str, Any] | str | None
    index: int | None


class OllamaToolCall(TypedDict, total=False):
    function: Required[OllamaFunction]
    id: str | None
    type: str | None


class OllamaMessage(TypedDict, total=False):
    role: Required[str]
    content: str | None
    thinking: str | None
    images: Annotated[list[str] | None, Field(description="Each in base64.")]
    tool_calls: list[OllamaToolCall] | None
    tool_name: str | None
    tool_call_id: str | None


class GenerationFields(ModelFields, total=False):
    stream: Annotated[bool, Field(description="Default: true.")]
    format: Literal["", "json"] | dict[str, Any]
    think: bool | Literal["low", "medium", "high", "max"]
    logprobs: bool
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
    truncate: NeverTrimmed
    shift: NeverTrimmed


class OllamaChatBody(GenerationFields, total=False):
    messages: Annotated[list[OllamaMessage], Field(examples=[[{"role": "user", "content": "Hello"}]])]
    tools: list[dict[str, Any]]


class OllamaGenerateBody(GenerationFields, total=False):
    prompt: Annotated[str, Field(examples=["Hello"])]
    suffix: Annotated[str, Field(description="The text after the reply, for fill-in-the-middle.")]
    system: str
    images: list[str]
    raw: Annotated[bool, Field(description="Apply no chat template.")]
    template: Annotated[str, Field(description="Only `{{ .Prompt }}`, which is the same as `raw`.")]
    context: Annotated[list[StrictInt], Field(description="The `context` of an earlier reply, to continue from.")]


class _Limit(TypedDict):
    num_predict: int


def generation_options(request: Request, body: GenerationFields) -> Json:
    """Translate `options` and the logprob fields into the options of the Python API, and report what is ignored."""
    options = read_options(request, body, (*SHARED_OPTIONS, "num_predict"))
    for name, (low, high) in _CLAMPED.items():
        if isinstance(options.get(name), int | float):
            options[name] = min(max(options[name], low), high)
    note_ignored(request, *filter(body.get, ("truncate", "shift")))
    if (limit := checked(_Limit, {"num_predict": options.pop("num_predict", 0)})["num_predict"]) > 0:
        options["max_tokens"] = limit
    if (logprobs := logprobs_option(body)) is not None:
        options["logprobs"] = logprobs
    return options


def reasoning_effort(body: GenerationFields) -> str | None:
    """Translate `think`."""
    return _EFFORTS.get(body["think"], str(body["think"])) if "think" in body else None


def output_constraint(request: Request, body: GenerationFields) -> JsonSchema | None:
    """Return the constraint of `format`, if any, and have the request prepared where those are compiled."""
    if (wanted := body.get("format", "")) == "":
        return None
    request_context(request).executor = request.app.state.executors["constrained"]
    return JsonSchema(wanted if isinstance(wanted, dict) else ANY_OBJECT, strict=False)


def chat_messages(messages: list[OllamaMessage]) -> list[Json]:
    """Translate messages into OpenAI's format.

    Most clients send no call ids, and a result names only its tool. Ids made from positions are the same in every turn.
    """
    chat = []
    unanswered = defaultdict[str, deque[str]](deque)
    for index, given in enumerate(messages):
        message: Json = {"role": given["role"].lower(), "content": _content(given)}
        message["reasoning_content"] = given.get("thinking")
        if calls := given.get("tool_calls"):
            message["tool_calls"] = [
                {**call, "id": call.get("id") or f"call_{index}_{position}"} for position, call in enumerate(calls)
            ]
            unanswered.clear()
            for call in message["tool_calls"]:
                unanswered[call["function"]["name"]].append(call["id"])
        elif message["role"] == "tool":
            waiting = unanswered[given.get("tool_name") or ""]
            message["tool_call_id"] = given.get("tool_call_id") or (waiting.popleft() if waiting else None)
            message["name"] = given.get("tool_name") or None
        chat.append(message)
    return chat


def _content(message: OllamaMessage) -> str | list[Json]:
    text = message.get("content") or ""
    if not (images := message.get("images")):
        return text
    urls = [image if image.startswith("data:") else f"data:;base64,{image}" for image in images]
    return [*({"type": "image_url", "image_url": url} for url in urls), {"type": "text", "text": text}]


def is_prefill(messages: list[OllamaMessage]) -> bool:
    """Return whether the last message is the start of the assistant's reply."""
    last = messages[-1]
    return last["role"].lower() == "assistant" and bool(last.get("content")) and not last.get("tool_calls")


def is_raw(body: OllamaGenerateBody) -> bool:
    """Return whether the prompt is to run without a template. Raises for fields that cannot be honoured."""
    template = body.get("template", "")
    if template and template.replace(" ", "") != "{{.Prompt}}":
        advice = "Leave it out to use the model's own, or send the whole prompt with raw."
        raise RequestError(f"template is not supported, as it is in Go's syntax. {advice}", "template")
    raw = bool(template or body.get("raw"))
    if raw and (refused := [name for name in ("system", "context", "images") if body.get(name)]):
        raise RequestError(f"A raw prompt cannot have {refused[0]}, which needs the chat template.", refused[0])
    return raw


def conversation(body: OllamaGenerateBody) -> list[OllamaMessage]:
    """Return the messages of a request to generate: those in its `context`, and its prompt."""
    messages = _decode_context(body["context"]) if body.get("context") else []
    if system := body.get("system"):
        messages = [OllamaMessage(role="system", content=system), *(m for m in messages if m["role"] != "system")]
    return [*messages, OllamaMessage(role="user", content=body["prompt"], images=body.get("images"))]


def encode_context(messages: list[OllamaMessage], reply: str) -> list[int]:
    """Return the `context` from which a later request continues the conversation.

    Clients only hand it back. It holds the bytes of the messages, and not tokens as Ollama's does, so that the next
    prompt is rendered like any other chat.
    """
    return list(to_json([*((m["role"], m["content"]) for m in messages), ("assistant", reply)]))


def _decode_context(context: list[int]) -> list[OllamaMessage]:
    try:
        pairs = from_json(bytes(context))
        if all(isinstance(role, str) and isinstance(content, str) for role, content in pairs):
            return [OllamaMessage(role=role, content=content) for role, content in pairs]
    except (ValueError, TypeError):
        pass
    raise RequestError("context must be that of an earlier reply from this server. Leave it out.", "context")
