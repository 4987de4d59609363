"""Lets `llamasrv serve` take the flags of llama-server that are not just other names of its own."""

from __future__ import annotations

import argparse
import json
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from llamasrv._cache import announce
from llamasrv._options import from_json
from llamasrv.cli.flags import SPELLED
from llamasrv.cli.spellings.llama_server_flags import FLAGS, Effect, Refused, Same, Unneeded
from llamasrv.compat.formats import TEMPLATES
from llamasrv.errors import RequestError
from llamasrv.models.names import split_choice

GIVEN = "llama_server_flags"
_BUILT_IN_TEMPLATES = {"chatml": "chatml", "llama2": "llama-2", "llama3": "llama-3", "gemma": "gemma"}
_LORA = "--lora: an adapter is served under its own name. To have it always on, give it as --default-lora."


class _Collect(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        vars(namespace).setdefault(GIVEN, []).append((option_string, " ".join(values)))


def configure(parser: argparse.ArgumentParser) -> None:
    """Add llama-server's flags, hidden from the help. One that the parser has already keeps its meaning."""
    hidden: dict[str, Any] = {
        "dest": GIVEN,
        "action": _Collect,
        "default": argparse.SUPPRESS,
        "help": argparse.SUPPRESS,
    }
    for spelling, (n_values, rule) in FLAGS.items():
        if not isinstance(rule, Same):
            with suppress(argparse.ArgumentError):
                parser.add_argument(spelling, nargs=n_values, **hidden)


def translate(arguments: argparse.Namespace) -> bool:
    """Replace llama-server's flags in `arguments` with llamasrv's, and return whether any was used.

    It prints a line for those that are not needed, and raises one error for all that are refused.
    """
    flags = vars(arguments)
    given = flags.pop(GIVEN, [])
    is_used = bool(flags.pop(SPELLED, None) or given)
    unneeded, refused = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for spelling, value in given:
        if isinstance(effect := _effect(spelling, value), dict):
            for name, setting in effect.items():
                flags[name] = _merged(name, flags[name], setting) if name in flags else setting
        else:
            (unneeded if isinstance(effect, Unneeded) else refused)[effect.reason].append(spelling)
    if refused:
        lines = "".join(f"\n  {', '.join(names)}: {reason}" for reason, names in refused.items())
        raise RequestError(f"These flags of llama-server are not supported:{lines}")
    for reason, names in unneeded.items():
        announce(f"Not needed: {', '.join(names)}. {reason}")
    _finish(flags)
    if is_used:
        _warn_of_differences(flags)
    return is_used


def _effect(spelling: str, value: str) -> Effect:
    rule = FLAGS[spelling].rule
    assert not isinstance(rule, Same)
    try:
        return rule(value) if callable(rule) else rule
    except (ValueError, ArithmeticError, OSError) as error:
        return Refused(f"{value!r} cannot be used: {error}.")


def _merged(name: str, own: Any, translated: str) -> Any:
    """Return the value of an option that two flags set. Keys and template variables add up. Else the first stays."""
    if name == "api_key":
        return f"{own},{translated}"
    if name == "chat_template_kwargs":
        with suppress(ValueError, TypeError):  # Validation reports what is wrong with the given one.
            return json.dumps(json.loads(translated) | from_json(own))
    return own


def _finish(flags: dict[str, Any]) -> None:
    """Translate what takes more than one flag, or a look at the disk."""
    if file := flags.pop("hf_file", None):
        if len(flags.get("model", ())) != 1:
            raise RequestError("--hf-file names a file in the one repository that -hf gives.", "model")
        flags["model"] = [f"{split_choice(flags['model'][0])[0]}:{file}"]
    if (name := flags.get("chat_template")) in _BUILT_IN_TEMPLATES and not Path(name).exists():
        flags["chat_template"] = TEMPLATES[_BUILT_IN_TEMPLATES[name]]


def _warn_of_differences(flags: dict[str, Any]) -> None:
    if "=" not in flags.get("lora", "="):
        announce(_LORA)
    if variables := sorted(name for name in os.environ if name.startswith("LLAMA_ARG_")):
        announce(f"Not read: {', '.join(variables)}. Give them as flags, or as LLAMASRV_* variables.")
