"""`llamasrv pull`: downloads, converts or updates a model, and prints the path of its GGUF."""

from __future__ import annotations

import argparse

from llamasrv._cache import announce
from llamasrv.cli.flags import MODEL_HELP, add_words, take_model
from llamasrv.loading.files import wants_drafter
from llamasrv.models import DEFAULT_MODEL, updates
from llamasrv.models.projectors import find_projector


def configure(parser: argparse.ArgumentParser) -> None:
    add_words(parser, about=f"{MODEL_HELP} Default: {DEFAULT_MODEL}.")
    parser.add_argument("--model", "-m", "-hf", default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> None:
    take_model(arguments)
    path = updates.latest(name := getattr(arguments, "model", DEFAULT_MODEL))
    find_projector(name, path, None)  # This downloads any projector, so that the first load needs no network.
    if wants_drafter(path) and (drafter := updates.drafter_for(name, path)):
        announce(f"For faster chat, run `llamasrv pull {drafter}`, and serve with --draft auto,{drafter}")
    print(path)
