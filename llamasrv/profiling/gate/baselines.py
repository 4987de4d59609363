"""Reads a saved result of the gate as the ratios that a new run must keep to."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from typing_extensions import TypedDict

from llamasrv.errors import RequestError
from llamasrv.profiling import documents
from llamasrv.profiling.gate.verdicts import KERNELS
from llamasrv.profiling.stats import Interval

Ratio = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Row(TypedDict):
    rung: str
    """The layer's name, under the key that stored results use."""
    phase: str
    ratio: Ratio
    low: Ratio | None
    high: Ratio | None


class _Saved(TypedDict):
    rows: Annotated[list[_Row], Field(min_length=1)]
    provenance: dict[str, Any]
    workload: dict[str, int]


class Baseline:
    """A saved result. `ratios` has its time over native's, by layer and phase."""

    def __init__(self, path: Path) -> None:
        self._saved = documents.read(path, "compare", _Saved)
        if self._saved.get("revision"):
            raise RequestError(f"{path} compares two revisions, so it has no ratios to native.", "baseline")
        self.ratios = {
            (row["rung"], row["phase"]): Interval(row["ratio"], row["low"] or 0, row["high"] or math.inf)
            for row in self._saved["rows"]
        }

    def caveats(self, origin: dict[str, Any], workload: dict[str, int]) -> list[str]:
        """Return a note for each reason to distrust this baseline in a run with this provenance and workload."""
        before = self._saved["provenance"]
        problems = {
            "is of another model file": before.get("model_sha256") != origin["model_sha256"],
            "is of another backend": before.get("backend") != origin["backend"],
            "has other block sizes": self._saved["workload"] != workload,
            "has too few rounds to prove a regression": any(i.high == math.inf for i in self.ratios.values()),
        }
        return [f"The baseline {problem}: save a new one." for problem, applies in problems.items() if applies]

    def why_not_for_kernels(self, origin: dict[str, Any], workload: dict[str, int]) -> str | None:
        """Return a note if the `kernels` layer cannot be held to this baseline.

        Unlike overhead, the kernels' gain depends much on the processor, the threads, the model and the batch size.
        """
        before = self._saved["provenance"]
        settings = before.get("settings")
        n_threads = settings.get("n_threads") if isinstance(settings, dict) else None
        if not any(layer == KERNELS for layer, _ in self.ratios):
            problem = "has no rows for llamasrv's kernels"
        elif before.get("cpu") != origin["cpu"] or n_threads != origin["settings"]["n_threads"]:
            problem = "is of another processor or number of threads"
        elif before.get("model_sha256") != origin["model_sha256"] or self._saved["workload"] != workload:
            problem = "is of another model file or other block sizes"
        else:
            return None
        return f"The baseline {problem}, so the kernels are only compared with native: save a new one."
