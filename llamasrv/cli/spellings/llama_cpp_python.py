"""Lets `llamasrv serve` take the command lines of llama-cpp-python's server."""

from __future__ import annotations

import argparse
import os

from llamasrv.cli.spellings import llama_server
from llamasrv.compat.server import NAMES, server_options
from llamasrv.errors import RequestError
from llamasrv.server.settings import ServerFlags

_PREFIX = "legacy_"


def configure(parser: argparse.ArgumentParser) -> None:
    """Add llama-cpp-python's flags, hidden from the help."""
    parser.epilog = f"{parser.epilog}The flags of llama-server and of llama-cpp-python work too."
    for name in (*NAMES, "config_file"):
        # A flag of one word may also be llamasrv's, whose meaning then applies.
        if "_" in name or name not in (*ServerFlags.__annotations__, "seed"):
            # llama-server has two of them, as switches.
            hidden, count = argparse.SUPPRESS, "*" if name in ("verbose", "embedding") else "+"
            parser.add_argument(f"--{name}", dest=_PREFIX + name, nargs=count, default=hidden, help=hidden)


def translate(arguments: argparse.Namespace) -> bool:
    """Replace llama-cpp-python's flags and variables in `arguments` with llamasrv's. Returns whether any was used."""
    flags = vars(arguments)
    given = {name.removeprefix(_PREFIX): " ".join(flags.pop(name)) for name in list(flags) if name.startswith(_PREFIX)}
    # Without a value or with one of llama-server's, a flag that both have is llama-server's.
    for name, values in (("verbose", ("",)), ("embedding", ("",)), ("numa", ("distribute", "isolate", "numactl"))):
        if given.get(name) in values:
            flags.setdefault(llama_server.GIVEN, []).append((f"--{name}", given.pop(name)))
    models = flags.get("model") or _variable("LLAMASRV_MODEL")
    # These names are so common that they count only when nothing else says what to serve.
    if not (models or "config" in flags or _variable("LLAMASRV_CONFIG") or "config_file" in given):
        if path := os.environ.get("CONFIG_FILE"):
            given["config_file"] = path
        elif models := _variable("MODEL"):
            given["model"] = models[0]
    if len(models) > 1 and "hf_model_repo_id" in given:
        raise RequestError("--hf_model_repo_id is for one model, and there are several. Use --model REPO:FILE.")
    is_legacy = bool(given) or "seed" in flags
    translated = {"config": given.pop("config_file")} if "config_file" in given else {}
    for name, value in (translated | server_options(given, models[0] if models else None)).items():
        if name in flags and name != "model":
            raise RequestError(f"--{name.replace('_', '-')} is also given in llama-cpp-python's spelling. Keep one.")
        flags[name] = value
    return is_legacy


def api_key() -> str | None:
    """Return the key in the `API_KEY` variable.

    That name is too common to read always, but a llama-cpp-python command line must not silently lose its key.
    """
    key = os.environ.get("API_KEY")
    return server_options({"api_key": key}, None)["api_key"] if key else None


def _variable(name: str) -> list[str]:
    return [value] if (value := os.environ.get(name)) else []
