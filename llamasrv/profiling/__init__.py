"""Where the time goes, whether the answers are right, and how llamasrv compares with native llama.cpp.

Each function takes a model and options, and returns the document that its command prints under `--json`.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llamasrv.profiling.accuracy.quality import quality
    from llamasrv.profiling.bench.ops import ops
    from llamasrv.profiling.bench.speculative import speculative
    from llamasrv.profiling.bench.step import step
    from llamasrv.profiling.bench.sweep import sweep
    from llamasrv.profiling.diagnosis import doctor
    from llamasrv.profiling.flamegraph.flame import flame
    from llamasrv.profiling.gate import compare
    from llamasrv.profiling.tracing.trace import trace

__all__ = ["compare", "doctor", "flame", "ops", "quality", "speculative", "step", "sweep", "trace"]

# Imported on first use, so that one tool does not load the libraries of the others.
_MODULES = {
    "compare": "gate",
    "doctor": "diagnosis",
    "flame": "flamegraph.flame",
    "ops": "bench.ops",
    "quality": "accuracy.quality",
    "speculative": "bench.speculative",
    "step": "bench.step",
    "sweep": "bench.sweep",
    "trace": "tracing.trace",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
