"""Chooses each step's drafts: those, if any, that give the most expected tokens a second."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from llamasrv.engine.costs import LARGEST, Prices
from llamasrv.engine.drafts.drafter import Drafter, Offer
from llamasrv.engine.job import Run
from llamasrv.engine.reply import Reply
from llamasrv.engine.scheduler import Scheduler

LONGEST_DRAFT = 31
HOPELESS = 0.05
# Recurrent memory takes a miss back by restoring a checkpoint, and then computes the accepted tokens again.
LEAST_CHANCE_WITHOUT_REWIND = 0.6


def best_count(gains: Sequence[float], extras: Sequence[float], size: int, costs: Sequence[float]) -> tuple[int, float]:
    """How many drafted tokens to add to a batch of `size`, and the tokens for each unit of cost that it then yields.

    Each adds its chance of being accepted, in `gains`, and what it costs to make, in `extras`. Under load `size` is
    large, a token costs nearly as much as it could gain, and so the answer falls to zero by itself.
    """
    best, expected, extra = (0, size / costs[size]), float(size), 0.0
    for count, (gain, cost) in enumerate(zip(gains, extras, strict=True), 1):
        expected += gain
        extra += cost
        if (rate := expected / (costs[size + count] + extra)) > best[1]:
            best = count, rate
    return best


class Speculation:
    def __init__(self, drafters: Sequence[Drafter], *, is_recurrent: bool) -> None:
        self.n_params = sum(drafter.n_params for drafter in drafters)
        self._drafters = drafters
        self._is_recurrent = is_recurrent
        self._level = 1.0

    def draft(
        self, runs: Sequence[Run[Reply]], scheduler: Scheduler[Reply], prices: Prices, level: float
    ) -> None:
        """Fill in the runs' drafts. A batch of each size takes `level` times its entry in `prices`, in seconds."""
        self._level = level or 1.0
        size = rows = 0
        for run in runs:
            if run.position < run.job.prompt_length or not run.closes_gap:
                return
            size += run.count
            rows += run.rows
        room = min(LARGEST - size, scheduler.n_batch - size, scheduler.n_rows - rows)
        if room <= 0:
            return
        offers = [(run, offer) for run in runs if (offer := self._best_offer(run, size, room, prices))]
        if not offers:
            return
        # Chances fall along each draft, so the likeliest tokens overall are a prefix of each.
        ranked = sorted(
            (-chance, depth, index, extra)
            for index, (_, offer) in enumerate(offers)
            for depth, (chance, extra) in enumerate(zip(offer.chances, self._extras(offer), strict=True))
        )[:room]
        count, _ = best_count([-item[0] for item in ranked], [item[3] for item in ranked], size, prices.costs)
        if not (count and scheduler.pool.reserve(size + count)):
            return
        owners = [item[2] for item in ranked[:count]]
        for index, (run, offer) in enumerate(offers):
            if (share := owners.count(index)) and (not self._is_recurrent or scheduler.pool.checkpoint(run.slot)):
                draft = offer.tokens(share)
                run.draft = draft[: run.job.constraint.allowed(draft)] if run.job.constraint else draft

    def settle(self, run: Run[Reply]) -> None:
        if self._is_recurrent and run.draft:
            run.slot.checkpoints.pop(run.position, None)
        for drafter in self._drafters:
            drafter.settle(run.job)

    def forget(self, job: Reply) -> None:
        for drafter in self._drafters:
            drafter.forget(job)

    def _best_offer(self, run: Run[Reply], size: int, room: int, prices: Prices) -> Offer | None:
        job = run.job
        # The row after the last drafted token gives one token more.
        longest = min(LONGEST_DRAFT, room, job.limit - len(job.tokens) - 1)
        if longest <= 0 or job.ending or (self._is_recurrent and run.count > 1):
            return None
        offers = []
        for drafter in self._drafters:
            if offer := drafter.offer(job, longest, max(HOPELESS, prices.break_even[size])):
                offers.append(self._usable(offer, job))
        if len(offers) < 2:
            return offers[0] if offers else None
        return max(offers, key=lambda offer: best_count(offer.chances, self._extras(offer), size, prices.costs)[1])

    def _usable(self, offer: Offer, job: Reply) -> Offer:
        chances = offer.chances
        if job.constraint and not offer.seconds_a_token:
            chances = chances[: job.constraint.allowed(offer.tokens(len(chances)))]
        if self._is_recurrent:
            chances = list(takewhile(LEAST_CHANCE_WITHOUT_REWIND.__le__, chances))
        return offer._replace(chances=chances)

    def _extras(self, offer: Offer) -> list[float]:
        extras = [offer.seconds_a_token / self._level] * len(offer.chances)
        if extras:
            extras[0] += offer.seconds_to_start / self._level
        return extras
