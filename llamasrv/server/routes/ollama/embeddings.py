"""`/api/embed`, and the older `/api/embeddings`."""

from __future__ import annotations

from time import perf_counter
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import Field

from llamasrv import Embedder
from llamasrv.server.http.auth import AnyContentTypeRoute
from llamasrv.server.http.encoding import LazyList
from llamasrv.server.http.request_context import request_context
from llamasrv.server.http.responses import cancel_on_disconnect, json_response, lazy_json_response
from llamasrv.server.protocol.bodies import documented, read_body
from llamasrv.server.protocol.fields import MAX_INPUTS
from llamasrv.server.routes import dependencies
from llamasrv.server.routes.ollama.protocol import ModelFields, keep_loaded, nanoseconds, read_options, tagged

router = APIRouter(route_class=AnyContentTypeRoute)


class OllamaEmbedBody(ModelFields, total=False):
    input: Annotated[str | Annotated[list[str], Field(max_length=MAX_INPUTS)], Field(examples=["Hello"])]
    truncate: Annotated[bool, Field(description="Cut each input to the context length. Default: true.")]
    dimensions: Annotated[int, Field(ge=0, description="Keep the leading components, and normalize again.")]


class OllamaEmbeddingBody(ModelFields, total=False):
    prompt: Annotated[str, Field(examples=["Hello"])]
    truncate: Annotated[bool, Field(description="Cut the prompt to the context length. Default: false.")]


@router.post("/api/embed", openapi_extra=documented(OllamaEmbedBody))
async def ollama_embed(request: Request) -> Response:
    """Ollama's embeddings, normalized to unit length."""
    body = await read_body(request, OllamaEmbedBody)
    name, embedder = await _embedder(request, body)
    start, loaded = request_context(request).start, perf_counter()
    given = body.get("input") or []
    texts = [given] if isinstance(given, str) else given
    counts: list[int] = []
    dimensions = min(body.get("dimensions") or embedder.n_embd, embedder.n_embd)
    work = embedder.aio.embed(texts, dimensions=dimensions, truncate=body.get("truncate", True), on_usage=counts.append)
    rows = await cancel_on_disconnect(request, work)
    document = {
        "model": name,
        "embeddings": LazyList(np.ndarray.tolist, rows),
        "total_duration": nanoseconds(perf_counter() - start),
        "load_duration": nanoseconds(loaded - start),
        "prompt_eval_count": sum(counts),
    }
    return lazy_json_response(request, document)


@router.post("/api/embeddings", openapi_extra=documented(OllamaEmbeddingBody))
async def ollama_embedding(request: Request) -> Response:
    """Ollama's older route: one embedding, which is not normalized."""
    body = await read_body(request, OllamaEmbeddingBody)
    _, embedder = await _embedder(request, body)
    if not body.get("prompt"):
        return json_response({"embedding": []})
    work = embedder.aio.embed(body["prompt"], normalize=False, truncate=body.get("truncate", False))
    row = await cancel_on_disconnect(request, work)
    return json_response({"embedding": row.tolist()})


async def _embedder(request: Request, body: ModelFields) -> tuple[str, Embedder]:
    read_options(request, body)
    await keep_loaded(request, body)
    name, embedder = await dependencies.embedder(request, body)
    return body.get("model") or tagged(name), embedder
