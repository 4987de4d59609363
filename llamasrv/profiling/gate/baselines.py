"""An earlier result, read as the ratios to hold."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from typing_extensions import TypedDict

from llamasrv.profiling import documents
from llamasrv.profiling.intervals import Interval

Ratio = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Row(TypedDict):
    rung: str
    phase: str
    ratio: Ratio
    low: Ratio | None
    high: Ratio | None


class _Saved(TypedDict):
    rows: Annotated[list[_Row], Field(min_length=1)]
    provenance: dict[str, Any]
    workload: dict[str, int]


class Baseline:
    def __init__(self, path: Path) -> None:
        self._saved = documents.read(path, "compare", _Saved)
        self.ratios = {
            (row["rung"], row["phase"]): Interval(row["ratio"], row["low"] or 0, row["high"] or math.inf)
            for row in self._saved["rows"]
        }

    def caveats(self, origin: dict[str, Any], workload: dict[str, int]) -> list[str]:
        before = self._saved["provenance"]
        doubts = {
            "is of another model file": before.get("model_sha256") != origin["model_sha256"],
            "is of another backend": before.get("backend") != origin["backend"],
            "has other block sizes": self._saved["workload"] != workload,
            "has too few rounds to prove a regression": any(i.high == math.inf for i in self.ratios.values()),
        }
        return [f"The baseline {doubt}: save a new one." for doubt, applies in doubts.items() if applies]
