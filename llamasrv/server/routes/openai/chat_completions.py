"""`/v1/chat/completions`."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal, Required

from fastapi import APIRouter, Request, Response
from pydantic import Field, with_config
from typing_extensions import TypedDict

from llamasrv import AsyncStream, Choice, Event
from llamasrv.api.options import MOST_ALTERNATIVES, ChatOptions, TurnOptions
from llamasrv.api.wire import chat_delta, chat_logprobs, envelope
from llamasrv.errors import RequestError
from llamasrv.native._options import STRICT_KEYS, only
from llamasrv.server import lookup
from llamasrv.server.bodies import documented, read_body
from llamasrv.server.openai_shared import (
    Ignored,
    WireFields,
    encoded,
    last_chunks,
    output_form,
    timings,
    usage,
)
from llamasrv.server.replies import Json, event_stream, json_reply, sse, unless_client_leaves

router = APIRouter()


@with_config(extra="ignore")
class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class Prediction(TypedDict):
    type: Literal["content"]
    content: str | list[TextPart]


@with_config(STRICT_KEYS)
class ChatBody(WireFields, TurnOptions, total=False):
    messages: Required[Annotated[list[dict[str, Any]], Field(examples=[[{"role": "user", "content": "Hello"}]])]]
    tools: list[dict[str, Any]]
    max_completion_tokens: Annotated[int, Field(ge=0)]
    logprobs: bool
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
    prediction: Prediction
    modalities: list[Literal["text"]]
    verbosity: Literal["medium"]
    metadata: Ignored
    store: Ignored
    service_tier: Ignored
    safety_identifier: Ignored
    prompt_cache_key: Ignored
    prompt_cache_options: Ignored
    prompt_cache_retention: Ignored


@router.post("/v1/chat/completions", openapi_extra=documented(ChatBody))
async def create_chat_completion(request: Request) -> Response:
    """OpenAI's chat completions, with llama.cpp's samplers as further fields."""
    body = await read_body(request, ChatBody)
    model, llm, scope = await lookup.generator(request, body)
    stream = llm.aio.stream(body["messages"], output=output_form(body), **_options(body, scope))
    if body.get("stream"):
        head = envelope("chatcmpl", "chat.completion.chunk", model)
        return event_stream(request, _chunks(await stream, head, body))
    result = await unless_client_leaves(request, stream.wait())
    choices = [_choice(index, choice, body) for index, choice in enumerate(result.choices)]
    head = envelope("chatcmpl", "chat.completion", model)
    return json_reply({**head, "choices": choices, "usage": usage(result), "timings": timings(result)})


def _options(body: ChatBody, scope: lookup.Scope) -> ChatOptions:
    if body.get("top_logprobs") and not body.get("logprobs"):
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    predicted = body["prediction"]["content"] if "prediction" in body else ""
    return only(ChatOptions, {**body, **scope}) | {
        "max_tokens": body.get("max_completion_tokens", body.get("max_tokens")),
        "logprobs": body.get("top_logprobs", 0) if body.get("logprobs") else None,
        "prediction": predicted if isinstance(predicted, str) else "".join(part["text"] for part in predicted),
    }


def _choice(index: int, choice: Choice, body: ChatBody) -> Json:
    logprobs = chat_logprobs(choice.logprobs) if body.get("logprobs") else None
    message = {**choice.message, "refusal": None}
    return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": choice.finish_reason}


def _chunks(stream: AsyncStream, head: Json, body: ChatBody) -> AsyncGenerator[bytes, None]:
    def part(index: int, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}

    def chunk(choice: Json) -> bytes:
        return sse({**head, "choices": [choice]})

    unfinished = body.get("n", 1)

    def encode(event: Event) -> bytes:
        nonlocal unfinished
        delta, logprobs = chat_delta(event), chat_logprobs(event.logprobs) if event.logprobs else None
        news = chunk(part(event.choice, delta, logprobs)) if delta or logprobs else b""
        if event.finish_reason:
            unfinished -= 1
            final = part(event.choice, {}, finish_reason=event.finish_reason)
            news += chunk(final) if unfinished else last_chunks(head, final, stream.result, body)
        return news

    roles = b"".join(chunk(part(index, {"role": "assistant", "content": ""})) for index in range(unfinished))
    return encoded(stream, encode, roles)
