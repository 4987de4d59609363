"""`/v1/embeddings` and `/v1/rerank`."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Required

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt, with_config
from typing_extensions import TypedDict

from llamasrv import native
from llamasrv._options import StrictDict
from llamasrv.errors import RequestError
from llamasrv.server.http.encoding import LazyList
from llamasrv.server.http.responses import Json, cancel_on_disconnect, json_response, lazy_json_response
from llamasrv.server.protocol.bodies import documented, read_body
from llamasrv.server.protocol.fields import MAX_INPUTS, Ignored, Unsupported, refused, renamed_error_params
from llamasrv.server.routes import dependencies

router = APIRouter()


Truncate = Annotated[bool, Field(description="Cut a text that exceeds the context length, instead of refusing it.")]


class EmbeddingBody(StrictDict, total=False):
    input: Required[Annotated[str | list[str] | list[StrictInt] | list[list[StrictInt]], Field(examples=["Hello"])]]
    model: str
    encoding_format: Literal["float", "base64"]
    dimensions: Annotated[int, Field(description="Keep the leading components, and normalize again.")]
    truncate: Truncate
    user: Ignored
    normalize: Annotated[Unsupported, refused("Vectors always have unit length.", True)]
    embd_normalize: Annotated[Unsupported, refused("Vectors always have unit length.", 2)]


@with_config(extra="ignore")
class Document(TypedDict):
    text: str


Documents = Annotated[list[str | Document], Field(min_length=1, max_length=MAX_INPUTS, examples=[["Hello"]])]


class RerankBody(StrictDict, total=False):
    query: Required[str]
    documents: Documents
    texts: Annotated[Documents, Field(description="In place of `documents`, for a reply in the format of TEI.")]
    model: str
    top_n: Annotated[int, Field(ge=0, description="Default: every document.")]
    return_documents: bool
    return_text: Annotated[bool, Field(description="With `texts`, as `return_documents`.")]
    truncate: Truncate


@router.post("/v1/embeddings", openapi_extra=documented(EmbeddingBody))
async def create_embeddings(request: Request) -> Response:
    """OpenAI's embeddings, normalized to unit length."""
    body = await read_body(request, EmbeddingBody)
    given = body["input"]
    is_single = isinstance(given, str) or (given and isinstance(given[0], int))
    if not is_single and not 1 <= len(given) <= MAX_INPUTS:
        raise RequestError(f"input must have from 1 to {MAX_INPUTS} items, not {len(given)}.", "input")
    model, embedder = await dependencies.embedder(request, body)
    _refuse_foreign_ids([given] if is_single else given, embedder.model.vocab)
    counts: list[int] = []
    with renamed_error_params({"texts": "input", "": "input"}):
        work = embedder.aio.embed(
            given, dimensions=body.get("dimensions"), truncate=body.get("truncate", False), on_usage=counts.append
        )
        rows = await cancel_on_disconnect(request, work)
    is_base64 = body.get("encoding_format") == "base64"
    vectors = rows[None] if is_single else rows

    def embedding(index: int) -> Json:
        row = vectors[index]
        encoded = base64.b64encode(row.astype("<f4").tobytes()).decode() if is_base64 else row.tolist()
        return {"object": "embedding", "index": index, "embedding": encoded}

    data = LazyList(embedding, range(len(vectors)))
    return lazy_json_response(request, {"object": "list", "model": model, "data": data, "usage": _usage(counts)})


@router.post("/v1/rerank", openapi_extra=documented(RerankBody))
async def rerank(request: Request) -> Response:
    """Documents by relevance to a query, best first, in the shape that Jina, Cohere and llama-server use."""
    body = await read_body(request, RerankBody)
    field: Literal["texts", "documents"] = "texts" if "texts" in body else "documents"
    if ("texts" in body) == ("documents" in body):
        raise RequestError("Give the texts to rank as documents, or else as texts.", "documents")
    model, embedder = await dependencies.embedder(request, body)
    texts = [document if isinstance(document, str) else document["text"] for document in body[field]]
    counts: list[int] = []
    with renamed_error_params({"texts": field}):
        work = embedder.aio.rerank(body["query"], texts, truncate=body.get("truncate", False), on_usage=counts.append)
        scores = await cancel_on_disconnect(request, work)
    order = (-scores).argsort(kind="stable")[: body.get("top_n")].tolist()
    if field == "texts":
        shown = [{"text": text} if body.get("return_text") else {} for text in texts]
        return json_response([{"index": index, "score": float(scores[index]), **shown[index]} for index in order])
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": texts[index]}} if body.get("return_documents") else {})
        for index in order
    ]
    return json_response({"object": "list", "model": model, "results": results, "usage": _usage(counts)})


def _refuse_foreign_ids(inputs: Sequence[Any], vocab: native.Vocab) -> None:
    """Raise for token ids that may be OpenAI's, as in its API they are. Only the model's own frame tells them apart."""
    if not (lists := [ids for ids in inputs if isinstance(ids, list) and ids]):
        return
    frame = vocab.encode("")
    first = frame[:1] if vocab.adds_bos else []
    last = frame[len(first) :]
    if not frame or any(ids[: len(first)] != first or ids[len(ids) - len(last) :] != last for ids in lists):
        raise RequestError(
            "input has token ids without this model's start and end tokens, so they may be OpenAI's, which mean "
            "something else to it. Send text: give LangChain's OpenAIEmbeddings check_embedding_ctx_length=False. "
            "/embedding takes any of the model's own ids.",
            "input",
        )


def _usage(counts: list[int]) -> Json:
    return {"prompt_tokens": sum(counts), "total_tokens": sum(counts)}
