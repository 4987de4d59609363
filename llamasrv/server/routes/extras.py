"""`/extras/tokenize` and its kin, as llama-cpp-python's server has them."""

from __future__ import annotations

import asyncio
from typing import Required

from fastapi import APIRouter, Request, Response
from pydantic import StrictInt, with_config
from typing_extensions import TypedDict

from llamasrv.native._options import STRICT_KEYS
from llamasrv.server import lookup
from llamasrv.server.bodies import documented, read_body
from llamasrv.server.replies import json_reply

router = APIRouter()


@with_config(STRICT_KEYS)
class TokenizeBody(TypedDict, total=False):
    input: Required[str]
    model: str


@with_config(STRICT_KEYS)
class DetokenizeBody(TypedDict, total=False):
    tokens: Required[list[StrictInt]]
    model: str


@router.post("/extras/tokenize", openapi_extra=documented(TokenizeBody))
async def tokenize(request: Request) -> Response:
    """The tokens of a text: with BOS if the model wants it, and with markers such as `<|im_end|>` read as tokens."""
    return json_reply({"tokens": await _tokens(request)})


@router.post("/extras/tokenize/count", openapi_extra=documented(TokenizeBody))
async def count_tokens(request: Request) -> Response:
    return json_reply({"count": len(await _tokens(request))})


@router.post("/extras/detokenize", openapi_extra=documented(DetokenizeBody))
async def detokenize(request: Request) -> Response:
    """The text of tokens, less any control tokens."""
    body = await read_body(request, DetokenizeBody)
    vocab = await lookup.vocabulary(request, body)
    return json_reply({"text": await asyncio.to_thread(vocab.decode, body["tokens"])})


async def _tokens(request: Request) -> list[int]:
    body = await read_body(request, TokenizeBody)
    vocab = await lookup.vocabulary(request, body)
    return await asyncio.to_thread(vocab.encode, body["input"], parse_special=True)
