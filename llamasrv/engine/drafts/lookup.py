"""Drafts for free: find where the last few tokens occurred before, and guess that the same will follow.

A guess costs nothing to check, since the true token comes a step later whether or not it was drafted. So the
odds of each kind of guess are learned all the time, even while no draft is worth running.
"""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from llamasrv.engine.drafts.corpus import LONGEST_MATCH, Corpus
from llamasrv.engine.drafts.drafter import Offer
from llamasrv.engine.drafts.odds import Odds
from llamasrv.engine.reply import Reply

# These bound the memory: about 1.3 MB for each running job, and 3 MB for each scope's history.
PROMPT_TOKENS = 2**15
HISTORY_TOKENS = 2**17
HISTORY_SCOPES = 16

# A token that does not pay by itself may still fill a tile of the batch, but not below this share of what pays.
FILLER = 0.2
LONGEST_REST = 4
# Kinds of guess by the length of their match: each bucket's least length, and its chance before any evidence.
# They are the rates seen in greedy edits and summaries.
BUCKETS = {1: 0.35, 2: 0.55, 3: 0.72, 4: 0.82, 6: 0.9, 10: 0.94, 18: 0.97}
BUCKET_OF = [max((least for least in BUCKETS if least <= length), default=1) for length in range(LONGEST_MATCH + 1)]


class Kind(NamedTuple):
    bucket: int
    is_contested: bool
    """Whether other occurrences went on differently."""
    is_from_history: bool
    was_forced: bool
    """Keys and punctuation make long matches, which say nothing of the values between them."""
    style: tuple[bool, bool]
    """Whether the job is greedy, and whether it has a grammar."""

    @property
    def prior(self) -> float:
        is_greedy, has_grammar = self.style
        if has_grammar and self.is_from_history:
            return 0.97 if self.was_forced else min(0.5, BUCKETS[self.bucket])
        chance = BUCKETS[self.bucket]
        odds = chance / (1 - chance) * (0.25 if self.is_contested else 1) * (1 if is_greedy else 0.4)
        return odds / (1 + odds)


def _style(job: Reply) -> tuple[bool, bool]:
    return job.is_greedy, job.constraint is not None


class Place(NamedTuple):
    length: int
    is_own: bool
    position: int
    tokens: array[int]
    forced: bytearray


@dataclass
class _Following:
    corpus: Corpus
    known: int
    """How many of the job's tokens have been looked at."""
    rests_until: int = 0
    odds: Odds = field(default_factory=lambda: Odds(prior_weight=32, memory=64))
    guesses: list[tuple[int, Kind]] = field(default_factory=list)


def _corpus_of(tokens: array[int]) -> Corpus:
    corpus = Corpus(table_bits=max(12, len(tokens).bit_length()))
    corpus.extend(tokens)
    return corpus


class _Lookup:
    n_params = 0

    def __init__(self, endings: frozenset[int]) -> None:
        self._endings = endings
        self._jobs: dict[Reply, _Following] = {}
        # Heavy priors: near certainty, one miss or one lucky run must not halve or double the drafts' length.
        self._odds = Odds(prior_weight=48, memory=512)

    def _offer(self, job: Reply, state: _Following, places: list[Place], longest: int, least: float) -> Offer | None:
        chances, chance, state.guesses = [], 1.0, []
        for token, kind in self._walk(places, _style(job)):
            chance *= self._chance(job, state, kind)
            state.guesses.append((token, kind))
            chances.append(chance)
            if chances[0] < least:
                return None
            if chance < least * FILLER or len(chances) >= longest:
                break
        tokens = [token for token, _ in state.guesses]
        return Offer(chances, lambda count: tokens[:count]) if tokens else None

    def _chance(self, job: Reply, state: _Following, kind: Kind) -> float:
        prior = kind.prior
        return state.odds.chance(kind, prior if job.repeatable else self._odds.chance(kind, prior))

    def _walk(self, places: list[Place], style: tuple[bool, bool]) -> Iterator[tuple[int, Kind]]:
        """Follow the places for as long as any goes on. Where they disagree, longer matches outvote shorter ones."""
        places.sort(key=lambda place: place[:3], reverse=True)
        depth = 0
        while places := [place for place in places if place.position + depth < len(place.tokens)]:
            votes: dict[int, int] = {}
            for length, _, position, tokens, _ in places:
                votes[tokens[position + depth]] = votes.get(tokens[position + depth], 0) + (length + depth) ** 3
            token = max(votes, key=votes.__getitem__)
            if token in self._endings or token < 0:  # Those below zero stand for an image.
                return
            if len(votes) > 1:
                places = [place for place in places if place.tokens[place.position + depth] == token]
            best, is_contested = places[0], votes[token] < 0.8 * sum(votes.values())
            bucket = BUCKET_OF[min(best.length + depth, LONGEST_MATCH)]
            yield token, Kind(bucket, is_contested, not best.is_own, bool(best.forced[best.position + depth]), style)
            depth += 1

    def _learn(self, job: Reply, state: _Following) -> None:
        for token, (guess, kind) in zip(job.tokens[state.known :], state.guesses, strict=False):
            state.odds.record(kind, token == guess)
            self._odds.record(kind, token == guess)
            if token != guess:
                break
        state.known, state.guesses = len(job.tokens), []


