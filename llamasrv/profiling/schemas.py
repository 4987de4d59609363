"""The fields of stored results that the report and the comparisons rely on. Other fields pass through unchecked."""

from __future__ import annotations

from typing import Annotated, Any, Literal, NotRequired

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict


@with_config(ConfigDict(extra="allow", allow_inf_nan=False))
class Stored(TypedDict):
    """The base of the shapes here, which keep the fields that they do not declare."""


class Provenance(Stored):
    """What a result was measured with."""

    model: str
    model_sha256: str
    llama_cpp_commit: str
    backend: str
    device: str
    settings: dict[str, Any]


class Phase(Stored):
    """The time that a trace spent in one phase."""

    phase: str
    ms: float
    share: float


class PositionRange(Stored):
    """The mean cost of a token over a range of context positions."""

    first: int
    last: int
    tokens: int
    tokens_per_pass: float
    native_ms: float
    python_ms: float


class Growth(Stored):
    """Whether the cost of a token grows with its position."""

    summary: str


class Device(Stored):
    """A GPU's idle time and memory."""

    idle_share: float
    summary: str


class StoredFinding(Stored):
    """One cause of a trace's time."""

    ms: float
    text: str
    advice: str


class SlowRequest(Stored):
    """One of a trace's slowest requests."""

    request: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    queue_ms: float
    first_token_ms: float | None
    total_ms: float


class Spread(Stored):
    """The distribution of a latency, in milliseconds."""

    median: float
    p99: float
    max: float


class Trace(Stored):
    """trace.json."""

    provenance: Provenance
    requests: int
    tokens: int
    busy_ms: float
    total_ms: NotRequired[float]
    remainder_share: float
    native_ms_per_token: float | None
    python_ms_per_token: float | None
    phases: list[Phase]
    by_position: list[PositionRange]
    points: list[tuple[int, float, float]]
    growth: Growth
    device: NotRequired[Device | None]
    reply: str | None
    findings: NotRequired[list[StoredFinding]]
    slowest: NotRequired[list[SlowRequest]]
    latency_ms: NotRequired[dict[str, Spread | None]]
    notes: NotRequired[list[str]]


class Stack(Stored):
    """One call stack, outermost frame first, and how often it was sampled."""

    thread: str
    frames: list[str]
    samples: Annotated[int, Field(gt=0)]


class Difference(Stored):
    """How a flame graph differs from an earlier one, whose stacks it has."""

    stacks: NotRequired[list[Stack]]


class Flame(Stored):
    """flame.json."""

    provenance: Provenance | None
    rate: Annotated[int, Field(gt=0)]
    difference: NotRequired[Difference | None]
    stacks: Annotated[list[Stack], Field(min_length=1)]


class ComparisonRow(Stored):
    """One layer's time over native's, in one phase."""

    rung: str
    """The name of the benchmarked layer."""
    phase: str
    ratio: float
    low: float | None
    high: float | None
    limit: float | None
    verdict: Literal["pass", "regression", "undecided"] | None


class Comparison(Stored):
    """compare.json."""

    provenance: Provenance
    verdict: Literal["pass", "regression", "undecided"]
    budget: float
    confidence: float
    baseline: str | None
    rows: Annotated[list[ComparisonRow], Field(min_length=1)]


class ScoreRow(Stored):
    """Both sides' right answers on one kind of task."""

    kind: str
    tasks: int
    right: int
    reference_right: int
    wins: int
    losses: int
    difference: float
    low: float
    high: float
    verdict: Literal["pass", "worse"]


class DivergenceRow(Stored):
    """How far one setting moves the next-token distribution."""

    subject: str
    against: str
    tokens: int
    mean_kl: float
    max_kl: float
    top_token_agreement: float


class Server(Stored):
    """One of the servers that answered the tasks."""

    name: str


class Quality(Stored):
    """quality.json."""

    provenance: Provenance
    verdict: Literal["pass", "worse"]
    confidence: float
    seed: int
    reference: Server
    rows: Annotated[list[ScoreRow], Field(min_length=1)]
    divergences: list[DivergenceRow]
    notes: list[str]
