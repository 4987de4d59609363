"""The further paths under which llama-server serves OpenAI's routes."""

from __future__ import annotations

from fastapi import APIRouter

from llamasrv.server.http.auth import AnyContentTypeRoute
from llamasrv.server.routes import models
from llamasrv.server.routes.openai import chat_completions, embeddings, responses

# `/completions` and `/embeddings` are not among them, since llama-server has formats of its own there.
ALIASES = (
    ("POST", "/chat/completions", chat_completions.create_chat_completion),
    ("POST", "/responses", responses.create_response),
    ("POST", "/responses/input_tokens", responses.count_input_tokens),
    ("POST", "/rerank", embeddings.rerank),
    ("POST", "/reranking", embeddings.rerank),
    ("POST", "/v1/reranking", embeddings.rerank),
    ("GET", "/models", models.list_models),
)

router = APIRouter(route_class=AnyContentTypeRoute)
for method, path, endpoint in ALIASES:
    router.add_api_route(path, endpoint, methods=[method], include_in_schema=False)
