"""Sends requests to a running llamasrv server, for the commands that inspect one."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Annotated, Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from pydantic import Field, with_config
from typing_extensions import TypedDict

from llamasrv._options import STRICT_KEYS
from llamasrv.errors import RequestError
from llamasrv.install.source import NETWORK_ERRORS

_TIMEOUT_SECONDS = 120


@with_config(STRICT_KEYS)
class ServerAddress(TypedDict, total=False):
    """Where a server is, and its key."""

    url: Annotated[str | None, Field(default=None, description="The address of a running server.")]
    api_key: Annotated[str | None, Field(default=None, description="Its key, if it has one.")]


def send(server: ServerAddress, path: str, body: object = None) -> Any:
    """Return the JSON answer to a GET of `path`, or to a POST if there is a `body`."""
    root = (server["url"] or "").rstrip("/").removesuffix("/v1")
    url = (root if "://" in root else f"http://{root}") + path
    headers = {"Content-Type": "application/json"}
    if keys := server.get("api_key"):
        # The variable that gives a server its keys may list several.
        headers["Authorization"] = f"Bearer {keys.partition(',')[0].strip()}"
    try:
        request = Request(url, None if body is None else json.dumps(body).encode(), headers)
        with build_opener(ProxyHandler({})).open(request, timeout=_TIMEOUT_SECONDS) as response:
            return json.load(response)
    except HTTPError as error:
        message: Any = error.reason
        with suppress(ValueError, LookupError, TypeError):
            message = json.load(error)["error"]
            message = message["message"]  # Ollama's routes have the text one level up.
        advice = " Pass --api-key." if error.code == 401 else ""
        raise RequestError(f"{url} answered {error.code}: {message}{advice}") from None
    except NETWORK_ERRORS as error:
        raise RequestError(f"No llamasrv server answers at {root} ({error}). Start one, or pass --url.") from None
