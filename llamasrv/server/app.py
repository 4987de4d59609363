"""Puts the routes together, behind the checks that they all share."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import Depends, FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from llamasrv import __version__
from llamasrv.errors import LlamasrvError
from llamasrv.server import (
    catalog,
    chat_completions,
    completions,
    embeddings,
    extras,
    health,
    messages,
    metrics,
    page,
    reference,
    responses,
)
from llamasrv.server.access import BrowserGate, require_key, require_key_or_password
from llamasrv.server.replies import error_reply
from llamasrv.server.responses.store import Store
from llamasrv.server.served import Served
from llamasrv.server.settings import ServerOptions
from llamasrv.server.traffic import Room, Traffic

GUARDED = (chat_completions, completions, responses, messages, embeddings, extras, catalog, metrics)


class App(FastAPI):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # uvicorn's own setting adds the prefix to every path, and so suits only a proxy that strips it.
        scope["root_path"] = self.state.options["root_path"]
        await super().__call__(scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        return reference.complete(super().openapi(), has_keys=bool(self.state.options["api_key"]))

    def build_middleware_stack(self) -> ASGIApp:
        """Around FastAPI's own, so that even a 500 has its id, its CORS headers and its line in the log."""
        app, options = super().build_middleware_stack(), self.state.options
        if origins := options["cors_origins"]:
            app = CORSMiddleware(
                app,
                allow_origins=origins,
                allow_methods=["*"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=["Retry-After", "X-Request-Id"],
            )
        return Traffic(BrowserGate(app, options), self.state.room, self.state.metrics)


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with app.state.served.watched():
        with app.state.served.observed(app.state.metrics.counting_steps):
            yield


def create_app(served: Served, options: ServerOptions) -> FastAPI:
    app = App(title="llamasrv", version=__version__, openapi_url=None, lifespan=_lifespan)
    app.state.served, app.state.options = served, options
    app.state.room = Room(options["max_queue"], served.slots)
    app.state.metrics = metrics.Metrics(served.models)
    app.state.responses = Store()
    for kind in (LlamasrvError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, error_reply)
    app.include_router(health.router)
    app.include_router(page.router)
    for routes in GUARDED:
        app.include_router(routes.router, dependencies=[Depends(require_key)])
    app.include_router(reference.router, dependencies=[Depends(require_key_or_password)])
    return app
