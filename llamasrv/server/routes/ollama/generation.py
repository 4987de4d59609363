"""`/api/chat` and `/api/generate`."""

from __future__ import annotations

import asyncio
from functools import partial

from fastapi import APIRouter, Request, Response

from llamasrv import LLM
from llamasrv._options import only
from llamasrv.api.options import ChatOptions, CompletionOptions
from llamasrv.server.http.auth import AnyContentTypeRoute
from llamasrv.server.http.responses import Json
from llamasrv.server.protocol.bodies import documented, read_body
from llamasrv.server.protocol.ignored import note_ignored
from llamasrv.server.registry.model_registry import registry
from llamasrv.server.routes import dependencies
from llamasrv.server.routes.ollama.protocol import keep_loaded, tagged
from llamasrv.server.routes.ollama.request import (
    GenerationFields,
    OllamaChatBody,
    OllamaGenerateBody,
    chat_messages,
    conversation,
    encode_context,
    generation_options,
    is_prefill,
    is_raw,
    output_constraint,
    reasoning_effort,
)
from llamasrv.server.routes.ollama.response import OllamaReply

router = APIRouter(route_class=AnyContentTypeRoute)


@router.post("/api/chat", openapi_extra=documented(OllamaChatBody))
async def ollama_chat(request: Request) -> Response:
    """Ollama's chat. Without messages, it only loads the model."""
    body = await read_body(request, OllamaChatBody)
    options = generation_options(request, body)
    if not (given := body.get("messages")):
        return await _load(request, body, is_chat=True)
    await keep_loaded(request, body)
    name, llm, overrides = await dependencies.llm_for(request, body)
    reply = OllamaReply(request, body.get("model") or tagged(name), is_chat=True)
    options |= {**overrides, "tools": body.get("tools"), "continue_final_message": is_prefill(given)}
    messages = await dependencies.run_by_body_size(request, partial(chat_messages, given))
    output = output_constraint(request, body)
    stream = llm.aio.stream(messages, output=output, **await _with_reasoning(request, llm, body, options))
    return await reply.send(stream, is_streamed=body.get("stream", True))


@router.post("/api/generate", openapi_extra=documented(OllamaGenerateBody))
async def ollama_generate(request: Request) -> Response:
    """Ollama's completion: of a chat, a raw prompt, or the gap before `suffix`. Without a prompt, it only loads."""
    body = await read_body(request, OllamaGenerateBody)
    options, raw = generation_options(request, body), is_raw(body)
    if not (body.setdefault("prompt", "") or body.get("suffix") or body.get("images")):
        return await _load(request, body, is_chat=False)
    await keep_loaded(request, body)
    name, llm, overrides = await dependencies.llm_for(request, body)
    reply = OllamaReply(request, body.get("model") or tagged(name), is_chat=False)
    options |= overrides
    output, context = output_constraint(request, body), None
    if raw or body.get("suffix"):
        unused = ("think", "suffix") if raw else ("think", "system", "context", "images")
        note_ignored(request, *filter(body.get, unused))
        options["suffix"] = None if raw else body["suffix"]
        stream = llm.aio.stream_complete(body["prompt"], output=output, **only(CompletionOptions, options))
    else:
        given = await dependencies.run_by_body_size(request, partial(conversation, body))
        messages = await dependencies.run_by_body_size(request, partial(chat_messages, given))
        stream = llm.aio.stream(messages, output=output, **await _with_reasoning(request, llm, body, options))
        context = partial(encode_context, given)
    return await reply.send(stream, is_streamed=body.get("stream", True), context=context)


async def _with_reasoning(request: Request, llm: LLM, body: GenerationFields, options: Json) -> ChatOptions:
    chat_options = only(ChatOptions, options | {"reasoning_effort": reasoning_effort(body)})
    return dependencies.drop_unusable_reasoning(request, llm, chat_options, {"reasoning_effort": "think"})


async def _load(request: Request, body: GenerationFields, *, is_chat: bool) -> Response:
    """Load the model, or with a `keep_alive` of 0 unload it. One that is in use unloads when its requests end."""
    await keep_loaded(request, body)
    models = registry(request)
    name, model = await models.find(body.get("model"))
    if not (is_unloaded := "keep_alive" in body and model.keep_alive == 0):
        await dependencies.vocabulary(request, body)
    elif models.loader.unload_unless_busy(model):
        model.keep_alive = None
        await asyncio.gather(*filter(None, [model.unloading]), return_exceptions=True)
    reply = OllamaReply(request, body.get("model") or tagged(name), is_chat=is_chat)
    return reply.empty("unload" if is_unloaded else "load")
