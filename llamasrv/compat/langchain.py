"""Recognizes the settings that LangChain's wrappers pass when their user has not set them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# A batch of 8 makes prompts several times slower, and these RoPE values are those of Llama 2 alone.
DEFAULTS = {"n_batch": 8, "rope_freq_base": 10_000, "rope_freq_scale": 1}


def is_caller(settings: Mapping[str, Any]) -> bool:
    """Return whether `settings` are LangChain's, which always has two that llama-cpp-python dropped long ago."""
    return "n_parts" in settings and "f16_kv" in settings


def without_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drop LangChain's defaults, so that llamasrv's and the model's own apply."""
    return {name: value for name, value in settings.items() if name not in DEFAULTS or value != DEFAULTS[name]}
