"""Puts the routes together."""

from __future__ import annotations

from typing import Any

from fastapi import Depends, FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from llamasrv import __version__
from llamasrv.errors import LlamasrvError
from llamasrv.server import catalog, chat_completions, completions, embeddings, extras, health, messages, responses
from llamasrv.server.access import require_key
from llamasrv.server.bodies import component_schemas
from llamasrv.server.replies import error_reply
from llamasrv.server.served import Served
from llamasrv.server.settings import ServerOptions

GUARDED = (chat_completions, completions, responses, messages, embeddings, extras, catalog)


class App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document.setdefault("components", {}).setdefault("schemas", {}).update(component_schemas())
        return document


def create_app(served: Served, options: ServerOptions) -> FastAPI:
    app = App(title="llamasrv", version=__version__, redoc_url=None, root_path=options["root_path"])
    app.state.served, app.state.options = served, options
    for kind in (LlamasrvError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, error_reply)
    app.include_router(health.router)
    for routes in GUARDED:
        app.include_router(routes.router, dependencies=[Depends(require_key)])
    return app
