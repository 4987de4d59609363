"""Sends a batch's requests to the application, many at a time, and writes each response as it comes."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fastapi import FastAPI
from starlette.types import Message

from llamasrv._options import INT32_MAX, checked
from llamasrv._progress import progress
from llamasrv.errors import DecodeError, ModelError, RequestError
from llamasrv.server.app import create_app
from llamasrv.server.batch.files import BatchRequest, open_input, open_output
from llamasrv.server.batch.settings import check_same, digests
from llamasrv.server.registry.model_registry import ModelRegistry
from llamasrv.server.registry.specs import model_specs
from llamasrv.server.settings import ServerOptions

logger = logging.getLogger("llamasrv.server")

# This is twice what a large GPU runs at once, so that a request is always ready for a slot that falls free.
REQUESTS_AT_ONCE = 128
_RETRY_SECONDS = 0.2
# Nothing here waits for a client, and a model may be busy for hours before another gets its memory.
_SERVER_OPTIONS = {"max_queue": INT32_MAX, "load_wait": INT32_MAX}

Write = Callable[[BatchRequest, dict[str, Any]], None]


class Counts(NamedTuple):
    """The results in the output: all, those from an earlier run, and those that are an error."""

    total: int
    earlier: int
    failed: int


def run_batch(source: Path, target: Path, options: dict[str, Any]) -> Counts:
    """Answer the requests in `source` that `target` lacks. Without a model in `options`, they name their own."""
    with open_input(source) as read_requests:
        return _run(read_requests, source, target, options)


def _run(
    read_requests: Callable[[], Iterator[BatchRequest]], source: Path, target: Path, given: dict[str, Any]
) -> Counts:
    ids, models = {}, {}
    for request in read_requests():
        ids[request.custom_id] = request.id
        if isinstance(name := request.body.get("model"), str) and name:
            models[name] = {"model": name}
    if not ids:
        raise RequestError(f"{source} has no requests.")
    with open_output(target) as output:
        if changed := next((name for name, id in output.answered.items() if ids.get(name) != id), None):
            raise RequestError(
                f"{target} has an answer for {changed!r:.80} that is not to a request in {source}. "
                "Choose another output file, or delete that line."
            )
        options = checked(ServerOptions, {**_SERVER_OPTIONS, **given, "models": {} if given.get("model") else models})
        settings = digests(given)
        check_same(output.origins, settings, None if options["models"] else model_specs(options)[0].name, target)
        if n_left := len(ids) - len(output.answered):
            pending = (request for request in read_requests() if request.custom_id not in output.answered)
            _answer(pending, n_left, partial(output.write, settings=settings), options)
        if output.n_written != n_left:
            raise RequestError(f"{source} changed while it was read. Run the command again.")
        return Counts(len(output.answered) + output.n_written, len(output.answered), output.n_failed)


def _answer(requests: Iterator[BatchRequest], count: int, write: Write, options: ServerOptions) -> None:
    try:
        registry = ModelRegistry(options)
    except ModelError as error:
        advice = " To answer with another model than the file names, give it first." if options["models"] else ""
        raise ModelError(f"{error}{advice}") from None
    with closing(registry), progress("Answering", count, in_logs=True) as report:
        asyncio.run(_answer_all(create_app(registry, options), requests, write, report))


async def _answer_all(
    app: FastAPI, requests: Iterator[BatchRequest], write: Write, report: Callable[[float], None]
) -> None:
    n_done = 0

    async def work() -> None:
        nonlocal n_done
        for request in requests:
            # A 429 here means that the large bodies in flight fill their share of memory.
            while (response := await _post(app, request))["status_code"] == 429:
                await asyncio.sleep(_RETRY_SECONDS)
            # The request is not to blame, so it is left for the next run.
            if response["status_code"] == 503 or app.state.registry.failure:
                raise DecodeError(str(app.state.registry.failure or response["body"]["error"]["message"]))
            write(request, response)
            report(n_done := n_done + 1)

    async with app.router.lifespan_context(app):
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(REQUESTS_AT_ONCE):
                    workers.create_task(work())
        except ExceptionGroup as group:
            raise group.exceptions[0] from None


async def _post(app: FastAPI, request: BatchRequest) -> dict[str, Any]:
    """Call the application as an ASGI server would, and return the `response` of the output's line."""
    headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": request.url, "query_string": b"", "headers": headers}
    incoming, sent = asyncio.Queue[Message](), list[Message]()
    incoming.put_nowait({"type": "http.request", "body": json.dumps(request.body).encode()})

    async def send(message: Message) -> None:
        sent.append(message)

    try:
        await app(scope, incoming.get, send)
    except Exception:
        # Starlette raises an unexpected error again after it has answered with a 500.
        if not sent:
            raise
        logger.exception("Request %r failed", request.custom_id)
    start, *parts = sent
    return {
        "status_code": start["status"],
        "request_id": dict(start["headers"])[b"x-request-id"].decode(),
        "body": json.loads(b"".join(part.get("body", b"") for part in parts)),
    }
