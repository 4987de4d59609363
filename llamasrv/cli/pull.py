"""`llamasrv pull`: downloads or converts a model, and prints the path of its GGUF."""

from __future__ import annotations

import argparse

from llamasrv.cli.flags import MODEL_HELP, add_words, take_model
from llamasrv.models import DEFAULT_MODEL, resolve
from llamasrv.models.projectors import find_projector


def configure(parser: argparse.ArgumentParser) -> None:
    add_words(parser, about=f"{MODEL_HELP} Default: {DEFAULT_MODEL}.")
    parser.add_argument("--model", "-m", "-hf", default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> None:
    take_model(arguments)
    path = resolve(name := getattr(arguments, "model", DEFAULT_MODEL))
    find_projector(name, path, None)  # This downloads any projector, so that the first load needs no network.
    print(path)
