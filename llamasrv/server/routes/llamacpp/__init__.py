"""llama-server's own routes."""

from __future__ import annotations

from fastapi import APIRouter

from llamasrv.server.http.auth import AnyContentTypeRoute
from llamasrv.server.routes.llamacpp import completion, embeddings, props, tokens

router = APIRouter(route_class=AnyContentTypeRoute)
for routes in (completion, embeddings, props, tokens):
    router.include_router(routes.router)
