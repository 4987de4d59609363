"""`llamasrv serve`."""

from __future__ import annotations

import argparse
import re
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from pydantic import Field, with_config
from typing_extensions import TypedDict

from llamasrv import LLM
from llamasrv.cli import legacy
from llamasrv.cli.flags import add_flags, given_options
from llamasrv.compat.server import config_file_options
from llamasrv.errors import RequestError
from llamasrv.native._options import STRICT_KEYS
from llamasrv.server import config
from llamasrv.server.run import serve
from llamasrv.server.served import Served
from llamasrv.server.settings import ServerFlags, ServerOptions

_SYNTAXES = {".toml": "TOML", ".json": "JSON", ".yaml": "YAML", ".yml": "YAML"}


@with_config(STRICT_KEYS)
class _Configuring(TypedDict, total=False):
    config: Annotated[
        Path | None, Field(default=None, description="A TOML file of these options, and of settings for each model.")
    ]


@with_config(STRICT_KEYS)
class _Tracing(TypedDict, total=False):
    trace: Annotated[
        Path | None,
        Field(default=None, description="Record timings, and no text, in this folder for `llamasrv profile trace`."),
    ]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each flag is also a variable: --n-ctx is LLAMASRV_N_CTX. A flag beats its variable, and both beat --config."
    )
    for kind in (_Configuring, ServerFlags, _Tracing):
        add_flags(parser, kind)
    legacy.configure(parser)


def run(arguments: argparse.Namespace) -> None:
    options = server_options(arguments)
    if folder := given_options(arguments, _Tracing).get("trace"):
        folder.mkdir(parents=True, exist_ok=True)
    serve(options, partial(_traced, folder) if folder else nullcontext)


def server_options(arguments: argparse.Namespace) -> ServerOptions:
    """What the flags, the variables and the file come to."""
    is_old_style = legacy.translate(arguments)
    path = given_options(arguments, _Configuring).get("config")
    from_file = _read(path, "JSON" if is_old_style else "TOML") if path else {}
    given = given_options(arguments, ServerFlags)
    if is_old_style and not (given.get("api_key") or from_file.get("api_key")):
        from_file["api_key"] = legacy.api_key()
    return config.combined(from_file, given)


def _read(path: Path, usual_syntax: str) -> dict[str, Any]:
    """TOML is our format, and JSON or YAML is llama-cpp-python's."""
    syntax = _SYNTAXES.get(path.suffix.lower(), usual_syntax)
    try:
        document = config.read_document(path.expanduser(), syntax)
        if syntax == "TOML":
            return config.file_options(document, path.expanduser().absolute().parent)
        # Its paths start at the working directory, as they do there.
        return config.file_options(config_file_options(document), Path.cwd())
    except RequestError as error:
        raise RequestError(f"{path}: {error}", "config") from None


def _traced(folder: Path, served: Served) -> AbstractContextManager[object]:
    from llamasrv.profiling.recording import record

    def recorded(name: str, llm: LLM) -> AbstractContextManager[object]:
        own_folder = re.sub(r"^\.", "%2E", quote(name, safe=""))
        return record(llm, folder / own_folder if served.has_several else folder)

    if all(model.embeds for model in served.models):
        raise RequestError(f"--trace records generation, and {', '.join(served.names)} generates no text.", "trace")
    return served.observed(recorded)
