"""`/embedding` and `/embeddings`, in llama-server's own format."""

from __future__ import annotations

from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from llamasrv._options import StrictDict
from llamasrv.errors import RequestError
from llamasrv.server.http.auth import AnyContentTypeRoute
from llamasrv.server.http.encoding import LazyList
from llamasrv.server.http.responses import cancel_on_disconnect, lazy_json_response
from llamasrv.server.protocol.bodies import documented, read_body
from llamasrv.server.protocol.fields import MAX_INPUTS, renamed_error_params
from llamasrv.server.routes import dependencies

router = APIRouter(route_class=AnyContentTypeRoute)

Inputs = str | list[StrictInt] | Annotated[list[str | list[StrictInt]], Field(max_length=MAX_INPUTS)]


class LlamaEmbeddingBody(StrictDict, total=False):
    content: Annotated[Inputs, Field(examples=["Hello"])]
    input: Annotated[Inputs, Field(description="Another name for `content`.")]
    model: str
    embd_normalize: Annotated[Literal[-1, 2], Field(description="2, the default, gives unit length; -1 is none.")]


@router.post("/embedding", openapi_extra=documented(LlamaEmbeddingBody))
@router.post("/embeddings", include_in_schema=False)
async def llama_embedding(request: Request) -> Response:
    """A list with each input's embedding, itself in a list of one."""
    body = await read_body(request, LlamaEmbeddingBody)
    if not (given := body.get("input", body.get("content"))):
        raise RequestError("content must be a text, token ids, or a list of those.", "content")
    _, embedder = await dependencies.embedder(request, body)
    with renamed_error_params({"texts": "content", "": "content"}):
        work = embedder.aio.embed(given, normalize=body.get("embd_normalize") != -1)
        rows = (await cancel_on_disconnect(request, work)).reshape(-1, 1, embedder.n_embd)
    return lazy_json_response(
        request, LazyList(lambda index: {"index": index, "embedding": rows[index].tolist()}, range(len(rows)))
    )
