"""`/v1/models`."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response

from llamasrv.server.replies import json_reply
from llamasrv.server.served import served

router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    return json_reply({"object": "list", "data": [served(request).card()]})


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    """A server with one model answers to any name."""
    return json_reply(served(request).card())
