"""Builds the FastAPI application: its state, middleware, error handlers and routes."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from llamasrv import __version__, _disk_store
from llamasrv._options import checked
from llamasrv.api.options import ChatOptions
from llamasrv.errors import LlamasrvError
from llamasrv.server.http.admission import AdmissionLimits
from llamasrv.server.http.auth import CrossOriginGuard, require_key, require_key_or_password
from llamasrv.server.http.executors import create_executors
from llamasrv.server.http.middleware import RequestMiddleware
from llamasrv.server.http.responses import describe_error, json_response
from llamasrv.server.metrics import Metrics
from llamasrv.server.protocol.fields import ChatBody
from llamasrv.server.protocol.validation import validate
from llamasrv.server.registry.model_registry import ModelRegistry
from llamasrv.server.routes import (
    aliases,
    anthropic,
    api_docs,
    chat_page,
    extras,
    health,
    llamacpp,
    models,
    monitoring,
    ollama,
    page_data,
)
from llamasrv.server.routes.openai import chat_completions, completions, embeddings, responses
from llamasrv.server.routes.openai.responses.store import ResponseStore
from llamasrv.server.settings import ServerOptions

AUTHENTICATED_ROUTES = (
    *(chat_completions, completions, responses, embeddings, models),
    *(anthropic, ollama, llamacpp, aliases, extras, monitoring, page_data),
)


class App(FastAPI):
    """FastAPI with the server's path prefix, OpenAPI additions and middleware."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # uvicorn's own setting adds the prefix to every path, and so suits only a proxy that strips it.
        scope["root_path"] = self.state.options["root_path"]
        await super().__call__(scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        return api_docs.extend_openapi(super().openapi(), has_keys=bool(self.state.options["api_key"]))

    def build_middleware_stack(self) -> ASGIApp:
        """Wrap FastAPI's own stack, so that even a 500 has a request id, CORS headers and a log line."""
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
        app = CrossOriginGuard(app, options, _error_response)
        return RequestMiddleware(app, self.state.admission_limits, self.state.metrics)


async def _error_response(request: Request, error: Exception) -> Response:
    """Respond with `error` in OpenAI's format or Ollama's. The path decides, as a 403 or 404 reaches no route."""
    status, fields = describe_error(error)
    is_ollama = request.scope["path"].removeprefix(request.scope["root_path"]).startswith("/api/")
    return json_response({"error": fields["message"] if is_ollama else fields}, status, getattr(error, "headers", None))


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    # Building the commonest route's validators takes tens of milliseconds, for which a first burst would all wait.
    validate({"messages": []}, ChatBody, strict=True)
    checked(ChatOptions, {})
    async with app.state.registry.watchdog():
        with app.state.registry.observed(app.state.metrics.counting_steps):
            yield
            await asyncio.to_thread(app.state.live_trace.stop)


def create_app(registry: ModelRegistry, options: ServerOptions) -> FastAPI:
    """Return the application that serves the models of `registry`."""
    app = App(title="llamasrv", version=__version__, openapi_url=None, lifespan=_lifespan)
    app.state.registry, app.state.options = registry, options
    app.state.admission_limits = AdmissionLimits(options["max_queue"], registry.slots)
    app.state.metrics = Metrics(registry)
    app.state.executors, app.state.encoding_lock = create_executors(), asyncio.Lock()
    folder, mib = _disk_store.root() / _disk_store.RESPONSES, options["cache_disk"]
    app.state.responses = ResponseStore(disk=_disk_store.DiskStore(folder, mib << 20) if mib else None)
    app.state.live_trace = monitoring.LiveTrace(registry)
    for kind in (LlamasrvError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    app.include_router(health.router)
    app.include_router(chat_page.router)
    for routes in AUTHENTICATED_ROUTES:
        app.include_router(routes.router, dependencies=[Depends(require_key)])
    app.include_router(api_docs.router, dependencies=[Depends(require_key_or_password)])
    return app
