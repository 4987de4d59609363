"""The server's options. Each is a flag and a `LLAMASRV_*` variable."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Required

from pydantic import AfterValidator, BeforeValidator, Field

from llamasrv._options import CommaList, as_text, checked_given, request_error
from llamasrv.api.input.defaults import RequestDefaults
from llamasrv.api.options import LLMOptions, gather_defaults
from llamasrv.errors import RequestError
from llamasrv.models import DEFAULT_MODEL


def _explain_service_link(port: Any) -> Any:
    if isinstance(port, str) and port.startswith("tcp://"):
        raise ValueError(
            f"{port} is not a port. Kubernetes sets LLAMASRV_PORT like this for a service named llamasrv: "
            "pass --port, or set enableServiceLinks to false"
        )
    return port


def _origins(spec: list[str]) -> list[str]:
    """Check CORS origins, and normalize them to the form that a browser sends."""
    origins = [origin.lower().rstrip("/") for origin in spec]
    if invalid := [origin for origin in origins if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+", origin)]:
        raise ValueError(f"{invalid[0]!r} is not an origin: write it as https://app.example.com, or * for all")
    return origins


def _prefix(path: str) -> str:
    return f"/{as_text(path).strip('/')}".rstrip("/")


def _keys(given: Any) -> Any:
    # A key that is not UTF-8 is refused, as replacing its bytes would weaken it.
    return as_text(given, "strict") if isinstance(given, str) else given


def _location(text: str) -> str:
    # Pydantic's `min_length` would also refuse a path that the locale could not decode.
    if not text:
        raise ValueError("it is empty: name a GGUF file, a folder or a Hub repository")
    return text


class ModelSettings(LLMOptions, total=False):
    """The options that may be set for all models at once, or for one."""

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


class ModelConfig(ModelSettings, total=False):
    """One model and its settings: a `[models.NAME]` table of the config file."""

    model: Required[Annotated[str, AfterValidator(_location)]]


class ServerFlags(ModelSettings, total=False):
    """The options that are flags of `llamasrv serve`."""

    model: Annotated[
        str | list[str] | None,
        Field(
            default=None,
            description="A GGUF file, a folder or a Hub repository, or NAME=MODEL. Repeat it to serve several. "
            f"Default: {DEFAULT_MODEL}.",
        ),
    ]
    models_dir: Annotated[
        str | list[str] | None,
        Field(default=None, description="Also serve every model in a tree of GGUFs, or in Ollama's store. Repeatable."),
    ]
    alias: Annotated[
        Annotated[str, AfterValidator(as_text)] | None,
        Field(default=None, description="A single model's id in responses. Default: its name."),
    ]
    max_loaded: Annotated[int, Field(default=4, ge=1, description="The most models in memory at once.")]
    load_wait: Annotated[
        float, Field(default=60, ge=0, description="Seconds that a request waits for a busy model to unload.")
    ]
    host: Annotated[str, Field(default="127.0.0.1", description="The address to listen on.")]
    port: Annotated[
        int, BeforeValidator(_explain_service_link), Field(default=8000, ge=0, le=65535, description="0 picks one.")
    ]
    api_key: Annotated[
        CommaList,
        BeforeValidator(_keys),
        Field(default=[], description="Keys, joined by commas, of which clients need one."),
    ]
    isolate_keys: Annotated[
        bool, Field(default=True, description="Keep API keys from sharing or clearing each other's cached prefixes.")
    ]
    strict_fields: Annotated[
        bool, Field(default=False, description="Refuse a request with an unknown field, instead of ignoring the field.")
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
    ssl_keyfile: Annotated[
        str | None, Field(default=None, description="The certificate's key, if it is a separate file.")
    ]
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


class ServerOptions(ServerFlags, total=False):
    """All of the server's options: the flags, and the model tables of the config file."""

    models: Annotated[
        dict[str, dict[str, Any]], Field(default={}, description="By name, each model and its own settings.")
    ]


def checked_subset(kind: type, table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Validate `table` as `kind` without filling in defaults, which would hide what is set elsewhere.

    An error puts `prefix` before the name of the option.
    """
    known = [*kind.__annotations__, *RequestDefaults.__annotations__]
    try:
        # A mistyped key is the likelier cause of a missing one, so it is named first.
        if unknown := [name for name, value in table.items() if name not in known and value is not None]:
            raise request_error([{"type": "extra_forbidden", "loc": unknown[:1]}], known)
        return checked_given(kind, gather_defaults(table))
    except RequestError as error:
        name = error.param or ""
        raise RequestError(str(error).replace(name, prefix + name, 1), name) from None
