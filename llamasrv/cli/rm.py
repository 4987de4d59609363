"""`llamasrv rm`: deletes downloaded models."""

from __future__ import annotations

import argparse
import shutil

from rich.filesize import decimal

from llamasrv._disk_store import entries, model_folder
from llamasrv.models.removal import delete, files_of, total_bytes


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="A name that `llamasrv list` prints.")
    about = "Also delete the checkpoint that it was converted from, which other programs may use."
    parser.add_argument("--source", action="store_true", help=about)


def run(arguments: argparse.Namespace) -> None:
    for name in arguments.models:
        files_of(name)  # A wrong name among several deletes nothing.
    for name in dict.fromkeys(arguments.models):
        own, checkpoint = files_of(name)
        doomed = own + checkpoint if arguments.source else own
        prompts = [model_folder(path) for path in own]
        size = total_bytes(doomed) + sum(entry.size for folder in prompts for entry in entries(folder))
        for folder in prompts:
            shutil.rmtree(folder, ignore_errors=True)
        delete(doomed)
        print(f"Deleted {name} ({decimal(size)}).")
        if checkpoint and not arguments.source:
            print(f"Its checkpoint stays, and takes {decimal(total_bytes(checkpoint))} in {checkpoint[0].parents[2]}")
