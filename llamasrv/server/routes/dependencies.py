"""What routes call to get the model that a request names, and to start a generation on it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from fastapi import HTTPException, Request
from typing_extensions import TypedDict

from llamasrv import LLM, Embedder, native
from llamasrv.api.options import ChatOptions
from llamasrv.api.results import Result, T
from llamasrv.api.streams import AsyncStream
from llamasrv.chat.prompt.effort import EFFORTS
from llamasrv.errors import RequestError
from llamasrv.server.http.auth import cache_salt, may_be_embedded
from llamasrv.server.http.executors import MAX_PLAIN_BYTES
from llamasrv.server.http.request_context import request_context
from llamasrv.server.http.responses import cancel_on_disconnect
from llamasrv.server.protocol.ignored import note_ignored
from llamasrv.server.registry.entry import ModelEntry
from llamasrv.server.registry.model_registry import registry


class Overrides(TypedDict):
    """The options that the server, and not the client, sets for every call that generates."""

    lora: str | None
    cache_salt: str | None


async def llm_for(request: Request, body: Mapping[str, Any]) -> tuple[str, LLM, Overrides]:
    """Return the model id to report, the loaded `LLM`, and the options that every call to it must pass."""
    name, model = await _acquire(request, body)
    instance = None if model.embeds else await _loaded(request, model)
    if not isinstance(instance, LLM):
        raise RequestError(f"{name} makes embeddings or ranks texts, and cannot generate text.", "model")
    if stop_tokens := body.get("stop_token_ids"):
        _check_stop_tokens(stop_tokens, frozenset() if body.get("ignore_eos") else instance.model.vocab.eog)
    adapter = name if name in model.spec.adapters else None
    return name, instance, Overrides(lora=adapter, cache_salt=cache_salt(request, body.get("cache_salt")))


def _check_stop_tokens(tokens: list[int], ending: frozenset[int]) -> None:
    """Raise unless generation ends at all of vLLM's `stop_token_ids` anyway."""
    if others := set(tokens) - ending:
        message = f"Generation cannot stop at token {min(others)} of stop_token_ids. Give its text in stop."
        raise RequestError(message, "stop_token_ids")


async def embedder(request: Request, body: Mapping[str, Any]) -> tuple[str, Embedder]:
    """Return the model id to report, and the loaded `Embedder`."""
    name, model = await _acquire(request, body)
    instance = None if model.embeds is False else await _loaded(request, model)
    if not isinstance(instance, Embedder):
        advice = "Serve an embedding or reranking model, or this one with --pooling."
        advice = "Name an embedding or reranking model in `model`." if registry(request).has_several else advice
        raise RequestError(f"{name} generates text, and cannot embed or rerank. {advice}", "model")
    return name, instance


async def vocabulary(request: Request, body: Mapping[str, Any]) -> native.Vocab:
    """Return the vocabulary of the model, which may be of either kind."""
    return (await _loaded(request, (await _acquire(request, body))[1])).model.vocab


async def _acquire(request: Request, body: Mapping[str, Any]) -> tuple[str, ModelEntry]:
    """Look up the model that `body` names, and keep it from being unloaded until the response has ended."""
    name, model = await registry(request).find(body.get("model"))
    if not model.instance and may_be_embedded(request):
        raise HTTPException(403, f"{name} is not loaded, and a link or an image on another site may not load it.")
    request_context(request).acquire_model(name, model)
    return name, model


async def _loaded(request: Request, model: ModelEntry) -> LLM | Embedder:
    instance = model.instance or await cancel_on_disconnect(request, registry(request).loader.ensure_loaded(model))
    model.key_indexes.add(request.state.key_index)
    return instance


def drop_unusable_reasoning(
    request: Request, llm: LLM, options: ChatOptions, names: Mapping[str, str] | None = None
) -> ChatOptions:
    """Remove from `options` the reasoning options that `llm` cannot use, report them as ignored, and return it.

    Over HTTP they are advice: agents send them to every model. `names` has the route's own names, for the report, of
    `reasoning_effort`, `reasoning_budget` and `enable_thinking`.
    """
    effort, variables = options.get("reasoning_effort"), options.get("chat_template_kwargs") or {}
    asked = {
        "reasoning_effort": effort not in (None, "none"),
        "reasoning_budget": options.get("reasoning_budget"),
        "enable_thinking": variables.get("enable_thinking"),
    }
    ignored = [name for name, value in asked.items() if value]
    if ignored and llm.runtime.chat_format.thinks(with_tools=bool(options.get("tools"))):
        ignored = [] if effort is None or effort in EFFORTS else ["reasoning_effort"]
    if "reasoning_effort" in ignored:
        del options["reasoning_effort"]
    note_ignored(request, *((names or {}).get(name, name) for name in ignored))
    return options


async def in_thread(request: Request, work: Callable[[], T]) -> T:
    """Run `work` on a thread that prepares requests. It is dropped if the client leaves before it starts."""
    executor = request_context(request).executor
    return await cancel_on_disconnect(request, asyncio.get_running_loop().run_in_executor(executor, work))


async def run_by_body_size(request: Request, work: Callable[[], T]) -> T:
    """Return `work()`, from the event loop if the body is small, and otherwise from a thread."""
    is_small = request_context(request).reservation.body_bytes <= MAX_PLAIN_BYTES
    return work() if is_small else await in_thread(request, work)


async def start(request: Request, stream: AsyncStream[T]) -> AsyncStream[T]:
    """Start a generation whose response is streamed. Every generation goes through this or through `wait`."""
    return await cancel_on_disconnect(request, request_context(request).admit(stream))


async def wait(request: Request, stream: AsyncStream[T]) -> Result[T]:
    """Start a generation and return its result. It is cancelled if the client disconnects."""

    async def generate() -> Result[T]:
        return await (await request_context(request).admit(stream)).wait()

    return await cancel_on_disconnect(request, generate())
