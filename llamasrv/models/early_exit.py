"""A copy of a model's first layers with its output head. llama.cpp cannot stop a forward pass early."""

from __future__ import annotations

import hashlib
from pathlib import Path

from llamasrv import native
from llamasrv._cache import build_once
from llamasrv.errors import RequestError
from llamasrv.models.cache import models_dir
from llamasrv.native.quantizer import drop_layers


def first_layers(model: native.Model, count: int) -> Path:
    if not 0 < count < model.n_layer:
        raise RequestError(f"layers:N needs an N from 1 to {model.n_layer - 1} for this model.", "draft")
    file = model.path.stat()
    key = hashlib.sha256(f"{model.path.resolve()} {file.st_size} {file.st_mtime_ns}".encode(errors="replace"))
    target = models_dir() / "early-exit" / f"{key.hexdigest()[:16]}-{count}-layers.gguf"
    dropped = range(count, model.n_layer)
    return target if target.exists() else build_once(target, lambda to: drop_layers(model.path, to, dropped))
