"""`/metrics`. The values are collected in `server.metrics`."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

router = APIRouter()


@router.get("/metrics", response_class=PlainTextResponse)
async def scrape(request: Request) -> Response:
    """The server's metrics in Prometheus's text format."""
    # Imported at the first scrape, so that a server which nobody scrapes starts sooner.
    from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, PROCESS_COLLECTOR, generate_latest

    text = generate_latest(request.app.state.metrics) + generate_latest(PROCESS_COLLECTOR)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
