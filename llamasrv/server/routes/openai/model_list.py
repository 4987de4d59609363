"""`/v1/models`."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response

from llamasrv.server.replies import json_reply
from llamasrv.server.served import served

router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    """Every model and adapter. None is loaded for it."""
    models = served(request)
    return json_reply({"object": "list", "data": list(map(models.card, models.names))})


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    """A server with one model and no adapters answers to any name."""
    return json_reply(served(request).card(name))
