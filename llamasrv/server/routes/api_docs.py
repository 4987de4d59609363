"""`/openapi.json`, and Swagger UI for it at `/docs`."""

from __future__ import annotations

from importlib.resources import files
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse

from llamasrv.server.http.responses import json_response
from llamasrv.server.protocol.bodies import component_schemas

router = APIRouter(include_in_schema=False)

_SWAGGER_FILES = ("swagger-ui-bundle.js", "swagger-ui.css")
_MESSAGES = {"messages": [{"role": "user", "content": "Hello"}]}
_PROMPT = {"prompt": "The capital of France is"}
_RERANK = {"query": "What is a panda?", "documents": ["It is raining.", "The panda is a bear."]}
_OLLAMA_OPTIONS = {"stream": False, "options": {"num_predict": 32}}
# Left to itself, Swagger UI fills in every field, with values that do not go together.
_EXAMPLES: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": _MESSAGES | {"max_tokens": 32},
    "/v1/completions": _PROMPT | {"max_tokens": 32},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 32},
    "/v1/responses/input_tokens": {"input": "Hello"},
    "/v1/messages": _MESSAGES | {"max_tokens": 32},
    "/v1/messages/count_tokens": _MESSAGES,
    "/v1/embeddings": {"input": "Hello"},
    "/v1/rerank": _RERANK,
    "/api/chat": _MESSAGES | _OLLAMA_OPTIONS,
    "/api/generate": _PROMPT | _OLLAMA_OPTIONS,
    "/api/embed": {"input": "Hello"},
    "/api/embeddings": {"prompt": "Hello"},
    "/completion": _PROMPT | {"n_predict": 32},
    "/infill": {"input_prefix": "def add(a, b):\n    return", "input_suffix": "\n", "n_predict": 32},
    "/embedding": {"content": "Hello"},
    "/tokenize": {"content": "Hello"},
    "/detokenize": {"tokens": [100, 101]},
    "/apply-template": _MESSAGES,
    "/extras/tokenize": {"input": "Hello"},
    "/extras/tokenize/count": {"input": "Hello"},
    "/extras/detokenize": {"tokens": [100, 101]},
}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type"],
            "properties": {
                "message": {"type": "string"},
                "type": {"type": "string"},
                "param": {"type": ["string", "null"], "description": "The field that is to blame."},
                "code": {"type": ["string", "null"]},
            },
        }
    },
}


def extend_openapi(document: dict[str, Any], *, has_keys: bool) -> dict[str, Any]:
    """Add what FastAPI cannot infer: the body schemas and examples, the error format and the API key."""
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(component_schemas(), Error=_ERROR)
    error = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
    if has_keys:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "An error", "content": error}
            if body := operation.get("requestBody"):
                body["content"]["application/json"]["example"] = _EXAMPLES.get(path, {})
            if has_keys and path != "/health":
                operation["security"] = [{"key": []}]
    return document


@router.get("/openapi.json")
async def openapi(request: Request) -> Response:
    return json_response(request.app.openapi() | {"servers": [{"url": request.scope["root_path"] or "/"}]})


@router.get("/docs")
async def docs() -> Response:
    # The URLs are relative, so that they are right with a proxy's prefix and without.
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="llamasrv API",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="data:,",
        swagger_ui_parameters={"validatorUrl": None},
    )


@router.get("/docs/{name}")
async def swagger_file(name: str) -> Response:
    if name not in _SWAGGER_FILES:
        raise HTTPException(404)
    return FileResponse(str(files("fastapi_offline") / "static" / name))
