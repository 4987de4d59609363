"""`/v1/embeddings` and `/v1/rerank`."""

from __future__ import annotations

import base64
from typing import Annotated, Literal, Required

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt, with_config
from typing_extensions import TypedDict

from llamasrv.errors import RequestError
from llamasrv.native._options import STRICT_KEYS
from llamasrv.server import lookup
from llamasrv.server.bodies import documented, read_body
from llamasrv.server.openai_shared import Ignored, renaming
from llamasrv.server.replies import Json, json_reply, unless_client_leaves

router = APIRouter()

# As OpenAI. The reply grows by a whole vector for each input, however short.
MOST_INPUTS = 2048


@with_config(STRICT_KEYS)
class EmbeddingBody(TypedDict, total=False):
    input: Required[Annotated[str | list[str] | list[StrictInt] | list[list[StrictInt]], Field(examples=["Hello"])]]
    model: str
    encoding_format: Literal["float", "base64"]
    dimensions: Annotated[int, Field(description="Keep the leading components, and normalize again.")]
    user: Ignored


@with_config(extra="ignore")
class Document(TypedDict):
    text: str


@with_config(STRICT_KEYS)
class RerankBody(TypedDict, total=False):
    query: Required[str]
    documents: Required[Annotated[list[str | Document], Field(min_length=1, max_length=MOST_INPUTS)]]
    model: str
    top_n: Annotated[int, Field(ge=1, description="Default: every document.")]
    return_documents: bool


@router.post("/v1/embeddings", openapi_extra=documented(EmbeddingBody))
async def create_embeddings(request: Request) -> Response:
    """OpenAI's embeddings, of length 1."""
    body = await read_body(request, EmbeddingBody)
    given = body["input"]
    is_lone = isinstance(given, str) or (given and isinstance(given[0], int))
    if not is_lone and not 1 <= len(given) <= MOST_INPUTS:
        raise RequestError(f"input must have from 1 to {MOST_INPUTS} items, not {len(given)}.", "input")
    model, embedder = await lookup.embedder(request, body)
    counts: list[int] = []
    with renaming({"texts": "input", "": "input"}):
        work = embedder.aio.embed(given, dimensions=body.get("dimensions"), on_usage=counts.append)
        rows = await unless_client_leaves(request, work)
    is_packed = body.get("encoding_format") == "base64"
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(row.astype("<f4").tobytes()).decode() if is_packed else row.tolist(),
        }
        for index, row in enumerate([rows] if is_lone else rows)
    ]
    return json_reply({"object": "list", "model": model, "data": data, "usage": _usage(counts)})


@router.post("/v1/rerank", openapi_extra=documented(RerankBody))
async def rerank(request: Request) -> Response:
    """Documents by relevance to a query, best first, in the shape that Jina, Cohere and llama-server use."""
    body = await read_body(request, RerankBody)
    model, embedder = await lookup.embedder(request, body)
    texts = [document if isinstance(document, str) else document["text"] for document in body["documents"]]
    counts: list[int] = []
    with renaming({"texts": "documents"}):
        scores = await unless_client_leaves(request, embedder.aio.rerank(body["query"], texts, on_usage=counts.append))
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": texts[index]}} if body.get("return_documents") else {})
        for index in (-scores).argsort(kind="stable")[: body.get("top_n")].tolist()
    ]
    return json_reply({"object": "list", "model": model, "results": results, "usage": _usage(counts)})


def _usage(counts: list[int]) -> Json:
    return {"prompt_tokens": sum(counts), "total_tokens": sum(counts)}
