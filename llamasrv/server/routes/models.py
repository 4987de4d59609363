"""OpenAI's `/v1/models`, and `/models/load` and `/models/unload` as in llama-server's router mode."""

from __future__ import annotations

import asyncio

from fastapi import APIRouter, HTTPException, Request, Response

from llamasrv._options import StrictDict
from llamasrv.server.http.auth import has_isolated_keys
from llamasrv.server.http.responses import json_response
from llamasrv.server.protocol.bodies import documented, read_body
from llamasrv.server.registry.model_registry import registry
from llamasrv.server.routes import dependencies

router = APIRouter()


class ModelBody(StrictDict, total=False):
    model: str


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    """Every model and LoRA adapter. Listing them loads none."""
    models = registry(request)
    await models.refresh()
    return json_response({"object": "list", "data": list(map(models.card, models.names))})


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    """A server with one model and no adapters answers to any name."""
    models = registry(request)
    return json_response(models.card((await models.find(name))[0]))


@router.post("/models/load", openapi_extra=documented(ModelBody))
async def load_model(request: Request) -> Response:
    """Load one of the server's models, and answer once it is ready."""
    await dependencies.vocabulary(request, await read_body(request, ModelBody))
    return json_response({"success": True})


@router.post("/models/unload", openapi_extra=documented(ModelBody))
async def unload_model(request: Request) -> Response:
    """Free a model's memory. The next request for it loads it again. A model that is in use gives a 409."""
    body, models = await read_body(request, ModelBody), registry(request)
    name, model = await models.find(body.get("model"))
    if models.is_borrowed:
        raise HTTPException(409, f"{name} belongs to the program that runs this server, and cannot be unloaded.")
    if has_isolated_keys(request) and model.key_indexes - {request.state.key_index}:
        raise HTTPException(403, f"Other keys have used {name}, and unloading it would drop their cached prompts.")
    if not models.loader.unload_unless_busy(model):
        raise HTTPException(409, f"{name} is in use. Try again when its requests have ended.")
    if model.unloading:
        await asyncio.wait([model.unloading])
    return json_response({"success": True})
