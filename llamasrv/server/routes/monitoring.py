"""`/metrics`, and `/extras/trace/start` and `stop`, which record a running server for `llamasrv profile trace`."""

from __future__ import annotations

import asyncio
import threading
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse

from llamasrv import LLM
from llamasrv._options import StrictDict
from llamasrv.api import tracing
from llamasrv.server.http.auth import has_isolated_keys
from llamasrv.server.http.responses import lazy_json_response
from llamasrv.server.protocol.bodies import documented, read_body
from llamasrv.server.registry.model_registry import ModelRegistry

router = APIRouter()

Recordings = dict[str, dict[str, str]]
"""For each model's folder, the text of each file."""


class TraceBody(StrictDict, total=False):
    pass


class LiveTrace:
    """The recording that a client has started, if there is one. Its methods block."""

    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._lock = threading.RLock()
        self._folder: TemporaryDirectory[str] | None = None
        self._observing = ExitStack()

    def start(self) -> None:
        """Record every generating model from now on. A recording that nobody stopped is dropped."""
        with self._lock:
            self.stop()
            folder = self._folder = TemporaryDirectory()

            def recorded(name: str, llm: LLM) -> AbstractContextManager[object]:
                # The other settings may hold the server's paths and its system prompt.
                numbers = {key: value for key, value in llm.options.items() if isinstance(value, int | float)}
                return tracing.record(
                    llm.runtime, Path(folder.name, tracing.subfolder_name(name)), shown_options=numbers
                )

            self._observing.enter_context(self._registry.observed(recorded))

    def stop(self) -> Recordings | None:
        """End the recording and return it, or None if there is none."""
        with self._lock:
            if not (folder := self._folder):
                return None
            self._folder = None
            with folder as root:
                self._observing.close()
                models = Path(root).iterdir()
                return {one.name: {file.name: file.read_text() for file in one.glob("*.jsonl")} for one in models}


@router.get("/metrics", response_class=PlainTextResponse)
async def scrape(request: Request) -> Response:
    """The server's metrics in Prometheus's text format."""
    # The import waits for the first scrape, so that a server which nobody scrapes starts sooner.
    from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, PROCESS_COLLECTOR, generate_latest

    text = generate_latest(request.app.state.metrics) + generate_latest(PROCESS_COLLECTOR)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.post("/extras/trace/start", openapi_extra=documented(TraceBody))
async def start_trace(request: Request) -> Response:
    """Start recording timings and token counts, and no text."""
    await asyncio.to_thread((await _live_trace(request)).start)
    return lazy_json_response(request, {"success": True})


@router.post("/extras/trace/stop", openapi_extra=documented(TraceBody))
async def stop_trace(request: Request) -> Response:
    """Stop, and return the recording's files for each model."""
    recordings = await asyncio.to_thread((await _live_trace(request)).stop)
    if recordings is None:
        raise HTTPException(409, "Nothing is being recorded. Call /extras/trace/start first.")
    return lazy_json_response(request, {"recordings": recordings})


async def _live_trace(request: Request) -> LiveTrace:
    await read_body(request, TraceBody)
    if has_isolated_keys(request):
        raise HTTPException(403, "A trace would show one key's requests to another. Start the server with --trace.")
    found: LiveTrace = request.app.state.live_trace
    return found
