"""Sends requests to a running llamasrv server, for the commands that inspect one."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import Field

from llamasrv._options import StrictDict
from llamasrv.errors import RequestError
from llamasrv.profiling.client import Client, Json, MeasurementError, ResponseError


class ServerAddress(StrictDict, total=False):
    """Where a server is, and its key."""

    url: Annotated[str | None, Field(default=None, description="The address of a running server.")]
    api_key: Annotated[str | None, Field(default=None, description="Its key, if it has one.")]


def send(server: ServerAddress, path: str, body: Json | None = None) -> Any:
    """Return the JSON answer to a GET of `path`, or to a POST if there is a `body`."""
    url = server["url"] or ""
    # The variable that gives a server its keys may list several.
    key = (server.get("api_key") or "").partition(",")[0].strip()
    try:
        return Client(url if "://" in url else f"http://{url}", key).call(path, body)
    except ResponseError as error:
        raise RequestError(f"{error}{' Pass --api-key.' * (error.status == 401)}") from None
    except MeasurementError as error:
        raise RequestError(f"No llamasrv server answers: {error}. Start one, or pass --url.") from None
