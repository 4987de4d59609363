"""API keys."""

from __future__ import annotations

import secrets

from fastapi import HTTPException, Request


async def require_key(request: Request) -> None:
    """A dependency of routes and not a check of paths, so no proxy prefix or odd spelling gets around it."""
    keys = request.app.state.options["api_key"]
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    offered = bearer.strip() if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")
    matches = [secrets.compare_digest(offered.encode("latin-1"), key.encode()) for key in keys]
    if keys and not any(matches):
        message = "A valid API key is needed: send 'Authorization: Bearer KEY'."
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
    request.state.key_index = matches.index(True) if keys else 0


def cache_salt(request: Request, asked: str | None = None) -> str | None:
    """What every generating route must pass as `cache_salt`."""
    if not request.app.state.options["isolate_keys"]:
        return asked
    return f"{request.state.key_index}:{asked or ''}"
