"""Records the model, build, machine and settings of a measurement, so that two results can be told apart."""

from __future__ import annotations

import hashlib
import platform
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from llamasrv._version import __version__
from llamasrv.native import raw
from llamasrv.native.devices import machine
from llamasrv.native.devices.placement import Placement


def provenance(model: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Describe a measurement of the GGUF file `model`. `settings` are the options in force, such as `llm.options`."""
    gpus = Placement(settings).in_use(settings.get("n_gpu_layers"))
    with model.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "model": model.name,
        "model_sha256": digest,
        "llamasrv": __version__,
        "llama_cpp_version": raw.library.version,
        "llama_cpp_commit": raw.ggml_commit().decode(),
        "python": platform.python_version(),
        "system": platform.platform(),
        "cpu": cpu_name(),
        "cores": machine.usable_cores(),
        "cpu_features": machine.build_features(),
        "backend": gpus[0].backend if gpus else "CPU",
        "device": ", ".join(gpu.name for gpu in gpus) or cpu_name(),
        "settings": dict(settings),
    }


def cpu_name() -> str:
    return machine.cpuinfo_field("model name") or platform.processor() or platform.machine()


def describe(origin: Mapping[str, Any]) -> str:
    """Summarize a provenance in one line, for a caption."""
    return (
        f"{origin['model']} (SHA-256 {origin['model_sha256'][:12]}), llama.cpp {origin['llama_cpp_commit']}, "
        f"{origin['backend']} on {origin['device']}, n_threads={origin['settings'].get('n_threads')}"
    )
