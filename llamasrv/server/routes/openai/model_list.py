"""`/v1/models`."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response

from llamasrv.server.http.responses import json_response
from llamasrv.server.registry.model_registry import registry

router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    """Every model and LoRA adapter. Listing them loads none."""
    models = registry(request)
    return json_response({"object": "list", "data": list(map(models.card, models.names))})


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    """A server with one model and no adapters answers to any name."""
    return json_response(registry(request).card(name))
