"""Who may call: API keys, and the checks that keep a foreign web page from driving the server."""

from __future__ import annotations

import base64
import ipaddress
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from llamasrv.server.replies import error_reply
from llamasrv.server.settings import ServerOptions

# No public DNS serves these, so no web page can be loaded from them.
_LOCAL_SUFFIXES = (".localhost", ".internal")


async def require_key(request: Request) -> None:
    """A dependency of routes and not a check of paths, so no proxy prefix or odd spelling gets around it."""
    if not _is_let_in(request, _offered_keys(request)):
        message = "A valid API key is needed: send 'Authorization: Bearer KEY'."
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


async def require_key_or_password(request: Request) -> None:
    """For pages that a browser opens. It resends a password unasked, so no route that does anything takes one."""
    offered = _offered_keys(request)
    with suppress(ValueError):
        offered.append(base64.b64decode(_credentials(request, "basic")).partition(b":")[2])
    if not _is_let_in(request, offered):
        message = "A valid API key is needed: give it as the password, with any user name."
        raise HTTPException(401, message, {"WWW-Authenticate": 'Basic realm="The API key is the password"'})


def cache_salt(request: Request, asked: str | None = None) -> str | None:
    """What every generating route must pass as `cache_salt`."""
    if not request.app.state.options["isolate_keys"]:
        return asked
    return f"{request.state.key_index}:{asked or ''}"


def _credentials(request: Request, scheme: str) -> str:
    given, _, credentials = request.headers.get("authorization", "").partition(" ")
    return credentials.strip() if given.lower() == scheme else ""


def _offered_keys(request: Request) -> list[bytes]:
    return [key.encode("latin-1") for key in (_credentials(request, "bearer"), request.headers.get("x-api-key", ""))]


def _is_let_in(request: Request, offered: list[bytes]) -> bool:
    keys = [key.encode() for key in request.app.state.options["api_key"]]
    matches = [index for index, key in enumerate(keys) for one in offered if secrets.compare_digest(one, key)]
    if matches or not keys:
        request.state.key_index = matches[0] if keys else 0
    return bool(matches) or not keys


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class BrowserGate:
    """Refuses what a browser sends for another site's page, directly or after that site's name is rebound to us."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app = app
        self._origins = options["cors_origins"]
        self._hosts = [host.lower() for host in options["allowed_hosts"]]
        # A rebound page has no key, and a server that is open to the network goes by names that we cannot know.
        is_exposed_to_rebinding = is_loopback(options["host"]) and not options["api_key"]
        self._checks_host = "*" not in self._hosts and (is_exposed_to_rebinding or bool(self._hosts))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (refusal := self._refusal(Headers(scope=scope))):
            app = await error_reply(Request(scope), HTTPException(403, refusal))
        await app(scope, receive, send)

    def _refusal(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        if self._checks_host and not self._knows(host):
            return f"This server does not go by the name {host[:100]!r}. Add it to --allowed-hosts."
        if origin is None or origin in self._origins or "*" in self._origins:
            return None
        # A proxy may have rewritten Host, but a browser's own word on the origin survives that.
        if origin.partition("://")[2] == host or headers.get("sec-fetch-site") == "same-origin":
            return None
        return f"Pages from {origin[:100]!r} may not call this server. Add that origin to --cors-origins."

    def _knows(self, host: str) -> bool:
        try:
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            if not (
                name == "localhost" or name.endswith(_LOCAL_SUFFIXES) or name in self._hosts or host in self._hosts
            ):
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True
