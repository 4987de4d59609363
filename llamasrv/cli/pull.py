"""`llamasrv pull`: downloads or converts a model, and prints the path of its GGUF."""

from __future__ import annotations

import argparse

from llamasrv.models import DEFAULT_MODEL, resolve


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help=f"Default: {DEFAULT_MODEL}.")


def run(arguments: argparse.Namespace) -> None:
    print(resolve(arguments.model))
