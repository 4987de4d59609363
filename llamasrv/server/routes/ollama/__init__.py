"""Ollama's API, under `/api`."""

from __future__ import annotations

from fastapi import APIRouter, HTTPException

from llamasrv.server.routes.ollama import embeddings, generation, model_list

_ERROR = {"type": "object", "required": ["error"], "properties": {"error": {"type": "string"}}}
_ERROR_RESPONSE = {"description": "An error", "content": {"application/json": {"schema": _ERROR}}}

router = APIRouter(responses={"4XX": _ERROR_RESPONSE, "5XX": _ERROR_RESPONSE})
for routes in (generation, embeddings, model_list):
    router.include_router(routes.router)


async def refuse_management() -> None:
    advice = "Name them with --model, which downloads from the Hugging Face Hub. /api/tags lists them."
    raise HTTPException(501, f"This server is llamasrv, whose models cannot be changed over HTTP. {advice}")


for name in ("push", "create", "copy", "delete", "blobs/{digest}"):
    router.add_api_route(f"/api/{name}", refuse_management, methods=["POST", "DELETE", "HEAD"], include_in_schema=False)
