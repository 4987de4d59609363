"""The server's options. Each is a flag and a `LLAMASRV_*` variable."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, with_config

from llamasrv.api.options import NamedModel
from llamasrv.native._options import STRICT_KEYS


def _explain_service_link(port: Any) -> Any:
    if isinstance(port, str) and port.startswith("tcp://"):
        raise ValueError(
            f"{port} is not a port. Kubernetes sets LLAMASRV_PORT like this for a service named llamasrv: "
            "pass --port, or set enableServiceLinks to false"
        )
    return port


def _split(listed: Any) -> Any:
    return [item.strip() for item in listed.split(",")] if isinstance(listed, str) else listed


CommaList = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_split)]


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
    root_path: Annotated[str, Field(default="", description="The path prefix that a proxy serves this under.")]
    ssl_certfile: Annotated[str | None, Field(default=None, description="Serve HTTPS with this certificate.")]
    ssl_keyfile: Annotated[str | None, Field(default=None, description="The certificate's key, if it is apart.")]
    ping_interval: Annotated[
        float, Field(default=15, ge=0, description="Seconds between a stream's keep-alive comments; 0 sends none.")
    ]
