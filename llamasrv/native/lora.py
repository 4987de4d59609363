"""LoRA adapters, which llama.cpp applies to a whole batch."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import NamedTuple

from llamasrv.errors import ModelError
from llamasrv.native import raw
from llamasrv.native.context import Context
from llamasrv.native.model import Model
from llamasrv.native.runtime import logs, state_file
from llamasrv.native.runtime.gguf_header import file_versions


class Adapter(NamedTuple):
    """A loaded adapter and the scale to apply it at."""

    address: int
    """The model owns it, and frees it with itself."""
    scale: float
    identity: str = ""
    """Stands for its file across restarts."""


def load_adapter(model: Model, path: Path, scale: float) -> Adapter:
    """Load a GGUF LoRA adapter for `model`."""
    with logs.captured_errors() as errors:
        address = raw.llama_adapter_lora_init(model._handle, os.fsencode(path))
    if not address:
        raise ModelError(f"Cannot use {path} as a LoRA adapter of {model.path.name}: {logs.reason(errors)}")
    if raw.llama_adapter_get_alora_n_invocation_tokens(address):
        raise ModelError(f"{path} is an activated LoRA, which starts within a prompt. llamasrv cannot run those.")
    return Adapter(address, scale, state_file.identity(file_versions(path), {}))


def use_adapter(context: Context, adapter: Adapter | None) -> None:
    """Apply `adapter`, or none, to the forward passes that follow."""
    address, scale = adapter[:2] if adapter else (None, 0.0)
    with context._lock:
        raw.llama_set_adapters_lora(context._handle, ctypes.c_void_p(address), bool(adapter), ctypes.c_float(scale))
