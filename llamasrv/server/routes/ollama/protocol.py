"""What Ollama's routes share: model names, the error format, and streams of newline-delimited JSON (NDJSON)."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Collection
from datetime import UTC, datetime
from itertools import islice
from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import Field

from llamasrv._options import StrictDict
from llamasrv.server.http.encoding import json_parts, pieces
from llamasrv.server.http.responses import describe_error, event_stream, json_response
from llamasrv.server.protocol.ignored import note_ignored
from llamasrv.server.registry.model_registry import registry
from llamasrv.server.registry.specs import MAX_NAME_CHARACTERS

DEFAULT_TAG = ":latest"
NDJSON = "application/x-ndjson"
# More than the response's header can list.
_MAX_REPORTED_OPTIONS = 256

_ERROR = {"type": "object", "required": ["error"], "properties": {"error": {"type": "string"}}}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    statuses: {"description": "An error", "content": {"application/json": {"schema": _ERROR}}}
    for statuses in ("4XX", "5XX")
}

ModelName = Annotated[str, Field(max_length=MAX_NAME_CHARACTERS + len(DEFAULT_TAG))]


class ModelFields(StrictDict, total=False):
    """The fields of every request that runs a model."""

    model: ModelName
    options: Annotated[dict[str, Any], Field(description="Samplers, `num_predict` and `stop`. Others are ignored.")]
    keep_alive: Annotated[float | str, Field(description="Ignored: `--idle-timeout` decides.")]


def read_options(request: Request, body: ModelFields, used: Collection[str] = ()) -> dict[str, Any]:
    """Return those of `options` that are `used`. The others, and `keep_alive`, are reported as ignored."""
    given = {name: value for name, value in body.get("options", {}).items() if value is not None}
    if "keep_alive" in body:
        note_ignored(request, "keep_alive")
    unused = (f"options.{name}" for name in given if name not in used)
    note_ignored(request, *islice(unused, _MAX_REPORTED_OPTIONS))
    return {name: given[name] for name in used if name in given}


def tagged(name: str) -> str:
    """Return a model's name as Ollama lists it. Some apps add the default tag before they look for it in the list."""
    return name if ":" in name else name + DEFAULT_TAG


def model_selector(request: Request, asked: str | None) -> dict[str, str]:
    """Return the body for `dependencies` that selects the model `asked`. Case and the default tag do not matter."""
    names = registry(request).names
    if not asked or asked in names:
        return {"model": asked or ""}
    matches = [name for name in names if tagged(name).lower() == tagged(asked).lower()]
    return {"model": min(matches, key=lambda name: tagged(name) != asked, default=asked)}


def timestamp(seconds: float | None = None) -> str:
    """Return a time, by default the present, in RFC 3339."""
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def error_response(error: Exception) -> Response:
    """Return `error` in Ollama's format."""
    status, fields = describe_error(error)
    return json_response({"error": fields["message"]}, status, getattr(error, "headers", None))


def line(document: Any) -> bytes:
    """Encode one line of a stream."""
    return b"".join(pieces([*json_parts(document), b"\n"]))


def line_stream(request: Request, lines: AsyncGenerator[bytes, None], keep_alive: Callable[[], bytes]) -> Response:
    """Stream `lines`, and the result of `keep_alive` at each `ping_interval`. An error becomes the last line."""

    def error_line(error: Exception) -> bytes:
        return line({"error": describe_error(error)[1]["message"]})

    return event_stream(request, lines, error_line, media_type=NDJSON, ping=keep_alive)
