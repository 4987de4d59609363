"""`llamasrv ps`: the models that a running server has in memory."""

from __future__ import annotations

import argparse
import json
import os
from datetime import UTC, datetime, timedelta
from typing import Any

from rich.filesize import decimal

from llamasrv.cli.client import ServerAddress, send
from llamasrv.cli.flags import add_flags, given_options
from llamasrv.profiling.documents import print_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The default server is on this machine, at port LLAMASRV_PORT or else 8000."
    add_flags(parser, ServerAddress)
    parser.add_argument("--json", action="store_true", help="Print a JSON array instead of a table.")


def run(arguments: argparse.Namespace) -> None:
    server = given_options(arguments, ServerAddress)
    server.setdefault("url", f"http://127.0.0.1:{os.environ.get('LLAMASRV_PORT') or 8000}")
    models = send(server, "/api/ps")["models"]
    if arguments.json:
        print(json.dumps(models, indent=1))
    elif models:
        print_table(("name", "size", "on GPU", "context", "unloads"), map(_row, models))
    else:
        print("No model is loaded.")


def _row(model: dict[str, Any]) -> tuple[object, ...]:
    left = datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)
    unloads = "never" if left > timedelta(days=3650) else f"in {max(0, left.total_seconds()) / 60:.0f} min"
    on_gpu = f"{model['size_vram'] / (model['size'] or 1):.0%}"
    return model["name"].removesuffix(":latest"), decimal(model["size"]), on_gpu, model["context_length"], unloads
