"""The chat page at `/`. Its files are static and need no key; what it shows comes from routes that do."""

from __future__ import annotations

from functools import cache
from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

router = APIRouter(include_in_schema=False)

_SCRIPTS = ("page", "dom", "panels", "server", "status", "store", "transcript")
_FILES = {"page.css": "text/css"} | {f"{name}.js": "text/javascript" for name in _SCRIPTS}
_HEADERS = {
    # Should a model's text ever become markup, it could still run nothing and send nothing anywhere.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@cache
def _read(name: str) -> bytes:
    return files("llamasrv.server").joinpath("static", name).read_bytes()


# Ollama's clients find out whether the server is up with HEAD.
@router.api_route("/", methods=["GET", "HEAD"])
async def page() -> Response:
    return Response(_read("index.html"), headers=_HEADERS, media_type="text/html")


@router.get("/static/{name}")
async def static_file(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    return Response(_read(name), headers=_HEADERS, media_type=_FILES[name])
