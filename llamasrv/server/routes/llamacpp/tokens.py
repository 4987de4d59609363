"""`/tokenize`, `/detokenize` and `/apply-template`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from llamasrv import native
from llamasrv._options import StrictDict, only
from llamasrv.api.options import ChatOptions
from llamasrv.errors import RequestError
from llamasrv.server.http.auth import AnyContentTypeRoute
from llamasrv.server.http.encoding import LazyList
from llamasrv.server.http.responses import Json, json_response, lazy_json_response
from llamasrv.server.protocol.bodies import documented, read_body
from llamasrv.server.protocol.fields import ChatBody
from llamasrv.server.routes import dependencies

router = APIRouter(route_class=AnyContentTypeRoute)

Mixed = list[StrictInt | str]
"""Token ids and texts, which together are one sequence."""


class LlamaTokenizeBody(StrictDict, total=False):
    content: Annotated[str | Mixed, Field(examples=["Hello"])]
    model: str
    add_special: Annotated[bool, Field(description="Add BOS if the model wants it. Default: false.")]
    parse_special: Annotated[bool, Field(description="Read `<|im_end|>` as its token. Default: true.")]
    with_pieces: Annotated[bool, Field(description="Give each token as its `id` and `piece`.")]


class LlamaDetokenizeBody(StrictDict, total=False):
    tokens: list[StrictInt]
    model: str


@router.post("/tokenize", openapi_extra=documented(LlamaTokenizeBody))
async def llama_tokenize(request: Request) -> Response:
    """The tokens of a text."""
    body = await read_body(request, LlamaTokenizeBody)
    vocab = await dependencies.vocabulary(request, body)
    content = body.get("content", [])
    options = {"add_special": body.get("add_special", False), "parse_special": body.get("parse_special", True)}
    tokenize = partial(encode_mixed, vocab, [content] if isinstance(content, str) else content, **options)
    tokens = await dependencies.in_thread(request, tokenize)

    def with_piece(token: int) -> Json:
        piece = vocab.piece(token)
        try:
            return {"id": token, "piece": piece.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(piece)}

    listed = LazyList(with_piece, tokens, batch=256) if body.get("with_pieces") else LazyList(int, tokens, batch=4096)
    return lazy_json_response(request, {"tokens": listed})


@router.post("/detokenize", openapi_extra=documented(LlamaDetokenizeBody))
async def llama_detokenize(request: Request) -> Response:
    """The pieces of tokens, joined. Control tokens and a leading space are kept."""
    body = await read_body(request, LlamaDetokenizeBody)
    vocab = await dependencies.vocabulary(request, body)
    data = await dependencies.in_thread(request, lambda: b"".join(map(vocab.piece, body.get("tokens", []))))
    return json_response({"content": data.decode(errors="replace")})


@router.post("/apply-template", openapi_extra=documented(ChatBody))
async def apply_template(request: Request) -> Response:
    """The prompt that `/v1/chat/completions` would run, as text for `/completion`."""
    body = await read_body(request, ChatBody)
    _, llm, _ = await dependencies.llm_for(request, body)
    given = only(ChatOptions, {**body, "logprobs": None, "prediction": None})
    options = dependencies.drop_unusable_reasoning(request, llm, given)
    tokens = await dependencies.in_thread(request, lambda: llm.prompt_tokens(body["messages"], **options))
    if min(tokens, default=0) < 0:
        raise RequestError("A prompt with an image has no text form.", "messages")
    vocab = llm.model.vocab
    # The BOS token is dropped, because `/completion` adds it again.
    tokens = tokens[1:] if vocab.adds_bos else tokens
    return json_response({"prompt": await dependencies.in_thread(request, lambda: vocab.decode(tokens, special=True))})


def encode_mixed(
    vocab: native.Vocab, parts: Sequence[int | str], *, add_special: bool = True, parse_special: bool = True
) -> list[int]:
    """Tokenize the texts among `parts`. Only one that comes first gets the special tokens of `add_special`."""
    tokens = []
    for index, part in enumerate(parts):
        if isinstance(part, str):
            tokens += vocab.encode(part, add_special=add_special and index == 0, parse_special=parse_special)
        else:
            tokens.append(part)
    return vocab.check(tokens)
