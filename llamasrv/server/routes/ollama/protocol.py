"""What Ollama's routes share: model names, options and times."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from datetime import UTC, datetime
from itertools import islice
from typing import Annotated, Any

from fastapi import Request
from pydantic import Field

from llamasrv._options import StrictDict
from llamasrv.errors import RequestError
from llamasrv.models.names import DEFAULT_TAG
from llamasrv.server.http.auth import has_isolated_keys
from llamasrv.server.protocol.ignored import note_ignored
from llamasrv.server.registry.model_registry import registry
from llamasrv.server.registry.specs import MAX_NAME_CHARACTERS

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_DURATION_PART = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNIT_SECONDS)})")
# More than the response's header can list.
_MAX_REPORTED_OPTIONS = 256

ModelName = Annotated[str, Field(max_length=MAX_NAME_CHARACTERS + len(DEFAULT_TAG))]


class ModelFields(StrictDict, total=False):
    """The fields of every request that runs a model."""

    model: ModelName
    options: Annotated[dict[str, Any], Field(description="Samplers, `num_predict` and `stop`. Others are ignored.")]
    keep_alive: Annotated[
        float | Annotated[str, Field(max_length=64)],
        Field(description="How long the model stays loaded, in seconds or as `5m`. A negative time is for ever."),
    ]


def read_options(request: Request, body: ModelFields, used: Collection[str] = ()) -> dict[str, Any]:
    """Return those of `options` that are `used`. The others are reported as ignored."""
    given = {name: value for name, value in body.get("options", {}).items() if value is not None}
    unused = (f"options.{name}" for name in given if name not in used)
    note_ignored(request, *islice(unused, _MAX_REPORTED_OPTIONS))
    return {name: given[name] for name in used if name in given}


def tagged(name: str) -> str:
    """Return a model's name as Ollama lists it. Some apps add the default tag before they look for it in the list."""
    return name if ":" in name else name + DEFAULT_TAG


async def keep_loaded(request: Request, body: ModelFields) -> None:
    """Apply `keep_alive` to the request's model. If that is not the client's to unload, report it as ignored."""
    if "keep_alive" not in body:
        return
    seconds, models = _seconds(body["keep_alive"]), registry(request)
    if models.is_borrowed or has_isolated_keys(request):
        note_ignored(request, "keep_alive")
    else:
        (await models.find(body.get("model")))[1].keep_alive = math.inf if seconds < 0 else seconds


def _seconds(duration: float | str) -> float:
    """Return the seconds of a number, or of a duration as Go writes it."""
    if not isinstance(duration, str):
        return duration
    unsigned = duration[1:] if duration.startswith(("-", "+")) else duration
    if not unsigned or _DURATION_PART.sub("", unsigned):
        raise RequestError(
            f"keep_alive must be seconds, or a time such as 5m or 1h30m, not {duration!r}.", "keep_alive"
        )
    seconds = sum(float(count) * _UNIT_SECONDS[unit] for count, unit in _DURATION_PART.findall(unsigned))
    return -seconds if duration.startswith("-") else seconds


def timestamp(seconds: float | None = None) -> str:
    """Return a time, by default the present, in RFC 3339."""
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
