"""`/metrics`. Steps and requests add to plain numbers, which become Prometheus's objects only when scraped."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from llamasrv.engine.records import Step
from llamasrv.engine.worker import Engine

if TYPE_CHECKING:
    from prometheus_client import Metric

router = APIRouter()

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
PHASES = ("admit", "plan", "draft", "decode", "sample", "text", "post")
# Far more than can run at once, so that a preempted job is still known when it comes back.
_REMEMBERED_JOBS = 2048


class Histogram:
    """Has one writer, so it needs none of the locks that make the library's own too slow for every token."""

    def __init__(self) -> None:
        self.counts = [0] * (len(SECONDS) + 1)
        self.total = 0.0

    def add(self, seconds: float, shared_by: int = 1) -> None:
        self.counts[bisect_left(SECONDS, seconds / shared_by)] += shared_by
        self.total += seconds

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip([*map(str, map(float, SECONDS)), "+Inf"], accumulate(self.counts), strict=True))


class Metrics:
    def __init__(self, engine: Engine | None) -> None:
        self._engine = engine
        self._requests = Counter[tuple[str, int]]()
        self._request_seconds = Histogram()
        self._first_token = Histogram()
        self._between_tokens = Histogram()
        self._last_spoke: dict[int, float] = {}
        self._phases = [0.0] * len(PHASES)
        self._steps = self._prompt = self._cached = self._generated = self._drafted = self._accepted = 0

    def count_request(self, method: str, route: str, status: int, seconds: float, counts: Mapping[str, int]) -> None:
        self._requests[route, status] += 1
        if status == 200 and method == "POST":
            self._request_seconds.add(seconds)
        self._prompt += counts.get("prompt_tokens", 0)
        self._cached += counts.get("cached_tokens", 0)

    def count_step(self, step: Step) -> None:
        """Runs on the engine's thread."""
        phases, end, last_spoke = self._phases, step.end, self._last_spoke
        phases[0] += step.admit
        phases[1] += step.plan
        phases[2] += step.draft
        phases[3] += step.decode
        phases[4] += step.sample
        phases[5] += step.text
        phases[6] += step.post
        self._steps += 1
        for work in step.work:
            if work.drafted:
                self._drafted += work.drafted
                self._accepted += work.accepted
            if produced := work.produced:
                self._generated += produced
                # Popping keeps the dictionary in the order of last use.
                if (last := last_spoke.pop(work.job, None)) is None:
                    self._first_token.add(end - work.arrived)
                else:
                    self._between_tokens.add(end - last, produced)
                last_spoke[work.job] = end
        if len(last_spoke) > 2 * _REMEMBERED_JOBS:
            self._last_spoke = dict(list(last_spoke.items())[-_REMEMBERED_JOBS:])

    def collect(self) -> Iterator[Metric]:
        from prometheus_client import core

        requests = core.CounterMetricFamily("llamasrv_requests", "Requests that ended.", labels=["route", "status"])
        for (route, status), count in self._requests.items():
            requests.add_metric([route, str(status)], count)
        yield requests
        histograms = [
            ("request", "Time of a successful POST.", self._request_seconds),
            ("time_to_first_token", "From reaching the engine to a choice's first token.", self._first_token),
            ("time_between_tokens", "Time for each later token.", self._between_tokens),
        ]
        for name, meaning, histogram in histograms if self._engine else histograms[:1]:
            yield core.HistogramMetricFamily(f"llamasrv_{name}_seconds", meaning, histogram.buckets(), histogram.total)
        if self._engine:
            phases = core.CounterMetricFamily(
                "llamasrv_step_seconds", "Time in each phase of a step.", labels=["phase"]
            )
            for phase, seconds in zip(PHASES, self._phases, strict=True):
                phases.add_metric([phase], seconds)
            yield phases
            for name, meaning, value in self._counters(self._engine):
                yield core.CounterMetricFamily(f"llamasrv_{name}", meaning, value)
            for name, meaning, value in self._gauges(self._engine):
                yield core.GaugeMetricFamily(f"llamasrv_{name}", meaning, value)

    def _counters(self, engine: Engine) -> list[tuple[str, str, float]]:
        return [
            ("steps", "Steps of the engine, each one forward pass.", self._steps),
            ("prompt_tokens", "Prompt tokens of the requests that ended.", self._prompt),
            ("cached_tokens", "Those of the prompt tokens that a cache had.", self._cached),
            ("generated_tokens", "Tokens of replies.", self._generated),
            ("draft_tokens", "Tokens that were drafted.", self._drafted),
            ("draft_accepted_tokens", "Drafted tokens that proved right.", self._accepted),
            (
                "preemptions",
                "Choices put back in the queue for lack of KV cells.",
                engine.stepper.scheduler.preemptions,
            ),
        ]

    def _gauges(self, engine: Engine) -> list[tuple[str, str, float]]:
        scheduler, stepping = engine.stepper.scheduler, sum(self._phases)
        pool, outside_decode = scheduler.pool, stepping - self._phases[PHASES.index("decode")]
        return [
            ("running", "Choices being computed.", len(scheduler.running)),
            ("queued", "Choices waiting for a slot.", len(scheduler.waiting)),
            ("slots", "Choices that can run at once.", len(pool.slots)),
            ("slots_busy", "Slots that a choice holds.", sum(slot.busy for slot in pool.slots)),
            ("kv_cells", "Tokens that the KV pool can hold.", pool.capacity),
            ("kv_cells_used", "Cells in use, idle cached prefixes included.", pool.used),
            ("cache_ram_bytes", "Prefixes kept in RAM after eviction from the pool.", pool.archive.size),
            ("python_share", "The part of all steps spent outside the forward pass.", outside_decode / (stepping or 1)),
        ]


@router.get("/metrics", response_class=PlainTextResponse)
async def scrape(request: Request) -> Response:
    """The server's figures in Prometheus's text format."""
    # Imported at the first scrape, so that a server which nobody scrapes starts sooner.
    from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, PROCESS_COLLECTOR, generate_latest

    text = generate_latest(request.app.state.metrics) + generate_latest(PROCESS_COLLECTOR)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
