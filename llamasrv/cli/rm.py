"""`llamasrv rm`: deletes downloaded models."""

from __future__ import annotations

import argparse
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from rich.filesize import decimal

from llamasrv._disk_store import entries, model_folder
from llamasrv.errors import ModelError
from llamasrv.models.removal import delete, files_of, from_other_programs, total_bytes


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="A name that `llamasrv list` prints.")
    about = "Also delete the checkpoint that it was converted from, which other programs may use."
    parser.add_argument("--source", action="store_true", help=about)
    parser.add_argument("--yes", "-y", action="store_true", help="Do not ask about files that others downloaded.")


def run(arguments: argparse.Namespace) -> None:
    # A wrong name or a refusal among several deletes nothing.
    for name in arguments.models:
        own, checkpoint = files_of(name)
        if not arguments.yes and (shared := from_other_programs(own + checkpoint if arguments.source else own)):
            _confirm(name, shared)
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


def _confirm(name: str, shared: list[Path]) -> None:
    """Raise unless the user agrees to delete files that another program may have downloaded."""
    reason = f"Another program may have put {shared[0].name} in the Hub's cache, and may still use it."
    if sys.stdin and sys.stdin.isatty():
        with suppress(EOFError):
            if input(f"{reason} Delete {name}? [y/N] ").strip().lower() in ("y", "yes"):
                return
    raise ModelError(f"Nothing was deleted. {reason} To delete it anyway, add --yes.")
