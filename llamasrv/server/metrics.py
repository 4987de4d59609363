"""`/metrics`. Steps and requests add to plain numbers, which become Prometheus's objects only when scraped."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from llamasrv import LLM
from llamasrv.engine.records import Step
from llamasrv.engine.worker import Engine
from llamasrv.server.hosted import Hosted, Reason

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


class Figure(NamedTuple):
    name: str
    """A counter's ends in `_total`."""
    meaning: str
    value: float | Histogram
    labels: Mapping[str, str] = {}


class Counts:
    """What one model has done, over all of its loads."""

    def __init__(self) -> None:
        self.requests = Counter[tuple[str, int]]()
        self.request_seconds = Histogram()
        self.prompt = self.cached = 0
        self._first_token = Histogram()
        self._between_tokens = Histogram()
        self._last_spoke: dict[int, float] = {}
        self._phases = [0.0] * len(PHASES)
        self._steps = self._generated = self._drafted = self._accepted = 0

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

    def of_steps(self) -> Iterator[Figure]:
        first_token = "From reaching the engine to a choice's first token."
        yield Figure("time_to_first_token_seconds", first_token, self._first_token)
        yield Figure("time_between_tokens_seconds", "Time for each later token.", self._between_tokens)
        for phase, seconds in zip(PHASES, self._phases, strict=True):
            yield Figure("step_seconds_total", "Time in each phase of a step.", seconds, {"phase": phase})
        yield Figure("steps_total", "Steps of the engine, each one forward pass.", self._steps)
        yield Figure("prompt_tokens_total", "Prompt tokens of the requests that ended.", self.prompt)
        yield Figure("cached_tokens_total", "Those of the prompt tokens that a cache had.", self.cached)
        yield Figure("generated_tokens_total", "Tokens of replies.", self._generated)
        yield Figure("draft_tokens_total", "Tokens that were drafted.", self._drafted)
        yield Figure("draft_accepted_tokens_total", "Drafted tokens that proved right.", self._accepted)
        stepping = sum(self._phases)
        share = (stepping - self._phases[PHASES.index("decode")]) / (stepping or 1)
        yield Figure("python_share", "The part of all steps spent outside the forward pass.", share)


def _of_engine(engine: Engine) -> Iterator[Figure]:
    scheduler, pool = engine.stepper.scheduler, engine.stepper.scheduler.pool
    yield Figure("preemptions_total", "Choices put back in the queue for lack of KV cells.", scheduler.preemptions)
    yield Figure("running", "Choices being computed.", len(scheduler.running))
    yield Figure("queued", "Choices waiting for a slot.", len(scheduler.waiting))
    yield Figure("slots", "Choices that can run at once.", len(pool.slots))
    yield Figure("slots_busy", "Slots that a choice holds.", sum(slot.busy for slot in pool.slots))
    yield Figure("kv_cells", "Tokens that the KV pool can hold.", pool.capacity)
    yield Figure("kv_cells_used", "Cells in use, idle cached prefixes included.", pool.used)
    yield Figure("cache_ram_bytes", "Prefixes kept in RAM after eviction from the pool.", pool.archive.size)


def _of_loads(model: Hosted) -> Iterator[Figure]:
    yield Figure("model_loaded", "1 while the model is in memory.", bool(model.runner))
    yield Figure("model_loads_total", "Loads that succeeded.", model.loads)
    yield Figure("model_load_seconds_total", "The time of those loads.", model.load_seconds)
    yield Figure("model_load_failures_total", "Loads that failed.", model.failed_loads)
    for reason in get_args(Reason):
        yield Figure("model_unloads_total", "Unloads.", model.unloads[reason], {"reason": reason})


class Metrics:
    """With several models, every series has the label `model`, which is empty for a request that reached none."""

    def __init__(self, models: Sequence[Hosted]) -> None:
        self._models = {model.name: model for model in models}
        self._counts = {name: Counts() for name in self._models}
        self._of_no_model = self._counts[models[0].name] if len(models) == 1 else self._counts.setdefault("", Counts())

    def counting_steps(self, name: str, llm: LLM) -> AbstractContextManager[None]:
        return llm._engine.observed(self._counts[name].count_step)

    def count_request(
        self, model: Hosted | None, method: str, route: str, status: int, seconds: float, tokens: Mapping[str, int]
    ) -> None:
        counts = self._counts[model.name] if model else self._of_no_model
        counts.requests[route, status] += 1
        if status == 200 and method == "POST":
            counts.request_seconds.add(seconds)
        counts.prompt += tokens.get("prompt_tokens", 0)
        counts.cached += tokens.get("cached_tokens", 0)

    def collect(self) -> Iterable[Metric]:
        from prometheus_client import core

        families: dict[str, Any] = {}
        for model in self._counts:
            for name, meaning, value, labels in self._figures(model):
                labels = {"model": model, **labels} if len(self._models) > 1 else labels
                kind: Any = core.CounterMetricFamily if name.endswith("_total") else core.GaugeMetricFamily
                sample: tuple[Any, ...] = (value,)
                if isinstance(value, Histogram):
                    kind, sample = core.HistogramMetricFamily, (value.buckets(), value.total)
                if name not in families:
                    families[name] = kind(f"llamasrv_{name}", meaning, labels=list(labels))
                families[name].add_metric(list(labels.values()), *sample)
        return families.values()

    def _figures(self, name: str) -> Iterator[Figure]:
        counts = self._counts[name]
        for (route, status), count in counts.requests.items():
            yield Figure("requests_total", "Requests that ended.", count, {"route": route, "status": str(status)})
        if model := self._models.get(name):
            yield Figure("request_seconds", "Time of a successful POST.", counts.request_seconds)
            yield from _of_loads(model)
            yield from counts.of_steps() if model.embeds is False else ()
            yield from _of_engine(engine) if (engine := model.engine) else ()


@router.get("/metrics", response_class=PlainTextResponse)
async def scrape(request: Request) -> Response:
    """The server's figures in Prometheus's text format."""
    # Imported at the first scrape, so that a server which nobody scrapes starts sooner.
    from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, PROCESS_COLLECTOR, generate_latest

    text = generate_latest(request.app.state.metrics) + generate_latest(PROCESS_COLLECTOR)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
