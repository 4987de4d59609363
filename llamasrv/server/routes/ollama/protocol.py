"""What Ollama's routes share: model names, options and times."""

from __future__ import annotations

from collections.abc import Collection
from datetime import UTC, datetime
from itertools import islice
from typing import Annotated, Any

from fastapi import Request
from pydantic import Field

from llamasrv._options import StrictDict
from llamasrv.server.protocol.ignored import note_ignored
from llamasrv.server.registry.model_registry import registry
from llamasrv.server.registry.specs import MAX_NAME_CHARACTERS

DEFAULT_TAG = ":latest"
# More than the response's header can list.
_MAX_REPORTED_OPTIONS = 256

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
