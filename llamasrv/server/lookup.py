"""Gives a route the model that its request names, and holds that until the response has ended."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fastapi import Request
from typing_extensions import TypedDict

from llamasrv import LLM, Embedder, native
from llamasrv.errors import RequestError
from llamasrv.server.access import cache_salt
from llamasrv.server.hosted import Hosted
from llamasrv.server.replies import unless_client_leaves
from llamasrv.server.served import served
from llamasrv.server.traffic import exchange


class Scope(TypedDict):
    """The options that the server, and not the client, sets for every call that generates."""

    lora: str | None
    cache_salt: str | None


async def generator(request: Request, body: Mapping[str, Any]) -> tuple[str, LLM, Scope]:
    """The id to report, the model, and options for its call."""
    name, model = _hold(request, body)
    runner = None if model.embeds else await _loaded(request, model)
    if not isinstance(runner, LLM):
        raise RequestError(f"{name} makes embeddings or ranks texts, and cannot generate text.", "model")
    adapter = name if name in model.listed.adapters else None
    return name, runner, Scope(lora=adapter, cache_salt=cache_salt(request, body.get("cache_salt")))


async def embedder(request: Request, body: Mapping[str, Any]) -> tuple[str, Embedder]:
    name, model = _hold(request, body)
    runner = None if model.embeds is False else await _loaded(request, model)
    if not isinstance(runner, Embedder):
        advice = "Serve an embedding or reranking model, or this one with --pooling."
        advice = "Name an embedding or reranking model in `model`." if served(request).has_several else advice
        raise RequestError(f"{name} generates text, and cannot embed or rerank. {advice}", "model")
    return name, runner


async def vocabulary(request: Request, body: Mapping[str, Any]) -> native.Vocab:
    return (await _loaded(request, _hold(request, body)[1])).model.vocab


def _hold(request: Request, body: Mapping[str, Any]) -> tuple[str, Hosted]:
    name, model = served(request).find(body.get("model"))
    exchange(request).use(name, model)
    return name, model


async def _loaded(request: Request, model: Hosted) -> LLM | Embedder:
    return model.runner or await unless_client_leaves(request, served(request).loader.loaded(model))
