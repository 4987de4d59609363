"""`llamasrv list`: the models in llamasrv's cache, in the Hub's, and in Ollama's and LM Studio's folders."""

from __future__ import annotations

import argparse
import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from llamasrv.cli.show import default_plan
from llamasrv.errors import LlamasrvError
from llamasrv.models import DEFAULT_MODEL, resolve
from llamasrv.models.downloaded import converted_folders, downloaded_models
from llamasrv.models.paths import models_dir
from llamasrv.models.removal import checkpoint_files, total_bytes
from llamasrv.models.stores import usual_models
from llamasrv.native.runtime.gguf_header import file_bytes
from llamasrv.profiling.documents import print_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "`fits` says where the model would run in the memory that is free now."
    parser.add_argument("--json", action="store_true", help="Print a JSON array instead of a table.")


def run(arguments: argparse.Namespace) -> None:
    downloaded = downloaded_models()
    paths = {model.name: model.path for model in downloaded} | {str(path): path for path in converted_folders()}
    owners = {}
    for owner, model in usual_models():
        with suppress(LlamasrvError):
            paths[model.name], owners[model.name] = resolve(model.location), owner
    models: list[dict[str, Any]] = [
        {
            "name": name,
            "bytes": file_bytes(path),
            "fits": _fits(name, path),
            "origin": owners.get(name, "converted" if path.is_relative_to(models_dir()) else "downloaded"),
            "modified": datetime.fromtimestamp(path.stat().st_mtime).date().isoformat(),
            "path": str(path),
        }
        for name, path in paths.items()
    ]
    if arguments.json:
        print(json.dumps(models, indent=1))
        return
    if not models:
        print(f"There are no models yet. Get one with: llamasrv pull {DEFAULT_MODEL}")
        return
    rows = [(one["name"], decimal(one["bytes"]), one["fits"], one["origin"], one["modified"]) for one in models]
    print_table(("name", "size", "fits", "origin", "modified"), rows)
    print(f"\n{decimal(sum(one['bytes'] for one in models))} in all.")
    converted = {model.repository for model in downloaded if model.path.is_relative_to(models_dir())}
    if size := total_bytes(file for repository in converted for file in checkpoint_files(repository)):
        print(f"The checkpoints that were converted take {decimal(size)} more. See `llamasrv rm --help`.")


def _fits(name: str, path: Path) -> str:
    try:
        return default_plan(name, path).fits
    except LlamasrvError:
        return "no"
