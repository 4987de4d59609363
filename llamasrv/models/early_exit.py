"""Builds an early-exit draft model for speculative decoding: a model's first layers and its output head.

It is a separate file because llama.cpp cannot stop a forward pass early.
"""

from __future__ import annotations

import hashlib
from pathlib import Path

from llamasrv._cache import build_once
from llamasrv.errors import RequestError
from llamasrv.models.paths import models_dir
from llamasrv.native.header import Header
from llamasrv.native.quantizer import drop_layers


def first_layers(model: Header, count: int) -> Path:
    """Return the path of a cached copy of `model` that has only its first `count` layers."""
    n_layer = model.n_layer - model.n_mtp_layers
    if not 0 < count < n_layer:
        raise RequestError(f"layers:N needs an N from 1 to {n_layer - 1} for this model.", "draft")
    file = model.path.stat()
    key = hashlib.sha256(f"{model.path.resolve()} {file.st_size} {file.st_mtime_ns}".encode(errors="replace"))
    target = models_dir() / "early-exit" / f"{key.hexdigest()[:16]}-{count}-layers.gguf"
    dropped = range(count, n_layer)
    return target if target.exists() else build_once(target, lambda to: drop_layers(model.path, to, dropped))
