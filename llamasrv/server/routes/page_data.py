"""The routes that the chat page calls many times a minute. They are no public API, and are logged only at debug."""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field

from llamasrv._options import StrictDict
from llamasrv.server.http.responses import json_response
from llamasrv.server.protocol.bodies import read_body
from llamasrv.server.routes import dependencies
from llamasrv.server.routes.models import list_models

router = APIRouter(include_in_schema=False)
router.add_api_route("/page/models", list_models)

# The page shows a longer reply as plain text.
MAX_MARKDOWN_CHARACTERS = 2**17


class MarkdownBody(StrictDict):
    text: Annotated[str, Field(max_length=MAX_MARKDOWN_CHARACTERS)]


@router.post("/page/markdown")
async def render_markdown(request: Request) -> Response:
    body = await read_body(request, MarkdownBody)

    def rendered() -> str:
        from llamasrv.server.markdown import render  # Only the page needs it, so start-up does not wait for it.

        return render(body["text"])

    return json_response({"html": await dependencies.in_thread(request, rendered)})
