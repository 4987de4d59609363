"""llama-server's own routes, and the paths without `/v1` under which it also serves OpenAI's."""

from __future__ import annotations

from fastapi import APIRouter

from llamasrv.server.http.auth import AnyContentTypeRoute
from llamasrv.server.routes.llamacpp import completion, embeddings, props, tokens
from llamasrv.server.routes.openai import chat_completions, model_list, responses
from llamasrv.server.routes.openai.embeddings import rerank

# `/completions` and `/embeddings` are not among them: in llama-server those have its own format.
ALIASES = (
    ("POST", "/chat/completions", chat_completions.create_chat_completion),
    ("POST", "/responses", responses.create_response),
    ("POST", "/responses/input_tokens", responses.count_input_tokens),
    ("POST", "/rerank", rerank),
    ("POST", "/reranking", rerank),
    ("POST", "/v1/reranking", rerank),
    ("GET", "/models", model_list.list_models),
)

router = APIRouter(route_class=AnyContentTypeRoute)
for routes in (completion, embeddings, props, tokens):
    router.include_router(routes.router)
for method, path, endpoint in ALIASES:
    router.add_api_route(path, endpoint, methods=[method], include_in_schema=False)
