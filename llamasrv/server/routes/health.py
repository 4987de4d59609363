"""`/health`, which needs no key."""

from __future__ import annotations

from fastapi import APIRouter, HTTPException, Request, Response

from llamasrv.server.http.responses import json_response
from llamasrv.server.registry.model_registry import registry

router = APIRouter()


@router.get("/health")
@router.get("/v1/health", include_in_schema=False)
async def health(request: Request) -> Response:
    """200 for as long as requests can be served. It never waits for a model."""
    if registry(request).failure:
        raise HTTPException(503, "An engine has stopped.")
    return json_response({"status": "ok"})
