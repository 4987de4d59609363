"""Collects the server's metrics. Steps and requests add to plain numbers, converted for Prometheus when scraped."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from llamasrv import LLM
from llamasrv.engine.core import Engine
from llamasrv.engine.stats import Step
from llamasrv.server.registry.entry import ModelEntry, UnloadReason

if TYPE_CHECKING:
    from prometheus_client import Metric

from llamasrv.server.registry.model_registry import ModelRegistry

BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
PHASES = ("admit", "plan", "draft", "decode", "sample", "text", "post")
# Far more than can run at once, so that a preempted sequence is still known when it comes back.
_MAX_TRACKED_SEQUENCES = 2048


class Histogram:
    """A histogram of seconds. It has one writer, so it skips the locks that make prometheus_client's too slow."""

    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKET_SECONDS) + 1)
        self.total = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        """Record `count` observations that took `seconds` together."""
        self.counts[bisect_left(BUCKET_SECONDS, seconds / count)] += count
        self.total += seconds

    def buckets(self) -> list[tuple[str, float]]:
        """Return each bucket's upper bound and cumulative count."""
        return list(zip([*map(str, map(float, BUCKET_SECONDS)), "+Inf"], accumulate(self.counts), strict=True))


class Sample(NamedTuple):
    """The current value of one time series."""

    name: str
    """A name that ends in `_total` makes it a counter."""
    description: str
    value: float | Histogram
    labels: Mapping[str, str] = {}


class ModelCounters:
    """One model's counters and histograms, which persist across its loads."""

    def __init__(self) -> None:
        self.requests = Counter[tuple[str, int]]()
        self.request_seconds = Histogram()
        self.prompt = self.cached = 0
        self._first_token = Histogram()
        self._between_tokens = Histogram()
        self._last_token_time: dict[int, float] = {}
        self._phases = [0.0] * len(PHASES)
        self._steps = self._generated = self._drafted = self._accepted = 0

    def count_step(self, step: Step) -> None:
        """Add one engine step. Runs on the engine's thread."""
        phases, end, last_token_time = self._phases, step.end, self._last_token_time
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
                if (last := last_token_time.pop(work.job, None)) is None:
                    self._first_token.add(end - work.arrived)
                else:
                    self._between_tokens.add(end - last, produced)
                last_token_time[work.job] = end
        if len(last_token_time) > 2 * _MAX_TRACKED_SEQUENCES:
            self._last_token_time = dict(list(last_token_time.items())[-_MAX_TRACKED_SEQUENCES:])

    def step_samples(self) -> Iterator[Sample]:
        """Yield the metrics of generation."""
        first_token = "From reaching the engine to a choice's first token."
        yield Sample("time_to_first_token_seconds", first_token, self._first_token)
        yield Sample("time_between_tokens_seconds", "Time for each later token.", self._between_tokens)
        for phase, seconds in zip(PHASES, self._phases, strict=True):
            yield Sample("step_seconds_total", "Time in each phase of a step.", seconds, {"phase": phase})
        yield Sample("steps_total", "Steps of the engine, each one forward pass.", self._steps)
        yield Sample("prompt_tokens_total", "Prompt tokens of the requests that ended.", self.prompt)
        yield Sample("cached_tokens_total", "Prompt tokens that came from the prefix cache.", self.cached)
        yield Sample("generated_tokens_total", "Tokens that were generated.", self._generated)
        yield Sample("draft_tokens_total", "Tokens that were drafted.", self._drafted)
        yield Sample("draft_accepted_tokens_total", "Draft tokens that were accepted.", self._accepted)
        step_seconds = sum(self._phases)
        share = (step_seconds - self._phases[PHASES.index("decode")]) / (step_seconds or 1)
        yield Sample("python_share", "The part of all steps spent outside the forward pass.", share)


