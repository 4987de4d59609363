"""The fields of stored results that the report and the differences rely on. Other fields pass through unchecked."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict

OPEN = ConfigDict(extra="allow", allow_inf_nan=False)


@with_config(OPEN)
class Origin(TypedDict):
    model: str
    model_sha256: str
    llama_cpp_commit: str
    backend: str
    device: str
    settings: dict[str, Any]


@with_config(OPEN)
class Phase(TypedDict):
    phase: str
    ms: float
    share: float


@with_config(OPEN)
class Span(TypedDict):
    first: int
    last: int
    tokens: int
    tokens_per_pass: float
    native_ms: float
    python_ms: float


@with_config(OPEN)
class Growth(TypedDict):
    summary: str


@with_config(OPEN)
class Trace(TypedDict):
    provenance: Origin
    requests: int
    tokens: int
    busy_ms: float
    remainder_share: float
    native_ms_per_token: float | None
    python_ms_per_token: float | None
    phases: list[Phase]
    by_position: list[Span]
    points: list[tuple[int, float, float]]
    growth: Growth
    reply: str | None


@with_config(OPEN)
class Stack(TypedDict):
    thread: str
    frames: list[str]
    samples: Annotated[int, Field(gt=0)]


@with_config(OPEN)
class Flame(TypedDict):
    provenance: Origin | None
    rate: Annotated[int, Field(gt=0)]
    stacks: Annotated[list[Stack], Field(min_length=1)]


@with_config(OPEN)
class Rung(TypedDict):
    rung: str
    phase: str
    ratio: float
    low: float | None
    high: float | None
    limit: float | None
    verdict: Literal["pass", "regression", "undecided"] | None


@with_config(OPEN)
class Comparison(TypedDict):
    provenance: Origin
    verdict: Literal["pass", "regression", "undecided"]
    budget: float
    confidence: float
    baseline: str | None
    rows: Annotated[list[Rung], Field(min_length=1)]
