"""Chooses each step's drafts: those, if any, that give the most expected tokens a second."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from llamasrv.engine.costs import LARGEST, Prices
from llamasrv.engine.drafts.drafter import Drafter, Offer
from llamasrv.engine.drafts.lengths import best_alone, best_together
from llamasrv.engine.job import Run
from llamasrv.engine.reply import Reply
from llamasrv.engine.scheduler import Scheduler

Chosen = list[tuple[Run[Reply], Offer, int]]

LONGEST_DRAFT = 31
HOPELESS = 0.05
# Recurrent memory takes a miss back by restoring a checkpoint, and then computes the accepted tokens again.
LEAST_CHANCE_WITHOUT_REWIND = 0.6


class Speculation:
    def __init__(self, drafters: Sequence[Drafter], *, is_recurrent: bool) -> None:
        self.n_params = sum(drafter.n_params for drafter in drafters)
        self._drafters = drafters
        self._is_recurrent = is_recurrent
        self._level = 1.0

    def draft(self, runs: Sequence[Run[Reply]], scheduler: Scheduler[Reply], prices: Prices, level: float) -> None:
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
        choose = self._choose_alone if len(runs) == 1 else self._choose_together
        chosen = choose(runs, size, room, prices)
        if not (chosen and scheduler.pool.reserve(size + sum(count for _, _, count in chosen))):
            return
        for run, offer, count in chosen:
            if not self._is_recurrent or scheduler.pool.checkpoint(run.slot):
                draft = offer.tokens(count)
                run.draft = draft[: run.job.constraint.allowed(draft)] if run.job.constraint else draft

    def settle(self, run: Run[Reply]) -> None:
        if self._is_recurrent and run.draft:
            run.slot.checkpoints.pop(run.position, None)
        for drafter in self._drafters:
            drafter.settle(run.job)

    def forget(self, job: Reply) -> None:
        for drafter in self._drafters:
            drafter.forget(job)

    def _choose_alone(self, runs: Sequence[Run[Reply]], size: int, room: int, prices: Prices) -> Chosen:
        chosen, best_rate = Chosen(), 0.0
        for offer in self._offers(runs[0], room, prices.break_even_alone[size]):
            extras = self._extras(offer)
            count = best_alone(offer.chances, extras, size, prices.costs)
            rate = (size + sum(offer.chances[:count])) / (prices.costs[size + count] + sum(extras[:count]))
            if count and rate > best_rate:
                chosen, best_rate = [(runs[0], offer, count)], rate
        return chosen

    def _choose_together(self, runs: Sequence[Run[Reply]], size: int, room: int, prices: Prices) -> Chosen:
        def rate(offer: Offer) -> float:
            return best_together(offer.chances, self._extras(offer), size, prices.costs)[1]

        offered = [(run, self._offers(run, room, prices.break_even[size])) for run in runs]
        best = [(run, max(offers, key=rate) if offers[1:] else offers[0]) for run, offers in offered if offers]
        # Chances fall along each draft, so the likeliest tokens overall are a prefix of each.
        ranked = sorted(
            (-chance, depth, index, extra)
            for index, (_, offer) in enumerate(best)
            for depth, (chance, extra) in enumerate(zip(offer.chances, self._extras(offer), strict=True))
        )[:room]
        count, _ = best_together([-item[0] for item in ranked], [item[3] for item in ranked], size, prices.costs)
        return [(*best[index], share) for index, share in Counter(item[2] for item in ranked[:count]).items()]

    def _offers(self, run: Run[Reply], room: int, least: float) -> list[Offer]:
        job, offers = run.job, []
        # The row after the last drafted token gives one token more.
        longest = min(LONGEST_DRAFT, room, job.limit - len(job.tokens) - 1)
        if longest > 0 and not job.ending and not (self._is_recurrent and run.count > 1):
            for drafter in self._drafters:
                if offer := drafter.offer(job, longest, max(HOPELESS, least)):
                    offers.append(self._usable(offer, job))
        return offers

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
