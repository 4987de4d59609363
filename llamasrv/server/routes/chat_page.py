"""The chat page at `/`. Its files are static and need no key; what it shows comes from routes that do."""

from __future__ import annotations

from functools import cache
from importlib.resources import files

from fastapi import APIRouter, HTTPException, Request, Response

router = APIRouter(include_in_schema=False)

_SCRIPTS = ("page", "chat", "compose", "dom", "panels", "server", "status", "store", "transcript")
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


@router.api_route("/", methods=["GET", "HEAD"])
async def page(request: Request) -> Response:
    headers = _HEADERS | {"Vary": "Accept"}
    if "text/html" not in request.headers.get("accept", ""):
        # Ollama's apps look for these words to find out whether the server is up.
        return Response("Ollama is running", headers=headers, media_type="text/plain")
    return Response(_read("index.html"), headers=headers, media_type="text/html")


@router.get("/static/{name}")
async def static_file(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    return Response(_read(name), headers=_HEADERS, media_type=_FILES[name])
