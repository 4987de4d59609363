"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from llamasrv.api.options import ChatOptions
from llamasrv.errors import LlamasrvError
from llamasrv.native._options import only
from llamasrv.server import lookup
from llamasrv.server.bodies import documented, read_body
from llamasrv.server.messages import reply
from llamasrv.server.messages.request import (
    CountBody,
    MessagesBody,
    chat_messages,
    chat_options,
    output_form,
    refuse_prefill,
)
from llamasrv.server.openai_shared import renaming
from llamasrv.server.replies import event_stream, json_reply, logger, sse, unless_client_leaves


class AnthropicRoute(APIRoute):
    """Errors take Anthropic's shape. The check of the key runs inside the handler, so a 401 does too."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                with renaming({"reasoning_effort": "output_config.effort"}):
                    return await handler(request)
            except Exception as error:
                status, document = reply.error(error)
                if status >= 500 and not isinstance(error, LlamasrvError | HTTPException):
                    logger.exception("A request failed")
                return json_reply(document, status, getattr(error, "headers", None))

        return handle


router = APIRouter(route_class=AnthropicRoute)


@router.post("/v1/messages", openapi_extra=documented(MessagesBody))
async def create_message(request: Request) -> Response:
    """Anthropic's messages, with llama.cpp's samplers as further fields."""
    body = await read_body(request, MessagesBody)
    refuse_prefill(body)
    model, llm, scope = await lookup.generator(request, body)
    options = only(ChatOptions, {**chat_options(body), **scope})
    stream = llm.aio.stream(chat_messages(body), output=output_form(body), **options)
    if body.get("stream"):
        events = reply.events(await stream, model, body)
        return event_stream(request, events, lambda error: sse(reply.error(error)[1], "error"))
    return json_reply(reply.message(await unless_client_leaves(request, stream.wait()), model, body))


@router.post("/v1/messages/count_tokens", openapi_extra=documented(CountBody))
async def count_message_tokens(request: Request) -> Response:
    """The length of the prompt that `/v1/messages` would run. It may exceed the context."""
    body = await read_body(request, CountBody)
    _, llm, _ = await lookup.generator(request, body)
    return json_reply({"input_tokens": len(await llm.aio.prompt_tokens(chat_messages(body), **chat_options(body)))})
