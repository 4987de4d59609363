"""Lets `llamasrv serve` take the command lines of llama-cpp-python's server."""

from __future__ import annotations

import argparse
import os

from llamasrv.compat.server import NAMES, server_options
from llamasrv.errors import RequestError
from llamasrv.server.settings import ServerOptions

_PREFIX = "legacy_"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{parser.epilog} llama-cpp-python's flags (--n_ctx, ...) and its variable MODEL work too."
    for name in NAMES:
        # A flag of one word may be ours as well, and then means what we say.
        if "_" in name or name not in ServerOptions.__annotations__:
            hidden = argparse.SUPPRESS
            parser.add_argument(f"--{name}", dest=_PREFIX + name, nargs="+", default=hidden, help=hidden)


def translate(arguments: argparse.Namespace) -> None:
    """Sets the flags of ours that those stand for."""
    flags = vars(arguments)
    given = {name: " ".join(flags.pop(_PREFIX + name)) for name in NAMES if _PREFIX + name in flags}
    ours = flags.get("model") or os.environ.get("LLAMASRV_MODEL")
    model = ours or os.environ.get("MODEL") or None
    if model and not ours:
        flags["model"] = model
    # The name is too common to read always. But a start in the old style must not silently lose its key.
    has_key = "api_key" in flags or os.environ.get("LLAMASRV_API_KEY")
    if (given or (model and not ours)) and not has_key and (key := os.environ.get("API_KEY")):
        given.setdefault("api_key", key)
    for name, value in server_options(given, model).items():
        if name in flags and name != "model":
            raise RequestError(f"--{name.replace('_', '-')} is also given in llama-cpp-python's spelling. Keep one.")
        flags[name] = value
