"""Records the settings that decide a batch's answers, so that a later run cannot mix in answers made with others."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from llamasrv._options import checked
from llamasrv.api.input.templates import read_template
from llamasrv.errors import RequestError
from llamasrv.models import resolve
from llamasrv.native.rope import RopeOptions
from llamasrv.server.batch.files import Origin
from llamasrv.server.settings import ModelSettings

# The other options change only speed and memory, so a run may go on with others.
_DECIDING = (
    *("tool_format", "lora", "default_lora", "mmproj", "pooling", "override_kv", "type_k", "type_v"),
    *("diffusion_block_size", "diffusion_steps", "diffusion_threshold", *RopeOptions.__annotations__),
)
# A model's file is known by its size and by this much of each end.
_SAMPLE_BYTES = 2**20


def digests(options: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest of each deciding option that is set. The values would put a system prompt in every line."""
    defaults: Mapping[str, Any] = checked(ModelSettings, {})
    values = {name: options[name] for name in _DECIDING if options.get(name, defaults[name]) != defaults[name]}
    values |= options.get("defaults", {})
    if template := read_template(options.get("chat_template")):
        values["chat_template"] = template
    if model := options.get("model"):
        values["model"] = _sample(resolve(model))
    texts = {name: json.dumps(value, sort_keys=True, default=str) for name, value in sorted(values.items())}
    return {name: hashlib.sha256(text.encode()).hexdigest()[:12] for name, text in texts.items()}


def check_same(origins: Sequence[Origin], settings: Mapping[str, str], model: str | None, target: Path) -> None:
    """Raise if the earlier lines of `target` were made with other `settings`. `model` is the id in this run's lines."""
    for origin in origins:
        if origin.settings is None:
            changed = ["model"] if model and origin.model not in (None, model) else []
        else:
            changed = [
                name for name in {**origin.settings, **settings} if origin.settings.get(name) != settings.get(name)
            ]
        if changed:
            flags = ", ".join("the model" if name == "model" else f"--{name.replace('_', '-')}" for name in changed)
            raise RequestError(
                f"{target} has answers from a run that differed in {flags}. "
                "Repeat that run's command, or choose another output file."
            )


def _sample(path: Path) -> str:
    with path.open("rb") as file:
        head, size = file.read(_SAMPLE_BYTES), path.stat().st_size
        file.seek(max(0, size - _SAMPLE_BYTES))
        return f"{size} {hashlib.sha256(head + file.read()).hexdigest()}"
