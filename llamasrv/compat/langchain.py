"""Recognizes the settings that LangChain's wrappers pass when their user has not set them."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

logger = logging.getLogger("llamasrv.compat")

DEFAULT_BATCH = 8
DEFAULT_ROPE = {"rope_freq_base": 10_000, "rope_freq_scale": 1}


def is_caller(settings: Mapping[str, Any]) -> bool:
    """Return whether `settings` are LangChain's, which always has two that llama-cpp-python dropped long ago."""
    return "n_parts" in settings and "f16_kv" in settings


def without_default_batch(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drop LangChain's default batch size, which would make prompts several times slower."""
    return {name: value for name, value in settings.items() if not (name == "n_batch" and value == DEFAULT_BATCH)}


def warn_of_default_rope(settings: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """Warn if LangChain's RoPE defaults replace the model's values. They are applied, since the user may mean them."""
    rope = f"{metadata.get('general.architecture')}.rope"
    trained = {
        "rope_freq_base": float(metadata.get(f"{rope}.freq_base", DEFAULT_ROPE["rope_freq_base"])),
        "rope_freq_scale": 1 / (float(metadata.get(f"{rope}.scaling.factor", 1)) or 1),
    }
    for name, default in DEFAULT_ROPE.items():
        if settings.get(name) == default != trained[name]:
            message = "%s is %g, LangChain's default, and the model's is %g. It will answer better with %s=0."
            logger.warning(message, name, default, trained[name], name)
