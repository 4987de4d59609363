"""OpenAI's `/v1/responses`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, HTTPException, Request, Response

from llamasrv import AsyncStream, Result
from llamasrv.api.options import ChatOptions
from llamasrv.errors import RequestError
from llamasrv.native._options import only
from llamasrv.server import lookup
from llamasrv.server.bodies import documented, read_body
from llamasrv.server.openai_shared import renaming
from llamasrv.server.replies import Json, event_stream, json_reply, unless_client_leaves
from llamasrv.server.responses.reply import Reply
from llamasrv.server.responses.request import ResponseBody, chat_messages, chat_options, input_items, output_form
from llamasrv.server.responses.store import Store, Stored

router = APIRouter()


class UnknownResponseError(RequestError):
    code = "previous_response_not_found"


@router.post("/v1/responses", openapi_extra=documented(ResponseBody))
async def create_response(request: Request) -> Response:
    """OpenAI's responses, with llama.cpp's samplers as further fields."""
    body = await read_body(request, ResponseBody)
    model, llm, scope = await lookup.generator(request, body)
    earlier, items = _earlier(request, body), input_items(body)
    options = only(ChatOptions, {**chat_options(body), **scope})
    stream = llm.aio.stream(chat_messages(body, earlier, items), output=output_form(body), **options)
    reply = Reply(model, body)

    async def finish(result: Result) -> bytes:
        thought: list[int] = []
        if result.reasoning:
            thought = await asyncio.to_thread(llm.model.vocab.encode, result.reasoning, add_special=False)
        closing = reply.finish(result, reasoning_tokens=len(thought))
        # Before the last event is out, since the client may go on from it at once.
        if body.get("store", True):
            _store(request).put(
                _key(request, reply.response["id"]), Stored(input=earlier + items, response=reply.response)
            )
        return closing

    async def chunks(stream: AsyncStream) -> AsyncGenerator[bytes, None]:
        async with stream, aclosing(stream.events()) as events:
            yield reply.start()
            async for event in events:
                if news := reply.add(event):
                    yield news
        yield await finish(stream.result)

    with renaming({"messages": "input", "reasoning_effort": "reasoning.effort"}):
        if body.get("stream"):
            return event_stream(request, chunks(await stream), reply.fail)
        result = await unless_client_leaves(request, stream.wait())
    reply.add_whole(result)
    await finish(result)
    return json_reply(reply.response)


@router.post("/v1/responses/input_tokens", openapi_extra=documented(ResponseBody))
async def count_input_tokens(request: Request) -> Response:
    """The length of the prompt that `/v1/responses` would run. It may exceed the context."""
    body = await read_body(request, ResponseBody)
    _, llm, _ = await lookup.generator(request, body)
    messages = chat_messages(body, _earlier(request, body), input_items(body))
    tokens = await llm.aio.prompt_tokens(messages, **chat_options(body))
    return json_reply({"object": "response.input_tokens", "input_tokens": len(tokens)})


@router.get("/v1/responses/{id}")
async def retrieve_response(request: Request, id: str) -> Response:
    if request.query_params.get("stream", "false") != "false":
        raise RequestError("A stored response cannot be streamed again.", "stream")
    if stored := _store(request).get(_key(request, id)):
        return json_reply(stored["response"])
    raise HTTPException(404, _not_found(id))


@router.delete("/v1/responses/{id}")
async def delete_response(request: Request, id: str) -> Response:
    if _store(request).delete(_key(request, id)):
        return json_reply({"id": id, "object": "response", "deleted": True})
    raise HTTPException(404, _not_found(id))


def _store(request: Request) -> Store:
    store: Store = request.app.state.responses
    return store


def _key(request: Request, id: str) -> tuple[int, str]:
    return request.state.key_index, id


def _earlier(request: Request, body: ResponseBody) -> list[Json]:
    if (id := body.get("previous_response_id")) is None:
        return []
    if stored := _store(request).get(_key(request, id)):
        return [*stored["input"], *stored["response"]["output"]]
    raise UnknownResponseError(f"{_not_found(id)} Send the whole conversation as input.", "previous_response_id")


def _not_found(id: str) -> str:
    return f"The response {id[:80]!r} was not found: it was never stored, or has been dropped."
