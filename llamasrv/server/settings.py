"""The server's options. Each is a flag and a `LLAMASRV_*` variable."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Required

from pydantic import AfterValidator, BeforeValidator, Field, with_config

from llamasrv.api.options import LLMOptions
from llamasrv.errors import RequestError
from llamasrv.models import DEFAULT_MODEL
from llamasrv.native._options import STRICT_KEYS, CommaList, checked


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
class ModelSettings(LLMOptions, total=False):
    """What may be set for every model at once, or for one."""

    pooling: Annotated[
        Literal["mean", "cls", "last", "rank"] | None,
        BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name),
        Field(default=None, description="Serve embeddings pooled this way. Default: as the model says."),
    ]
    default_lora: Annotated[
        str | None, Field(default=None, description="An adapter, as FILE[:SCALE], that is on under the model's name.")
    ]
    idle_timeout: Annotated[
        float | None,
        Field(
            default=None,
            ge=0,
            description="Seconds without a request before a model unloads; 0 never. Default: 600 if there are several.",
        ),
    ]


@with_config(STRICT_KEYS)
class ModelEntry(ModelSettings, total=False):
    model: Required[Annotated[str, Field(min_length=1)]]


@with_config(STRICT_KEYS)
class ServerFlags(ModelSettings, total=False):
    model: Annotated[
        str | list[str] | None,
        Field(
            default=None,
            description="A GGUF file, a folder or a Hub repository, or NAME=MODEL. Repeat it to serve several. "
            f"Default: {DEFAULT_MODEL}.",
        ),
    ]
    alias: Annotated[str | None, Field(default=None, description="A lone model's id in replies. Default: its name.")]
    max_loaded: Annotated[int, Field(default=4, ge=1, description="The most models in memory at once.")]
    load_wait: Annotated[
        float, Field(default=60, ge=0, description="Seconds that a request waits for busy models to make room.")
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


@with_config(STRICT_KEYS)
class ServerOptions(ServerFlags, total=False):
    models: Annotated[
        dict[str, dict[str, Any]], Field(default={}, description="By name, each model and its own settings.")
    ]


def given_part(kind: type, table: Mapping[str, Any], place: str = "") -> dict[str, Any]:
    """`table`, checked but without defaults, which would hide what is set elsewhere. An error names `place`."""
    # A mistyped key is the likelier cause of a missing one, so it is named first.
    is_mistyped = bool(table.keys() - kind.__annotations__.keys())
    try:
        options: dict[str, Any] = checked(kind, {"model": DEFAULT_MODEL, **table} if is_mistyped else table)
    except RequestError as error:
        name = error.param or ""
        raise RequestError(str(error).replace(name, place + name, 1), name) from None
    return {name: options[name] for name, value in table.items() if value is not None}
