"""`/health`, which needs no key."""

from __future__ import annotations

from fastapi import APIRouter, HTTPException, Request, Response

from llamasrv import LLM
from llamasrv.server.replies import json_reply
from llamasrv.server.served import served

router = APIRouter()


@router.get("/health")
async def health(request: Request) -> Response:
    model = served(request).model
    if isinstance(model, LLM) and model._engine.failure:
        raise HTTPException(503, "The engine has stopped.")
    return json_reply({"status": "ok"})
