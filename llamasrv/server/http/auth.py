"""Access control: API keys, and the origin and host checks against CSRF and DNS rebinding."""

from __future__ import annotations

import base64
import hashlib
import ipaddress
import secrets
import socket
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Receive, Scope, Send

from llamasrv.engine.kv.owners import owned_salt
from llamasrv.server.settings import ServerOptions

# No public DNS serves these, so no web page can be loaded from them.
_LOCAL_SUFFIXES = (".localhost", ".internal")
# Machines on a private network go by these, which public DNS does not serve either. Docker Compose's names have no dot.
_NETWORK_SUFFIXES = (".local", ".home.arpa", ".lan", ".svc")


async def require_key(request: Request) -> None:
    """Raise a 401 unless the request has a valid API key, or the server needs none.

    This is a route dependency and not a check of paths, so no proxy prefix or odd spelling gets around it.
    """
    if not _authenticate(request, _offered_keys(request)):
        message = "A valid API key is needed: send 'Authorization: Bearer KEY'."
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


async def require_key_or_password(request: Request) -> None:
    """Like `require_key`, but also accept the key as a Basic password, for pages that a browser opens.

    A browser resends a password unasked, so no route with side effects may use this.
    """
    offered = _offered_keys(request)
    with suppress(ValueError):
        offered.append(base64.b64decode(_credentials(request, "basic")).partition(b":")[2])
    if not _authenticate(request, offered):
        message = "A valid API key is needed: give it as the password, with any user name."
        raise HTTPException(401, message, {"WWW-Authenticate": 'Basic realm="The API key is the password"'})


def has_isolated_keys(request: Request) -> bool:
    """Return whether the server has several keys, whose holders must not learn of or disturb each other's work."""
    options = request.app.state.options
    return bool(options["isolate_keys"]) and len(set(options["api_key"])) > 1


def cache_salt(request: Request, asked: str | None = None) -> str | None:
    """Return the `cache_salt` for a generation. Each isolated key gets salts of its own."""
    if not (request.app.state.options["isolate_keys"] and request.state.owner):
        return asked
    return owned_salt(request.state.owner, hashlib.sha256(asked.encode()).hexdigest() if asked else "")


def may_be_embedded(request: Request) -> bool:
    """Return whether another site's page may have caused the request, as an `<img>` does, without any `Origin`."""
    headers = request.headers
    is_known = "origin" in headers or headers.get("sec-fetch-site") in ("same-origin", "none")
    # A page can add neither of these headers without a preflight.
    has_key = bool(_credentials(request, "bearer") or headers.get("x-api-key"))
    return request.method in ("GET", "HEAD") and _may_be_browser(headers) and not (is_known or has_key)


def _credentials(request: Request, scheme: str) -> str:
    given, _, credentials = request.headers.get("authorization", "").partition(" ")
    return credentials.strip() if given.lower() == scheme else ""


def _offered_keys(request: Request) -> list[bytes]:
    return [key.encode("latin-1") for key in (_credentials(request, "bearer"), request.headers.get("x-api-key", ""))]


def _authenticate(request: Request, offered: list[bytes]) -> bool:
    """Return whether the request may proceed, and if so record which key it used in its `state`."""
    keys = [key.encode() for key in request.app.state.options["api_key"]]
    matches = [index for index, key in enumerate(keys) for one in offered if secrets.compare_digest(one, key)]
    if keys and not matches:
        return False
    request.state.key_index = matches[0] if keys else 0
    # What is kept on disk belongs to the key itself, as another may have its place in the list after a restart.
    request.state.owner = hashlib.sha256(keys[matches[0]]).hexdigest() if keys else ""
    return True


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class AnyContentTypeRoute(APIRoute):
    """A route that reads a body as JSON whatever its Content-Type, unless a browser may have sent it.

    Ollama and llama-server ignore that header, so `curl -d` leaves it wrong. A page must still send JSON's, which
    takes a CORS preflight.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            if not _may_be_browser(request.headers):
                MutableHeaders(scope=request.scope)["content-type"] = "application/json"
                request = Request(request.scope, request.receive)
            return await handler(request)

        return handle


def _may_be_browser(headers: Headers) -> bool:
    # Old browsers post forms without the first two, but no page can change its User-Agent without a preflight.
    agent = headers.get("user-agent", "")
    return "origin" in headers or "sec-fetch-site" in headers or ("Mozilla/" in agent and "PowerShell/" not in agent)


class CrossOriginGuard:
    """Middleware that refuses requests from another site's page, sent directly or by DNS rebinding."""

    def __init__(
        self, app: ASGIApp, options: ServerOptions, refuse: Callable[[Request, Exception], Awaitable[Response]]
    ) -> None:
        self._app = app
        self._refuse = refuse
        self._origins = options["cors_origins"]
        self._hosts = [host.lower() for host in options["allowed_hosts"]]
        # An API key makes the check of the host needless, because a page that uses DNS rebinding does not have the key.
        self._checks_host = "*" not in self._hosts and (not options["api_key"] or bool(self._hosts))
        self._takes_network_names = not (is_loopback(options["host"]) or self._hosts)
        if self._takes_network_names:
            self._hosts = [socket.gethostname().lower(), options["host"].lower()]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (reason := self._why_forbidden(Headers(scope=scope))):
            app = await self._refuse(Request(scope), HTTPException(403, reason))
        await app(scope, receive, send)

    def _why_forbidden(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        if self._checks_host and not self._is_allowed_host(host):
            return f"This server does not go by the name {host[:100]!r}. Add it to --allowed-hosts."
        if origin is None or origin in self._origins or "*" in self._origins:
            return None
        # A proxy may have rewritten Host, but the browser's Sec-Fetch-Site header survives that.
        if origin.partition("://")[2] == host or headers.get("sec-fetch-site") == "same-origin":
            return None
        return f"Pages from {origin[:100]!r} may not call this server. Add that origin to --cors-origins."

    def _is_allowed_host(self, host: str) -> bool:
        try:
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            is_local = name == "localhost" or name.endswith(_LOCAL_SUFFIXES)
            is_local |= self._takes_network_names and ("." not in name or name.endswith(_NETWORK_SUFFIXES))
            if not (is_local or name in self._hosts or host in self._hosts):
                ipaddress.ip_address(name)  # Raises for a name. An IP address cannot be rebound.
        except ValueError:
            return False
        return True
