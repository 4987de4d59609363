"""`/v1/chat/completions`."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from itertools import islice

from fastapi import APIRouter, Request, Response

from llamasrv import AsyncStream, Choice, Event
from llamasrv._options import only
from llamasrv.api.options import ChatOptions
from llamasrv.api.output.openai_format import chat_delta, chat_logprobs, envelope, scored_token
from llamasrv.server.http.encoding import LazyList, sse
from llamasrv.server.http.responses import Json, event_stream
from llamasrv.server.protocol.bodies import documented, read_body
from llamasrv.server.protocol.fields import ChatBody, logprobs_option, output_constraint
from llamasrv.server.protocol.ignored import note_ignored
from llamasrv.server.protocol.replies import encode_stream, final_chunks, probabilities, prompt_progress, whole_response
from llamasrv.server.protocol.validation import MAX_UNKNOWN
from llamasrv.server.routes import dependencies

router = APIRouter()

_MESSAGE_FIELDS = frozenset(
    ("role", "content", "name", "refusal", "reasoning", "reasoning_content", "tool_calls", "tool_call_id")
)


@router.post("/v1/chat/completions", openapi_extra=documented(ChatBody))
async def create_chat_completion(request: Request) -> Response:
    """OpenAI's chat completions, with llama.cpp's samplers as further fields."""
    body = await read_body(request, ChatBody)
    model, llm, overrides = await dependencies.llm_for(request, body)
    note_ignored(request, *await dependencies.run_by_body_size(request, lambda: _unused_fields(body)))
    options = dependencies.drop_unusable_reasoning(request, llm, _options(body, overrides))
    stream = llm.aio.stream(body["messages"], output=output_constraint(body), **options)
    if body.get("stream"):
        header = envelope("chatcmpl", "chat.completion.chunk", model)
        return event_stream(request, _chunks(await dependencies.start(request, stream), header, body))
    result = await dependencies.wait(request, stream)
    choices = LazyList(lambda index: _choice(index, result.choices[index], body), range(len(result.choices)))
    return whole_response(request, envelope("chatcmpl", "chat.completion", model), choices, result)


def _unused_fields(body: ChatBody) -> list[str]:
    """Return the fields that validation lets through, and that nothing reads."""
    names = {name for message in body["messages"] for name, value in message.items() if value} - _MESSAGE_FIELDS
    unused = [f"messages[].{name}" for name in sorted(islice(names, MAX_UNKNOWN))]
    return unused if body.get("verbosity", "medium") == "medium" else ["verbosity", *unused]


def _options(body: ChatBody, overrides: dependencies.Overrides) -> ChatOptions:
    """Translate the body into the options of the Python API."""
    predicted = body["prediction"]["content"] if "prediction" in body else ""
    return only(ChatOptions, {**body, **overrides}) | {
        "max_tokens": body.get("max_completion_tokens", body.get("max_tokens")),
        "logprobs": logprobs_option(body),
        "prediction": predicted if isinstance(predicted, str) else "".join(part["text"] for part in predicted),
    }


def _choice(index: int, choice: Choice, body: ChatBody) -> Json:
    logprobs = {"content": LazyList(scored_token, choice.logprobs), "refusal": None} if body.get("logprobs") else None
    message = {**choice.message, "refusal": None}
    fields = {"index": index, "message": message, "logprobs": logprobs, "finish_reason": choice.finish_reason}
    return fields | probabilities(choice)


def _chunks(stream: AsyncStream, header: Json, body: ChatBody) -> AsyncGenerator[bytes, None]:
    """Return the server-sent events of a streamed chat completion."""

    def delta_choice(index: int, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}

    def chunk(choice: Json) -> bytes:
        return sse({**header, "choices": [choice]})

    unfinished = body.get("n", 1)

    def encode(event: Event) -> bytes:
        nonlocal unfinished
        if event.progress:
            return sse({**header, "choices": [delta_choice(event.choice, {})], **prompt_progress(event)})
        delta, logprobs = chat_delta(event), chat_logprobs(event.logprobs) if event.logprobs else None
        data = chunk(delta_choice(event.choice, delta, logprobs)) if delta or logprobs else b""
        if event.finish_reason:
            unfinished -= 1
            final = delta_choice(event.choice, {}, finish_reason=event.finish_reason)
            final |= probabilities(stream.result.choices[event.choice]) if "choices" in body else {}
            data += chunk(final) if unfinished else final_chunks(header, final, stream.result, body)
        return data

    roles = b"".join(chunk(delta_choice(index, {"role": "assistant", "content": ""})) for index in range(unfinished))
    return encode_stream(stream, encode, roles)
