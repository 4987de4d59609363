"""`/extras/tokenize` and related routes, compatible with llama-cpp-python's server."""

from __future__ import annotations

from functools import partial
from typing import Required

from fastapi import APIRouter, Request, Response
from pydantic import StrictInt

from llamasrv._options import StrictDict
from llamasrv.server.http.encoding import LazyList
from llamasrv.server.http.responses import json_response, lazy_json_response
from llamasrv.server.protocol.bodies import documented, read_body
from llamasrv.server.routes import dependencies

router = APIRouter()


class TokenizeBody(StrictDict, total=False):
    input: Required[str]
    model: str


class DetokenizeBody(StrictDict, total=False):
    tokens: Required[list[StrictInt]]
    model: str


@router.post("/extras/tokenize", openapi_extra=documented(TokenizeBody))
async def tokenize(request: Request) -> Response:
    """The tokens of a text: with BOS if the model wants it, and with markers such as `<|im_end|>` read as tokens."""
    return lazy_json_response(request, {"tokens": LazyList(int, await _tokens(request), batch=4096)})


@router.post("/extras/tokenize/count", openapi_extra=documented(TokenizeBody))
async def count_tokens(request: Request) -> Response:
    return json_response({"count": len(await _tokens(request))})


@router.post("/extras/detokenize", openapi_extra=documented(DetokenizeBody))
async def detokenize(request: Request) -> Response:
    """The text of tokens, without any control tokens."""
    body = await read_body(request, DetokenizeBody)
    vocab = await dependencies.vocabulary(request, body)
    return json_response({"text": await dependencies.in_thread(request, partial(vocab.decode, body["tokens"]))})


async def _tokens(request: Request) -> list[int]:
    body = await read_body(request, TokenizeBody)
    vocab = await dependencies.vocabulary(request, body)
    return await dependencies.in_thread(request, partial(vocab.encode, body["input"], parse_special=True))
