"""One step of the engine: admit, plan, draft, run one batch, sample, post."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from time import perf_counter

from llamasrv.engine.costs import GPU, OWN, ROWWISE, TILED, Costs
from llamasrv.engine.drafts import Speculation
from llamasrv.engine.job import Run
from llamasrv.engine.mailbox import Delta
from llamasrv.engine.prefixes import Pool
from llamasrv.engine.records import Step, Work
from llamasrv.engine.reply import Reply
from llamasrv.engine.scheduler import Scheduler
from llamasrv.errors import CacheFullError, DecodeError, LlamasrvError
from llamasrv.native import Batch, Context
from llamasrv.native._adapter import Adapter, use_adapter
from llamasrv.native._rowwise import rowwise_switch

logger = logging.getLogger("llamasrv.engine")

# While others are streaming, a prompt is cut into chunks that take about this long.
LONGEST_PAUSE = 0.25
# Below this a chunk misses llama.cpp's tiled kernels, and the prompt costs far more in all.
SMALLEST_CHUNK = 64


class Stepper:
    def __init__(
        self, context: Context, speculation: Speculation | None, *, cache_bytes: int, interval: float, on_gpu: bool
    ) -> None:
        """A reader is woken at most once in `interval` seconds, and at once for its first and last tokens."""
        model = context.model
        pool = Pool(context, cache_bytes, rewinds=not (model.is_recurrent or model.n_swa))
        self.scheduler = Scheduler[Reply](pool, context.n_batch, context.n_outputs)
        self.speculation = speculation
        self.on_gpu = on_gpu
        kernel = GPU if on_gpu else OWN if context._has_own_products else TILED
        self._use_rowwise = rowwise_switch(context) if kernel is TILED else None
        self.costs = Costs(kernel, ROWWISE if self._use_rowwise else None)
        self._context = context
        self._batch = Batch(context)
        self._chunk = SMALLEST_CHUNK
        self._interval = interval
        self._adapter: Adapter | None = None

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting)

    def warm_up(self) -> None:
        """Page the weights in and start the compute threads now, rather than during the first request."""
        with self._context.slot() as slot:
            slot.eval([0, 0], copy=False)
        vocab = self._context.model.vocab
        _scanned_once = vocab.eog, vocab._hidden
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
        if delta := job.speak():
            self._post(job, delta, wake=True)
        job.count_new()

    def remove(self, job: Reply) -> None:
        if self.speculation:
            self.speculation.forget(job)
        self.scheduler.remove(job)

    def step(self, start: float) -> Step | None:
        """A forward pass leaves the processor's caches cold, so each call made here costs several times its usual."""
        scheduler, batch = self.scheduler, self._batch
        for job in scheduler.admit():
            job.tally.admitted = job.tally.admitted or start
        admitted = perf_counter()
        runs = scheduler.plan(self._budget())
        planned = perf_counter()
        if not runs:
            return None
        depth = runs[len(runs) // 2].position
        prices = self.costs.cautious if scheduler.repeatable else self.costs.at(depth)
        if self.speculation:
            self.speculation.draft(runs, scheduler, prices, self.costs.level)
        is_typical = not (self._change_adapter(runs[0].job) or runs[0].is_image)
        rows = self._fill(runs)
        rowwise = batch._size in prices.rowwise
        drafted = perf_counter()
        if not self._decode(runs, rowwise):
            return None
        decoded = perf_counter()
        accepted = list(map(self._sample, runs, rows))
        sampled = perf_counter()
        # Whoever would be overdue after another step like this one is served now.
        news = self._speak(runs, sampled, served_before=2 * sampled - start - self._interval)
        spoken = perf_counter()
        work = tuple(map(_work, runs, accepted))
        if is_typical:
            self._learn(work, depth, rowwise, decoded - drafted)
        for job, delta in news:
            self._post(job, delta, wake=job.posted_at == sampled)
        phases = admitted - start, planned - admitted, drafted - planned, decoded - drafted, sampled - decoded
        load = len(scheduler.waiting), scheduler.pool.used
        return Step(start, *phases, spoken - sampled, perf_counter() - spoken, work, *load)

    def _budget(self) -> int:
        streaming = gaps = 0
        for job in self.scheduler.running:
            streaming += job.tally.first_token is not None
            gaps += job.gap
        budget = streaming + self._chunk if streaming else self._context.n_batch
        # What would be left is too little for the tiled kernels, so it goes along now.
        return gaps if budget < gaps < budget + SMALLEST_CHUNK else budget

    def _speak(self, runs: Sequence[Run[Reply]], now: float, served_before: float) -> list[tuple[Reply, Delta]]:
        """Stop strings are looked for at every step. Other text can wait until its reader is to be woken."""
        news = []
        for run in runs:
            job = run.job
            is_due = job.posted_at <= served_before
            if job.slot and (is_due or job.ending or job.request.stop) and (delta := job.speak()):
                news.append((job, delta))
                if is_due:
                    job.posted_at = now
        return news

    def _learn(self, work: Sequence[Work], depth: int, rowwise: bool, seconds: float) -> None:
        size = self._batch._size
        if size >= SMALLEST_CHUNK:
            self._chunk = max(SMALLEST_CHUNK, int(size * LONGEST_PAUSE / seconds))
        for part in work:
            if part.is_prefill:
                return
        self.costs.observe(size, depth, rowwise, seconds)

    def _change_adapter(self, job: Reply) -> bool:
        if job.adapter == self._adapter:
            return False
        self._adapter = job.request.adapter
        use_adapter(self._context, self._adapter)
        return True

    def _fill(self, runs: Sequence[Run[Reply]]) -> list[range]:
        self._batch.clear()
        if runs[0].is_image:
            return [range(0)]
        rows = []
        for run in runs:
            job = run.job
            tokens = job.tokens[run.position : run.position + run.count]
            tokens.extend(run.draft)
            position = job.layout.position(run.position) if job.layout else run.position
            rows.append(self._batch._add(tokens, run.slot.seq, position, run.rows + len(run.draft)))
        return rows

    def _decode(self, runs: Sequence[Run[Reply]], rowwise: bool) -> bool:
        if self._use_rowwise:
            self._use_rowwise(rowwise)
        try:
            if runs[0].is_image:
                runs[0].job.feed_image(runs[0], self._context)
            else:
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
            accepted = job.advance(run, rows, self._context)
        except Exception as error:
            failure = error
        job.tally.passes += 1
        if run.draft:
            self.scheduler.pool.trim(run.slot, run.position + run.count + accepted)
            job.tally.drafted += len(run.draft)
            job.tally.accepted += accepted
        if failure:
            self._fail(job, failure)
        elif self.speculation:
            self.speculation.settle(run)
        return accepted

    def _post(self, job: Reply, delta: Delta, *, wake: bool) -> None:
        if delta.outcome:
            self.remove(job)
        job.mailbox.post(delta, wake=wake)

    def _fail(self, job: Reply, error: Exception) -> None:
        if not isinstance(error, DecodeError):
            logger.error("A reply failed", exc_info=error)
        self.remove(job)
        job.mailbox.close(DecodeError(str(error) or type(error).__name__))


def _work(run: Run[Reply], accepted: int) -> Work:
    job = run.job
    counts = run.count, len(run.draft), accepted, job.count_new()
    return Work(job.id, run.position, *counts, run.position < job.prompt_length, job.tally.arrived)
