"""One step of the engine: admit, plan, draft, run one batch, sample, post."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial
from time import perf_counter

from llamasrv.engine.costs import Costs
from llamasrv.engine.drafts import Speculation
from llamasrv.engine.job import Run
from llamasrv.engine.mailbox import Delta
from llamasrv.engine.prefixes import Pool
from llamasrv.engine.records import Step, Work
from llamasrv.engine.reply import Reply
from llamasrv.engine.scheduler import Scheduler
from llamasrv.errors import CacheFullError, DecodeError, LlamasrvError
from llamasrv.native import Batch, Context
from llamasrv.native._kernels import rowwise_switch

logger = logging.getLogger("llamasrv.engine")

# While others are streaming, a prompt is cut into chunks that take about this long.
LONGEST_PAUSE = 0.25
# Below this a chunk misses llama.cpp's tiled kernels, and the prompt costs far more in all.
SMALLEST_CHUNK = 64


class Stepper:
    def __init__(self, context: Context, speculation: Speculation | None, cache_bytes: int, *, on_gpu: bool) -> None:
        model = context.model
        pool = Pool(context, cache_bytes, rewinds=not (model.is_recurrent or model.n_swa))
        self.scheduler = Scheduler[Reply](pool, context.n_batch, context.n_outputs)
        self.speculation = speculation
        self._use_rowwise = None if on_gpu else rowwise_switch(context)
        self.costs = Costs(on_gpu=on_gpu, has_rowwise=self._use_rowwise is not None)
        self._context = context
        self._batch = Batch(context)
        self._logits = partial(context.logits, copy=False)
        self._chunk = SMALLEST_CHUNK

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting)

    def warm_up(self) -> None:
        """Page the weights in and start the compute threads now, rather than during the first request."""
        with self._context.slot() as slot:
            slot.eval([0, 0], copy=False)
        self.costs.calibrate(self._trial, self._context.n_outputs)

    def _trial(self, size: int, rowwise: bool) -> float:
        self._batch.clear()
        self._batch.add([0] * size, seq=0, position=0, outputs=size)
        if self._use_rowwise:
            self._use_rowwise(rowwise)
        start = perf_counter()
        self._context.decode(self._batch)
        seconds = perf_counter() - start
        self._context.truncate(0, 0)
        return seconds

    def add(self, job: Reply) -> None:
        self.scheduler.add(job)
        # A grammar may have forced the start of the reply, or all of it.
        self._post(job, job.speak())

    def remove(self, job: Reply) -> None:
        if self.speculation:
            self.speculation.forget(job)
        self.scheduler.remove(job)

    def step(self, start: float) -> Step | None:
        scheduler = self.scheduler
        for job in scheduler.admit():
            job.tally.admitted = job.tally.admitted or start
        admitted = perf_counter()
        runs = scheduler.plan(self._budget())
        planned = perf_counter()
        if not runs:
            return None
        depth = sum(run.position for run in runs) / len(runs)
        prices = self.costs.cautious if scheduler.repeatable else self.costs.at(depth)
        if self.speculation:
            self.speculation.draft(runs, scheduler, prices.costs, self.costs.level)
        rows = self._fill(runs)
        rowwise = len(self._batch) in prices.rowwise
        drafted = perf_counter()
        if not self._decode(runs, rowwise):
            return None
        decoded = perf_counter()
        accepted = [self._sample(run, indices) for run, indices in zip(runs, rows, strict=True)]
        sampled = perf_counter()
        deltas = [run.job.speak() if run.job.slot else None for run in runs]
        spoken = perf_counter()
        work = tuple(map(_work, runs, accepted, deltas))
        for run, delta in zip(runs, deltas, strict=True):
            self._post(run.job, delta)
        self._learn(runs, depth, rowwise, decoded - drafted)
        marks = start, admitted, planned, drafted, decoded, sampled, spoken, perf_counter()
        admit, plan, draft, decode, sample, text, post = map(float.__sub__, marks[1:], marks)
        return Step(start, admit, plan, draft, decode, sample, text, post, work, *self._load())

    def _load(self) -> tuple[int, int]:
        return len(self.scheduler.waiting), self.scheduler.pool.used

    def _budget(self) -> int:
        streaming = sum(job.computed >= job.prompt_length for job in self.scheduler.running)
        return streaming + self._chunk if streaming else self._context.n_batch

    def _learn(self, runs: Sequence[Run[Reply]], depth: float, rowwise: bool, seconds: float) -> None:
        size = len(self._batch)
        if size >= SMALLEST_CHUNK:
            self._chunk = max(SMALLEST_CHUNK, int(size * LONGEST_PAUSE / seconds))
        if all(run.position >= run.job.prompt_length for run in runs):
            self.costs.observe(size, depth, rowwise, seconds)

    def _fill(self, runs: Sequence[Run[Reply]]) -> list[range]:
        self._batch.clear()
        return [
            self._batch.add(
                run.job.tokens[run.position : run.position + run.count].tolist() + run.draft,
                seq=run.slot.seq,
                position=run.position,
                outputs=run.rows + len(run.draft),
            )
            for run in runs
        ]

    def _decode(self, runs: Sequence[Run[Reply]], rowwise: bool) -> bool:
        if self._use_rowwise:
            self._use_rowwise(rowwise)
        try:
            self._context.decode(self._batch)
        except LlamasrvError as error:
            if not (isinstance(error, CacheFullError) and self.scheduler.shed()):
                for run in runs:
                    self.scheduler.pool.discard(run.slot)
                    self._fail(run.job, error)
            return False
        for run in runs:
            self.scheduler.commit(run)
        return True

    def _sample(self, run: Run[Reply], rows: range) -> int:
        job, accepted, failure = run.job, 0, None
        try:
            accepted = job.advance(run, rows, self._logits)
        except Exception as error:
            failure = error
        self.scheduler.pool.trim(run.slot, run.position + run.count + accepted)
        job.tally.passes += 1
        job.tally.drafted += len(run.draft)
        job.tally.accepted += accepted
        if failure:
            self._fail(job, failure)
        elif self.speculation:
            self.speculation.settle(run)
        return accepted

    def _post(self, job: Reply, delta: Delta | None) -> None:
        if delta:
            if delta.outcome:
                self.remove(job)
            job.mailbox.post(delta)

    def _fail(self, job: Reply, error: Exception) -> None:
        if not isinstance(error, DecodeError):
            logger.error("A reply failed", exc_info=error)
        self.remove(job)
        job.mailbox.close(DecodeError(str(error) or type(error).__name__))


def _work(run: Run[Reply], accepted: int, delta: Delta | None) -> Work:
    job, produced = run.job, len(delta.tokens) if delta else 0
    is_prefill = run.position < job.prompt_length
    return Work(job.id, run.position, run.count, len(run.draft), accepted, produced, is_prefill, job.tally.arrived)
