"""Where the time goes, and how llamasrv compares with native llama.cpp.

Each function takes a model and options, and returns the document that its command prints under `--json`.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llamasrv.profiling.diagnosis import doctor
    from llamasrv.profiling.flames import flame
    from llamasrv.profiling.gate import compare
    from llamasrv.profiling.operations import ops
    from llamasrv.profiling.speedups import speculative
    from llamasrv.profiling.steps import step
    from llamasrv.profiling.sweeps import sweep
    from llamasrv.profiling.tracing import trace

__all__ = ["compare", "doctor", "flame", "ops", "speculative", "step", "sweep", "trace"]

# Imported on first use, so that one tool does not load the libraries of the others.
_MODULES = {
    "compare": "gate",
    "doctor": "diagnosis",
    "flame": "flames",
    "ops": "operations",
    "speculative": "speedups",
    "step": "steps",
    "sweep": "sweeps",
    "trace": "tracing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
