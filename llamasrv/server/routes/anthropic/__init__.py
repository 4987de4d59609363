"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from llamasrv import LLM
from llamasrv._options import only
from llamasrv.api.options import ChatOptions
from llamasrv.errors import LlamasrvError
from llamasrv.server.http.encoding import sse
from llamasrv.server.http.responses import Json, event_stream, json_response, logger
from llamasrv.server.protocol.bodies import documented, read_body
from llamasrv.server.protocol.fields import renamed_error_params
from llamasrv.server.protocol.ignored import note_ignored
from llamasrv.server.routes import dependencies
from llamasrv.server.routes.anthropic import response
from llamasrv.server.routes.anthropic.request import (
    CountBody,
    MessagesBody,
    chat_messages,
    chat_options,
    ignored_fields,
    output_constraint,
    refuse_unanswered_calls,
)

_FIELD_NAMES = {
    "reasoning_effort": "output_config.effort",
    "reasoning_budget": "thinking.budget_tokens",
    "enable_thinking": "thinking",
    "continue_final_message": "A prefill",
}


class AnthropicRoute(APIRoute):
    """A route whose errors have Anthropic's format. The API key check runs inside the handler, so a 401 does too."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                with renamed_error_params(_FIELD_NAMES):
                    return await handler(request)
            except Exception as error:
                status, document = response.error(error)
                if status >= 500 and not isinstance(error, LlamasrvError | HTTPException):
                    logger.exception("A request failed")
                return json_response(document, status, getattr(error, "headers", None))

        return handle


router = APIRouter(route_class=AnthropicRoute)


@router.post("/v1/messages", openapi_extra=documented(MessagesBody))
async def create_message(request: Request) -> Response:
    """Anthropic's messages, with llama.cpp's samplers as further fields."""
    body = await read_body(request, MessagesBody)
    model, llm, overrides = await dependencies.llm_for(request, body)
    messages, options = await _translate(request, body, llm)
    refuse_unanswered_calls(messages)
    options = only(ChatOptions, {**options, **overrides})
    stream = llm.aio.stream(messages, output=output_constraint(body), **options)
    if body.get("stream"):
        events = response.events(await dependencies.start(request, stream), model, body)
        return event_stream(request, events, lambda error: sse(response.error(error)[1], "error"))
    return json_response(response.message(await dependencies.wait(request, stream), model, body))


@router.post("/v1/messages/count_tokens", openapi_extra=documented(CountBody))
async def count_message_tokens(request: Request) -> Response:
    """The length of the prompt that `/v1/messages` would run. It may exceed the context."""
    body = await read_body(request, CountBody)
    _, llm, _ = await dependencies.llm_for(request, body)
    messages, options = await _translate(request, body, llm)
    tokens = await dependencies.in_thread(request, lambda: llm.prompt_tokens(messages, **options))
    return json_response({"input_tokens": len(tokens)})


async def _translate(request: Request, body: CountBody, llm: LLM) -> tuple[list[Json], ChatOptions]:
    """Return the messages and options of the Python API, and report the fields that are not acted on."""

    def translate() -> tuple[list[Json], ChatOptions, list[str]]:
        messages = chat_messages(body)
        return messages, chat_options(body, messages), ignored_fields(body)

    messages, options, ignored = await dependencies.run_by_body_size(request, translate)
    note_ignored(request, *ignored)
    return messages, dependencies.drop_unusable_reasoning(request, llm, options, _FIELD_NAMES)
