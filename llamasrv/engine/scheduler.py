"""Decides which jobs run and how a step's token budget is spent. It only keeps books, so it needs no weights."""

from __future__ import annotations

from collections import deque
from itertools import islice
from typing import Generic

from llamasrv.engine.job import J, Run
from llamasrv.engine.prefixes import Match, Pool, Slot
from llamasrv.engine.turns import Turns

# Admission looks this far down the queue for cached prompts, and no job is overtaken more often than this.
LOOKAHEAD = 8
# Waiting a step for a prefix that another job is computing pays from about this many tokens.
WORTH_WAITING = 16
# Cells left free for each running job, so that an admission is not undone by a preemption at the next step.
HEADROOM = 16
# A repeatable job computes its prompt in chunks of this size, and reuses whole chunks only.
EXACT_CHUNK = 256
# The next turn repeats this prompt but for its last few tokens, which open the reply, so a checkpoint goes before them.
REPLY_OPENING = 8


class Scheduler(Generic[J]):
    def __init__(self, pool: Pool, n_batch: int, n_rows: int) -> None:
        self.pool = pool
        self.n_batch = n_batch
        self.n_rows = n_rows
        self.waiting: deque[J] = deque()
        self.running: list[J] = []  # The oldest comes first.
        self.preemptions = 0
        self.repeatable = True
        """Whether this step must be decided without looking at clocks or at earlier traffic."""
        self._chunk = min(EXACT_CHUNK, n_batch)
        self._alone: J | None = None
        self._may_admit = False
        self._turns: Turns | None = None
        """Only while some job has an adapter or images, so that the others do not pay for it."""

    def add(self, job: J) -> None:
        self.waiting.append(job)
        self._may_admit = True

    def remove(self, job: J) -> None:
        """Forget a job that finished, failed or was cancelled. What it computed stays cached."""
        if job.slot:
            self.running.remove(job)
            self.pool.release(job.slot)
            job.slot = None
            self.repeatable = all(other.repeatable for other in self.running)
            if not any(other.adapter or other.layout for other in self.running):
                self._turns = None
        elif job in self.waiting:
            self.waiting.remove(job)
        self._alone = None
        self._may_admit = True

    def admit(self) -> list[J]:
        """Start the waiting jobs that fit, those with the longest cached prefix first."""
        admitted: list[J] = []
        if not self._may_admit:
            return admitted
        self._may_admit = False
        while self.waiting and len(self.running) < len(self.pool.slots):
            before = len(admitted)
            for job in self._in_order():
                if len(self.running) == len(self.pool.slots) or self._is_overtaking_too_often(job):
                    break
                match = self._match(job)
                is_near = match.length < job.awaited <= match.promised
                if match.leader and (is_near or match.promised >= match.length + WORTH_WAITING):
                    job.awaited = match.promised
                    self._mark(match.leader, match.promised)
                    self._may_admit = True
                elif self._fits(job, match):
                    self._start(job, match)
                    admitted.append(job)
                else:
                    return admitted
            if len(admitted) == before:
                break
        return admitted

    def plan(self, budget: int) -> list[Run[J]]:
        """Spend `budget` tokens on the running jobs' gaps, and make room for them."""
        while True:
            jobs = self._turns.take(self.running) if self._turns else self.running
            if self._turns and jobs[0].is_at_image:
                runs, size = self._image_run(jobs[0])
            else:
                runs, size = self._divide(jobs, self._chunk if self.repeatable else min(budget, self.n_batch))
            if self.pool.reserve(size):
                return runs
            self._preempt_newest()

    def commit(self, run: Run[J]) -> None:
        """Record that a run was decoded, draft and all."""
        slot = run.slot
        is_exact = run.job is self._alone and run.position == slot.exact and self.pool.rewinds
        if is_exact and run.count == self._chunk and not run.draft and run.rows <= 1 and not run.is_image:
            slot.exact += run.count
        self.pool.grow(slot, run.count + len(run.draft))
        if slot.length in slot.marks:
            slot.marks.remove(slot.length)
            self.pool.checkpoint(slot)

    def shed(self) -> bool:
        """Free something when llama.cpp finds no room though the books show some, as in a sliding window's cache."""
        if self.pool.evict_oldest():
            return True
        if len(self.running) < 2:
            return False
        self._preempt_newest()
        self.pool.evict_oldest()
        return True

    def _in_order(self) -> list[J]:
        jobs = list(islice(self.waiting, LOOKAHEAD))
        if jobs[0].repeatable and not self.running:
            return jobs[:1]
        if len(jobs) > 1 and not jobs[0].repeatable and jobs[0].passed_over < LOOKAHEAD:
            jobs.sort(key=lambda job: -self.pool.match(job.tokens, job.layout, job.first_row, job.scope).length)
        return jobs

    def _is_overtaking_too_often(self, job: J) -> bool:
        return job is not self.waiting[0] and self.waiting[0].passed_over >= LOOKAHEAD

    def _match(self, job: J) -> Match:
        if job.repeatable and not self.running:
            # With others waiting, a head start would change which of their tokens meet in a batch.
            limit = job.first_row if len(self.waiting) == 1 else 0
            return self.pool.match_exact(job.tokens, limit, job.scope, self._chunk)
        archived = not (job.repeatable and self.repeatable)
        return self.pool.match(job.tokens, job.layout, job.first_row, job.scope, archived=archived)

    def _fits(self, job: J, match: Match) -> bool:
        if not self.running:
            return True
        is_shared = isinstance(match.source, Slot) and match.source.busy
        needed = len(job.tokens) - (match.length if is_shared else 0)
        owed = sum(other.gap + HEADROOM for other in self.running)
        return self.pool.pinned() + owed + needed + HEADROOM <= self.pool.capacity

    def _start(self, job: J, match: Match) -> None:
        is_alone = job.repeatable and not self.running
        # Attention adds up cells in the order that they lie in, so equal bits need a pool with nothing else in it.
        while is_alone and self.pool.evict_oldest(sparing=match.source):
            pass
        job.slot = self.pool.claim(job.tokens, job.layout, job.scope, match)
        while is_alone and self.pool.evict_oldest():
            pass
        self._alone = job if is_alone else None
        # Where this prompt left another, a later one is likely to leave it too, as is a new question about its images.
        after_images = job.layout[-1].end if job.layout else 0
        for length in (match.common, after_images, job.layout.boundary(job.prompt_length - REPLY_OPENING)):
            if length >= job.slot.length + WORTH_WAITING:
                self._mark(job.slot, length)
        if job.cached is None:
            job.cached = min(job.slot.length, job.prompt_length)
        for ahead in islice(self.waiting, self.waiting.index(job)):
            ahead.passed_over += 1
        self.waiting.remove(job)
        self.running.append(job)
        self.repeatable = self.repeatable and job.repeatable
        if job.adapter or job.layout:
            self._turns = self._turns or Turns()

    def _mark(self, slot: Slot, length: int) -> None:
        if not self.pool.rewinds:
            slot.marks.add(length)

    def _image_run(self, job: J) -> tuple[list[Run[J]], int]:
        """A tile is cut only where a batch is full, since encoding it costs far more than its pass."""
        span = job.layout.ahead(job.computed)
        assert span
        assert job.slot
        count = min(span.end - job.computed, self.n_batch)
        return [Run(job, job.slot, job.computed, count, 0, is_image=True)], count

    def _divide(self, jobs: list[J], budget: int) -> tuple[list[Run[J]], int]:
        """Short gaps come first, so no reply waits for a prompt; a share is kept so the oldest job cannot starve."""
        runs, left, rows_left, by_gap, kept = [], budget, self.n_rows, jobs, 0
        if len(jobs) > 1:
            by_gap, kept = sorted(jobs, key=lambda job: job.gap), min(jobs[0].gap, max(1, budget // 4))
        for job in by_gap:
            slot = job.slot
            assert slot
            if job is jobs[0]:
                kept = 0
            start, end = slot.length, len(job.tokens)
            if job.layout and (span := job.layout.ahead(start)):
                end = span.start
            for mark in slot.marks:
                end = mark if start < mark < end else end
            unscored = max(0, job.first_row - start)
            count = min(end - start, left - kept, unscored + rows_left - (kept > 0))
            if count > 0:
                rows = max(0, count - unscored)
                runs.append(Run(job, slot, start, count, rows))
                left -= count
                rows_left -= rows
        if len(runs) > 1:
            # Recurrent memory takes an extra pass wherever sequence ids do not ascend.
            runs.sort(key=lambda run: run.slot.seq)
        return runs, budget - left

    def _preempt_newest(self) -> None:
        job = self.running[-1]
        self.remove(job)
        job.passed_over = LOOKAHEAD
        self.waiting.appendleft(job)
        self.preemptions += 1
        # It stays out until another job ends, or it would take back the room that it was made to give up.
        self._may_admit = False