def _places(corpus: Corpus, job: Reply, *, is_own: bool) -> list[Place]:
    found = corpus.matches(job.tokens[-LONGEST_MATCH:])
    return [Place(length, is_own, position, corpus.tokens, corpus.forced) for length, position in found]


class LookupDrafter(_Lookup):
    """Looks in the job's prompt, in its reply so far, and in the earlier replies of its scope."""

    def __init__(self, endings: frozenset[int]) -> None:
        super().__init__(endings)
        self._histories: OrderedDict[Hashable, Corpus] = OrderedDict()

    def offer(self, job: Reply, longest: int, least: float) -> Offer | None:
        state = self._jobs.get(job)
        if state is None:
            state = self._jobs[job] = _Following(_corpus_of(job.tokens[-PROMPT_TOKENS:]), len(job.tokens))
        elif len(job.tokens) < state.rests_until:
            return None
        state.corpus.extend(job.tokens[state.known :])
        self._learn(job, state)
        places = _places(state.corpus, job, is_own=True)
        if not job.repeatable and (history := self._histories.get(job.scope)):
            places += _places(history, job, is_own=False)
        offer = self._offer(job, state, places, longest, least)
        if offer is None and job.constraint is None:
            # A match grows by one with each token, so there is no need to look again until it could be long enough.
            matched = places[0].length if places else 0
            state.rests_until = len(job.tokens) + min(LONGEST_REST, self._shortest_useful(job, state, least) - matched)
        return offer

    def _shortest_useful(self, job: Reply, state: _Following, least: float) -> int:
        for bucket in BUCKETS:
            for is_from_history in (False, True):
                if self._chance(job, state, Kind(bucket, False, is_from_history, False, _style(job))) >= least:
                    return bucket
        return LONGEST_MATCH

    def settle(self, job: Reply) -> None:
        """Left to the next offer, so that a step which makes none does no work here."""

    def forget(self, job: Reply) -> None:
        if self._jobs.pop(job, None) is None:
            return
        # With the end of the prompt, so that the start of the next reply has something to match.
        start = max(0, job.prompt_length - 2, len(job.tokens) - HISTORY_TOKENS // 2)
        history = self._histories.pop(job.scope, None) or Corpus(table_bits=16)
        if len(history.tokens) + len(job.tokens) - start > HISTORY_TOKENS:
            full, history = history, Corpus(table_bits=16)
            history.extend(full.tokens[-HISTORY_TOKENS // 2 :], bytes(full.forced[-HISTORY_TOKENS // 2 :]))
        history.extend(job.tokens[start:], bytes(map(job.forced.__contains__, range(start, len(job.tokens)))))
        self._histories[job.scope] = history
        if len(self._histories) > HISTORY_SCOPES:
            self._histories.popitem(last=False)


class PredictionDrafter(_Lookup):
    """Looks in the text that the caller expects, and counts how much of it the reply follows."""

    def offer(self, job: Reply, longest: int, least: float) -> Offer | None:
        state = self._state(job)
        return self._offer(job, state, _places(state.corpus, job, is_own=True), longest, least) if state else None

    def settle(self, job: Reply) -> None:
        if state := self._state(job):
            foreseen = sum(self._foresaw(state.corpus, job, index) for index in range(state.known, len(job.tokens)))
            job.tally.predicted = min(len(job.request.prediction), job.tally.predicted + foreseen)
            self._learn(job, state)

    def forget(self, job: Reply) -> None:
        self._jobs.pop(job, None)

    def _foresaw(self, corpus: Corpus, job: Reply, index: int) -> bool:
        """Whatever was drafted, so that the count in `usage` does not depend on the load."""
        found = corpus.matches(job.tokens[max(0, index - LONGEST_MATCH) : index])
        return bool(found) and corpus.tokens[max(found)[1]] == job.tokens[index]

    def _state(self, job: Reply) -> _Following | None:
        if job.request.prediction and job not in self._jobs:
            # After the end of the prompt, so that the reply's first token is guessed as the others are.
            opening = job.tokens[max(0, job.prompt_length - LONGEST_MATCH) : job.prompt_length]
            self._jobs[job] = _Following(_corpus_of(opening + array("i", job.request.prediction)), job.prompt_length)
        return self._jobs.get(job)
