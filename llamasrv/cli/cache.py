"""`llamasrv cache`: shows or clears the prompts and responses that are kept on disk."""

from __future__ import annotations

import argparse
import shutil
from datetime import datetime

from rich.filesize import decimal

from llamasrv import _disk_store
from llamasrv.models.downloaded import downloaded_models
from llamasrv.profiling.documents import print_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="Delete them all. A running server may go on.")


def run(arguments: argparse.Namespace) -> None:
    names = {_disk_store.model_folder(model.path).name: model.name for model in downloaded_models()}
    names[_disk_store.RESPONSES] = "stored responses"
    rows, total = [], 0
    for folder in _disk_store.folders():
        if entries := list(_disk_store.entries(folder)):
            size, used = sum(entry.size for entry in entries), datetime.fromtimestamp(max(entries).used).astimezone()
            rows.append((names.get(folder.name, "a model of your own"), len(entries), decimal(size), f"{used:%F %R}"))
            total += size
        if arguments.clear:
            shutil.rmtree(folder)
    if rows and not arguments.clear:
        print_table(("of", "entries", "size", "last used"), rows)
    print(f"{'Deleted' if arguments.clear else 'In all'} {decimal(total)} in {_disk_store.root()}")