def _engine_samples(engine: Engine) -> Iterator[Sample]:
    stats = engine.stats()
    yield Sample("preemptions_total", "Choices put back in the queue for lack of KV cells.", stats.preemptions)
    yield Sample("running", "Choices being computed.", stats.running)
    yield Sample("queued", "Choices waiting for a slot.", stats.waiting)
    yield Sample("slots", "Choices that can run at once.", engine.limits.n_seq)
    yield Sample("slots_busy", "Slots that a choice holds.", stats.busy_slots)
    yield Sample("kv_cells", "Tokens that the KV cache can hold.", engine.limits.n_ctx)
    yield Sample("kv_cells_used", "Cells in use, idle cached prefixes included.", stats.kv_used)
    yield Sample("cache_ram_bytes", "Prefixes kept in RAM after eviction from the KV cache.", stats.host_cache_bytes)


def _gpu_samples(llm: LLM) -> Iterator[Sample]:
    for device, (used, total) in llm.model.gpu_memory().items():
        yield Sample("gpu_memory_used_bytes", "In use on a GPU of the model, by any process.", used, {"device": device})
        yield Sample("gpu_memory_bytes", "The memory of a GPU of the model.", total, {"device": device})


def _load_samples(model: ModelEntry) -> Iterator[Sample]:
    yield Sample("model_loaded", "1 while the model is in memory.", bool(model.instance))
    yield Sample("model_loads_total", "Loads that succeeded.", model.loads)
    yield Sample("model_load_seconds_total", "The time of those loads.", model.load_seconds)
    yield Sample("model_load_failures_total", "Loads that failed.", model.failed_loads)
    for reason in get_args(UnloadReason):
        yield Sample("model_unloads_total", "Unloads.", model.unloads[reason], {"reason": reason})


class Metrics:
    """The Prometheus collector of the whole server.

    With several models, every series has the label `model`, which is empty for a request that reached none.
    """

    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._counts = defaultdict[str, ModelCounters](ModelCounters)
        self._without_model = self._counts["" if registry.has_several else registry.models[0].name]

    def counting_steps(self, name: str, llm: LLM) -> AbstractContextManager[None]:
        """Count the steps of `llm` for the duration of the block. This is an `Observer` for the registry."""
        return llm.runtime.engine.observed(self._counts[name].count_step)

    def count_request(
        self, model: ModelEntry | None, method: str, route: str, status: int, seconds: float, tokens: Mapping[str, int]
    ) -> None:
        """Add one request that has ended."""
        counts = self._counts[model.name] if model else self._without_model
        counts.requests[route, status] += 1
        if status == 200 and method == "POST":
            counts.request_seconds.add(seconds)
        counts.prompt += tokens.get("prompt_tokens", 0)
        counts.cached += tokens.get("cached_tokens", 0)

    def collect(self) -> Iterable[Metric]:
        """Return all metric families. prometheus_client calls this for each scrape."""
        from prometheus_client import core

        families: dict[str, Any] = {}
        models = {model.name: model for model in self._registry.models}
        for model in [*models, ""] if self._registry.has_several else models:
            for name, description, value, labels in self._samples(self._counts[model], models.get(model)):
                labels = {"model": model, **labels} if self._registry.has_several else labels
                kind: Any = core.CounterMetricFamily if name.endswith("_total") else core.GaugeMetricFamily
                sample: tuple[Any, ...] = (value,)
                if isinstance(value, Histogram):
                    kind, sample = core.HistogramMetricFamily, (value.buckets(), value.total)
                if name not in families:
                    families[name] = kind(f"llamasrv_{name}", description, labels=list(labels))
                families[name].add_metric(list(labels.values()), *sample)
        return families.values()

    def _samples(self, counts: ModelCounters, model: ModelEntry | None) -> Iterator[Sample]:
        for (route, status), count in counts.requests.items():
            yield Sample("requests_total", "Requests that ended.", count, {"route": route, "status": str(status)})
        if model:
            yield Sample("request_seconds", "Time of a successful POST.", counts.request_seconds)
            yield from _load_samples(model)
            if model.embeds is False:
                yield from counts.step_samples()
            if engine := model.engine:
                yield from _engine_samples(engine)
            if isinstance(llm := model.instance, LLM):
                yield from _gpu_samples(llm)
