"""`llamasrv serve`."""

from __future__ import annotations

import argparse
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import Field, with_config
from typing_extensions import TypedDict

from llamasrv import LLM
from llamasrv.cli import legacy
from llamasrv.cli.flags import add_flags, given_options
from llamasrv.errors import RequestError
from llamasrv.native._options import STRICT_KEYS, checked
from llamasrv.server.run import serve
from llamasrv.server.served import Served
from llamasrv.server.settings import ServerOptions


@with_config(STRICT_KEYS)
class _Tracing(TypedDict, total=False):
    trace: Annotated[
        Path | None,
        Field(default=None, description="Record timings, and no text, in this folder for `llamasrv profile trace`."),
    ]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each flag is also a variable: --n-ctx is LLAMASRV_N_CTX. A flag beats its variable."
    add_flags(parser, ServerOptions)
    add_flags(parser, _Tracing)
    legacy.configure(parser)


def run(arguments: argparse.Namespace) -> None:
    legacy.translate(arguments)
    options = checked(ServerOptions, given_options(arguments, ServerOptions))
    if folder := given_options(arguments, _Tracing).get("trace"):
        folder.mkdir(parents=True, exist_ok=True)
    serve(options, partial(_traced, folder) if folder else nullcontext)


def _traced(folder: Path, served: Served) -> AbstractContextManager[object]:
    from llamasrv.profiling.recording import record

    if not isinstance(served.model, LLM):
        raise RequestError(f"--trace records generation, and {served.id} generates no text.", "trace")
    return record(served.model, folder)
