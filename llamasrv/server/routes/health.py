"""`/health`, which needs no key."""

from __future__ import annotations

from fastapi import APIRouter, HTTPException, Request, Response

from llamasrv.server.replies import json_reply
from llamasrv.server.served import served

router = APIRouter()


@router.get("/health")
async def health(request: Request) -> Response:
    """200 for as long as requests can be served. It never waits for a model."""
    if served(request).failure:
        raise HTTPException(503, "An engine has stopped.")
    return json_reply({"status": "ok"})
