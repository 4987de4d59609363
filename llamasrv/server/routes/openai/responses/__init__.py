"""OpenAI's `/v1/responses`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import NamedTuple

from fastapi import APIRouter, HTTPException, Request, Response

from llamasrv import LLM, AsyncStream, Result
from llamasrv._options import only
from llamasrv.api.options import ChatOptions
from llamasrv.errors import RequestError
from llamasrv.server.http.encoding import Parts, encode, json_parts
from llamasrv.server.http.request_context import request_context
from llamasrv.server.http.responses import Json, event_stream, json_response, lazy_json_response
from llamasrv.server.protocol.bodies import documented, read_body
from llamasrv.server.protocol.fields import renamed_error_params
from llamasrv.server.protocol.ignored import note_ignored
from llamasrv.server.routes import dependencies
from llamasrv.server.routes.openai.responses.request import (
    ResponseBody,
    chat_messages,
    chat_options,
    client_tools,
    ignored_advice,
    input_items,
    item_references,
    output_constraint,
)
from llamasrv.server.routes.openai.responses.response import ResponseBuilder
from llamasrv.server.routes.openai.responses.store import MAX_STORED_BYTES, Key, ResponseStore, StoredResponse
from llamasrv.server.routes.openai.responses.tools import ClientTools

_FIELD_NAMES = {"messages": "input", "reasoning_effort": "reasoning.effort"}

router = APIRouter()


class UnknownResponseError(RequestError):
    code = "previous_response_not_found"


class Chat(NamedTuple):
    """A request, translated for the Python API."""

    items: list[Json]
    """The whole conversation, with stored items in the place of references to them."""
    messages: list[Json]
    tools: ClientTools
    options: ChatOptions


@router.post("/v1/responses", openapi_extra=documented(ResponseBody))
async def create_response(request: Request) -> Response:
    """OpenAI's responses, with llama.cpp's samplers as further fields."""
    body = await read_body(request, ResponseBody)
    model, llm, overrides = await dependencies.llm_for(request, body)
    chat = await _translate(request, body, llm)
    options = only(ChatOptions, {**chat.options, **overrides})
    stream = llm.aio.stream(chat.messages, output=output_constraint(body), **options)
    builder = ResponseBuilder(model, body, chat.tools)

    async def finish(result: Result) -> Parts:
        reasoning: list[int] = []
        if result.reasoning:
            tokenize = partial(llm.model.vocab.encode, result.reasoning, add_special=False)
            reasoning = await asyncio.get_running_loop().run_in_executor(request_context(request).executor, tokenize)
        last_events = builder.finish(result, reasoning_tokens=len(reasoning))
        # Store it before the last event is sent, since the client may continue from it at once.
        if body.get("store", True):
            await _put(request, chat.items, builder, has_logprobs=bool(result.logprobs))
        return last_events

    async def chunks(stream: AsyncStream) -> AsyncGenerator[Parts, None]:
        async with stream, aclosing(stream.events()) as events:
            yield builder.start()
            async for event in events:
                if data := builder.add(event):
                    yield data
        yield await finish(stream.result)

    with renamed_error_params(_FIELD_NAMES):
        if body.get("stream"):
            return event_stream(request, chunks(await dependencies.start(request, stream)), builder.fail)
        result = await dependencies.wait(request, stream)
    builder.add_result(result)
    await finish(result)
    return lazy_json_response(request, builder.response)


@router.post("/v1/responses/input_tokens", openapi_extra=documented(ResponseBody))
async def count_input_tokens(request: Request) -> Response:
    """The length of the prompt that `/v1/responses` would run. It may exceed the context."""
    body = await read_body(request, ResponseBody)
    _, llm, _ = await dependencies.llm_for(request, body)
    chat = await _translate(request, body, llm)
    tokens = await dependencies.in_thread(request, lambda: llm.prompt_tokens(chat.messages, **chat.options))
    return json_response({"object": "response.input_tokens", "input_tokens": len(tokens)})


@router.get("/v1/responses/{id}")
async def retrieve_response(request: Request, id: str) -> Response:
    if request.query_params.get("stream", "false") != "false":
        raise RequestError("A stored response cannot be streamed again.", "stream")
    if stored := _store(request).get(_key(request, id)):
        if encoded := stored.get("with_logprobs"):
            return Response(encoded, media_type="application/json")
        return json_response(stored["response"])
    raise HTTPException(404, _not_found(id))


@router.delete("/v1/responses/{id}")
async def delete_response(request: Request, id: str) -> Response:
    store = _store(request)
    if stored := store.get(_key(request, id)):
        store.delete(_key(request, id))
        for item in stored["response"]["output"]:
            store.delete_item(_key(request, item["id"]))
        return json_response({"id": id, "object": "response", "deleted": True})
    raise HTTPException(404, _not_found(id))


async def _translate(request: Request, body: ResponseBody, llm: LLM) -> Chat:
    """Translate the body, with the stored items that it refers to, and report the fields that are not acted on."""
    history, items = _history(request, body), input_items(body)
    references = await dependencies.run_by_body_size(request, partial(item_references, items))
    items = _resolved(request, items, references)

    def translate() -> Chat:
        tools = client_tools(body, history + items)
        return Chat(history + items, chat_messages(body, history, items), tools, chat_options(body, tools))

    chat = await dependencies.run_by_body_size(request, translate)
    note_ignored(request, *ignored_advice(body), *chat.tools.skipped)
    dependencies.drop_unusable_reasoning(request, llm, chat.options, _FIELD_NAMES)
    return chat


def _resolved(request: Request, items: list[Json], references: dict[str, int]) -> list[Json]:
    """Return `items` with a stored item in the place of each reference."""
    resolved = list(items)
    for id, index in references.items():
        if (stored := _store(request).get_item(_key(request, id))) is None:
            advice = "Send the item itself, as clients do when store is false."
            raise RequestError(f"{_not_found(id, 'item')} {advice}", f"input[{index}]")
        resolved[index] = stored
    return resolved


def _store(request: Request) -> ResponseStore:
    store: ResponseStore = request.app.state.responses
    return store


async def _put(request: Request, items: list[Json], builder: ResponseBuilder, *, has_logprobs: bool) -> None:
    """Store a finished response with its input `items`, unless it is larger than the store."""
    stored = StoredResponse(input=items, response=builder.without_logprobs())
    if has_logprobs:
        if len(encoded := await encode(request, json_parts(builder.response))) > MAX_STORED_BYTES:
            return
        stored["with_logprobs"] = encoded.decode()
    _store(request).put(_key(request, builder.response["id"]), stored)
    for item in stored["response"]["output"]:
        _store(request).put_item(_key(request, item["id"]), item)


def _key(request: Request, id: str) -> Key:
    """Return an id's key in the store. It includes the API key's digest, so that keys cannot read each other's."""
    return request.state.owner, id


def _history(request: Request, body: ResponseBody) -> list[Json]:
    """Return the items of the conversation that `previous_response_id` continues."""
    if (id := body.get("previous_response_id")) is None:
        return []
    if stored := _store(request).get(_key(request, id)):
        return [*stored["input"], *stored["response"]["output"]]
    raise UnknownResponseError(f"{_not_found(id)} Send the whole conversation as input.", "previous_response_id")


def _not_found(id: str, kind: str = "response") -> str:
    return f"The {kind} {id[:80]!r} was not found: it was never stored, or has been dropped."
