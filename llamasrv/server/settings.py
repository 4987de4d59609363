"""The server's options. Each is a flag and a `LLAMASRV_*` variable."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, with_config

from llamasrv.api.options import NamedModel
from llamasrv.native._options import STRICT_KEYS, CommaList


def _explain_service_link(port: Any) -> Any:
    if isinstance(port, str) and port.startswith("tcp://"):
        raise ValueError(
            f"{port} is not a port. Kubernetes sets LLAMASRV_PORT like this for a service named llamasrv: "
            "pass --port, or set enableServiceLinks to false"
        )
    return port


def _origins(listed: list[str]) -> list[str]:
    """As a browser spells them."""
    origins = [origin.lower().rstrip("/") for origin in listed]
    if odd := [origin for origin in origins if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+", origin)]:
        raise ValueError(f"{odd[0]!r} is not an origin: write it as https://app.example.com, or * for all")
    return origins


def _prefix(path: str) -> str:
    return f"/{path.strip('/')}".rstrip("/")


@with_config(STRICT_KEYS)
class ServerOptions(NamedModel, total=False):
    alias: Annotated[str | None, Field(default=None, description="The model's id in replies. Default: its name.")]
    pooling: Annotated[
        Literal["mean", "cls", "last", "rank"] | None,
        Field(default=None, description="Serve embeddings pooled this way. Default: as the model says."),
    ]
    host: Annotated[str, Field(default="127.0.0.1", description="The address to listen on.")]
    port: Annotated[
        int, BeforeValidator(_explain_service_link), Field(default=8000, ge=0, le=65535, description="0 picks one.")
    ]
    api_key: Annotated[CommaList, Field(default=[], description="Keys, joined by commas, of which clients need one.")]
    isolate_keys: Annotated[
        bool, Field(default=False, description="Share no cached prefixes or drafts between API keys.")
    ]
    cors_origins: Annotated[
        CommaList,
        AfterValidator(_origins),
        Field(default=[], description="Origins, joined by commas, whose pages may call the server; * is all."),
    ]
    allowed_hosts: Annotated[
        CommaList, Field(default=[], description="Names, joined by commas, that the server goes by; * is all.")
    ]
    root_path: Annotated[
        str, AfterValidator(_prefix), Field(default="", description="The path prefix that a proxy serves this under.")
    ]
    ssl_certfile: Annotated[str | None, Field(default=None, description="Serve HTTPS with this certificate.")]
    ssl_keyfile: Annotated[str | None, Field(default=None, description="The certificate's key, if it is apart.")]
    ping_interval: Annotated[
        float, Field(default=15, ge=0, description="Seconds between a stream's keep-alive comments; 0 sends none.")
    ]
    max_queue: Annotated[
        int, Field(default=1024, ge=0, description="Choices that may wait for a slot; more requests get a 429.")
    ]
    client_timeout: Annotated[
        int, Field(default=120, ge=1, description="Seconds before a client that neither sends nor reads is dropped.")
    ]
    step_timeout: Annotated[
        float, Field(default=900, ge=0, description="Exit if one step of the engine takes this many seconds; 0 never.")
    ]
    drain_timeout: Annotated[
        int, Field(default=25, ge=0, description="Seconds that requests get to finish after SIGTERM or Ctrl-C.")
    ]
    log_format: Annotated[Literal["text", "json"], Field(default="text", description="text or json.")]
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        BeforeValidator(lambda level: str(level).lower()),
        Field(default="info", description="debug, info, warning or error. Requests are logged at info."),
    ]
