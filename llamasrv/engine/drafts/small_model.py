"""Drafts from a cheaper model: a smaller one, of any vocabulary, or the first layers of the same."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter

from llamasrv.engine.archive import common_prefix
from llamasrv.engine.drafts.drafter import Offer
from llamasrv.engine.drafts.odds import Odds
from llamasrv.engine.drafts.translation import Translation, same_tokens
from llamasrv.engine.reply import Reply
from llamasrv.errors import CacheFullError, ContextOverflowError
from llamasrv.native import Context, Slot, Vocab

PRIOR_CHANCE = 0.75
LONGEST = 15
# Catching up with a job pays off over the drafts that follow, so each is charged only a part of it.
DRAFTS_A_CATCH_UP = 16
# A token in a batch costs about this much of a token alone.
BATCHED_SHARE = 0.25


@dataclass
class _Seat:
    """A sequence of the draft context. It outlives its job, so that the next turn finds its prefix there."""

    slot: Slot
    translation: Translation | None = None
    scope: Hashable = None
    valid: int = 0
    """The leading tokens of `slot` that are known to equal the translation's."""
    guessed_at: int = 0
    guesses: list[int] = field(default_factory=list)


class ModelDrafter:
    def __init__(self, context: Context, target: Vocab) -> None:
        self.n_params = context.model.n_params
        self._context = context
        self._target = target
        self._by_text = not same_tokens(target, context.model.vocab)
        self._free = [_Seat(context.slot()) for _ in range(context.n_seq)]
        self._seats: dict[Reply, _Seat] = {}
        self._odds = Odds(prior_weight=8, memory=64)
        self._seconds = 0.0

    def offer(self, job: Reply, longest: int, least: float) -> Offer | None:
        seat = self._seats.get(job)
        # What this model's cache holds changes its logits slightly, and so its drafts and the job's batches.
        if job.repeatable or not (seat or self._free):
            return None
        if job.layout or len(job.tokens) + LONGEST >= self._context.n_ctx:
            return None
        chance = self._odds.chance(job.is_greedy, PRIOR_CHANCE)
        behind = len(job.tokens) - (seat.translation.read if seat and seat.translation else 0)
        return Offer(
            [chance**depth for depth in range(1, min(longest, LONGEST) + 1)],
            partial(self._draft, job),
            self._seconds or 1e-9,
            self._seconds * BATCHED_SHARE * behind / DRAFTS_A_CATCH_UP,
        )

    def settle(self, job: Reply) -> None:
        seat = self._seats.get(job)
        if not (seat and seat.guesses):
            self._odds.fade(job.is_greedy)
            return
        for token, guess in zip(job.tokens[seat.guessed_at :], seat.guesses, strict=False):
            self._odds.record(job.is_greedy, token == guess)
            if token != guess:
                break
        seat.guesses = []

    def forget(self, job: Reply) -> None:
        if seat := self._seats.pop(job, None):
            self._free.append(seat)

    def _draft(self, job: Reply, count: int) -> list[int]:
        seat = self._seats.get(job) or self._seat(job)
        if not (seat and seat.translation):
            return []
        try:
            guesses = self._generate(seat, seat.translation, job, count)
        except (CacheFullError, ContextOverflowError):
            for other in (*self._free, seat):
                other.slot.truncate(0)
                other.valid = 0
            return []
        seat.guessed_at, seat.guesses = len(job.tokens), seat.translation.back(guesses)[:count]
        return seat.guesses

    def _seat(self, job: Reply) -> _Seat | None:
        if not self._free:
            return None
        translation = Translation(self._target, self._context.model.vocab, by_text=self._by_text)
        translation.follow(job.tokens)

        def reusable(seat: _Seat) -> int:
            known = seat.translation if seat.scope == job.scope else None
            return common_prefix(known.tokens, translation.tokens, seat.valid) if known else 0

        seat = self._seats[job] = max(self._free, key=reusable)
        self._free = [other for other in self._free if other is not seat]
        seat.valid, seat.translation, seat.scope, seat.guesses = reusable(seat), translation, job.scope, []
        return seat

    def _generate(self, seat: _Seat, translation: Translation, job: Reply, count: int) -> list[int]:
        slot, valid = seat.slot, min(seat.valid, translation.follow(job.tokens))
        tokens = translation.tokens
        if not tokens:
            return []
        while valid < min(len(slot), len(tokens)) and slot._tokens[valid] == tokens[valid]:
            valid += 1
        slot.truncate(min(valid, len(tokens) - 1))
        seat.valid = len(tokens)
        guesses, pending = [], tokens[len(slot) :].tolist()
        for _ in range(count):
            start = perf_counter()
            guesses.append(int(slot.eval(pending, copy=False).argmax()))
            seconds = (perf_counter() - start) / (1 + BATCHED_SHARE * (len(pending) - 1))
            self._seconds += (seconds - self._seconds) * (0.2 if self._seconds else 1)
            pending = guesses[-1:]
        return guesses
