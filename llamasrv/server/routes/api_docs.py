"""`/openapi.json`, and Swagger UI for it at `/docs`."""

from __future__ import annotations

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html

from llamasrv.server.http.bodies import component_schemas
from llamasrv.server.http.responses import json_response

router = APIRouter(include_in_schema=False)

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
    """Add what FastAPI cannot infer: the body schemas, the error format and the API key."""
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(component_schemas(), Error=_ERROR)
    error = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
    if has_keys:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "An error", "content": error}
            if has_keys and path != "/health":
                operation["security"] = [{"key": []}]
    return document


@router.get("/openapi.json")
async def openapi(request: Request) -> Response:
    return json_response(request.app.openapi() | {"servers": [{"url": request.scope["root_path"] or "/"}]})


@router.get("/docs")
async def docs() -> Response:
    # Relative, so that it is right with a proxy's prefix and without.
    return get_swagger_ui_html(openapi_url="openapi.json", title="llamasrv API")
