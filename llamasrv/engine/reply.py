"""One choice being generated: rows of logits become tokens, and tokens become deltas."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from llamasrv.engine.constraint import Constraint
from llamasrv.engine.job import Job, Run
from llamasrv.engine.layout import TEXT, Layout, Span
from llamasrv.engine.logprobs import Logprob, score
from llamasrv.engine.mailbox import Delta, Mailbox, Outcome
from llamasrv.engine.records import Tally
from llamasrv.engine.text import TextStream
from llamasrv.native import Context, Sampler, Vocab
from llamasrv.native._adapter import Adapter
from llamasrv.native.sampling import SamplingOptions


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    layout: Layout = TEXT
    feeds: Mapping[Span, Callable[[Context, int, slice], None]] = field(default_factory=dict)
    """For each span, what appends a slice of its cells to a sequence, in a pass of their own."""


@dataclass(frozen=True)
class Request:
    """Validated, rendered, tokenized and compiled: nothing in it can be refused any more."""

    prompt: Prompt
    sampling: SamplingOptions
    max_tokens: int
    """Already cut to what the context has room for."""
    stop: Sequence[str] = ()
    logprobs: int | None = None
    """How many alternatives to report with each token's logprob; None reports nothing."""
    score_prompt: bool = False
    constraint: Callable[[], Constraint] | None = None
    visible: frozenset[int] = frozenset()
    """The control tokens that appear in the text."""
    prediction: Sequence[int] = ()
    scope: Hashable = None
    adapter: Adapter | None = None


class Reply(Job):
    """Built on the caller's thread, and from then on touched by the engine's alone."""

    def __init__(self, request: Request, vocab: Vocab, mailbox: Mailbox, choice: int) -> None:
        prompt, is_seeded = request.prompt, request.sampling.get("seed") is not None
        super().__init__(
            prompt.tokens, layout=prompt.layout, adapter=request.adapter, scope=request.scope, repeatable=is_seeded
        )
        self.request = request
        self.mailbox = mailbox
        self.tally = Tally()
        self.constraint = request.constraint() if request.constraint else None
        self.limit = self.prompt_length + request.max_tokens
        self.ending: Literal["stop", "length"] | None = None
        """Set once no more tokens will be drawn. Some may still be waiting for their logprobs."""
        self.forced: set[int] = set()
        """The indices of the tokens that the grammar forced."""
        self.posted_at = -math.inf
        self._vocab = vocab
        self._eog = vocab.eog
        self._choice = choice
        self._sampler = Sampler(vocab, **request.sampling)
        self._sampler.accept([token for token in prompt.tokens if token >= 0] if prompt.layout else prompt.tokens)
        self._text = TextStream(request.stop)
        self._spoken = self._counted = self.prompt_length
        self._scores: deque[Logprob] = deque()
        self._held_scores: deque[tuple[int, Logprob]] = deque()
        self._prompt_scores: list[Logprob] = []
        if request.logprobs is not None:
            self.scored = 1 if request.score_prompt else self.prompt_length
            if request.score_prompt:
                self._prompt_scores.append(Logprob(self.tokens[0], vocab.piece(self.tokens[0]), None))
        self._follow_grammar()

    @property
    def is_greedy(self) -> bool:
        return self._sampler._is_argmax

    def feed_image(self, run: Run[Reply], context: Context) -> None:
        span = self.layout.ahead(run.position)
        assert span
        first = run.position - span.start
        self.request.prompt.feeds[span](context, run.slot.seq, slice(first, first + run.count))

    def advance(self, run: Run[Reply], rows: range, context: Context) -> int:
        """Read the run's rows for as long as they follow the true tokens. Returns how many of the draft did.

        Every token is drawn by the sampler from its own row, so a draft changes the speed and never the choice.
        """
        tokens, known_end = self.tokens, run.position + run.count
        accepted = 0
        for position, row in enumerate(rows, known_end - run.rows):
            if position >= known_end:
                if position == len(tokens) or tokens[position] != run.draft[accepted]:
                    break
                accepted += 1
            if position + 1 == len(tokens):
                if not self.ending:
                    self._draw(context, row)
            elif self.scored == position + 1:
                self._score(context.logits(row, copy=False), tokens[position + 1])
        return accepted

    def speak(self) -> Delta | None:
        """The tokens that are ready, as text. The last delta has an outcome."""
        ready = self.scored or len(self.tokens)
        if ready < self.prompt_length:
            return None
        delta, text = Delta(self._choice, prompt_logprobs=self._prompt_scores), self._text
        self._prompt_scores = []
        for token in self.tokens[self._spoken : ready]:
            delta.tokens.append(token)
            if token not in self._eog:
                if self._scores:
                    self._held_scores.append((text.seen, self._scores.popleft()))
                delta.pieces.append(text.feed(self._vocab.piece(token, special=token in self.request.visible)))
                if text.stopped_at is not None:
                    break
        self._spoken += len(delta.tokens)
        is_over = self.ending is not None and ready == len(self.tokens)
        if is_over and text.stopped_at is None:
            delta.pieces.append(text.feed(b"", final=True))
        # A logprob leaves with its text, and never if that is part of a stop string.
        flush = is_over and text.stopped_at is None
        while self._held_scores and (flush or self._held_scores[0][0] < text.released):
            delta.logprobs.append(self._held_scores.popleft()[1])
        self._clock()
        if text.stopped_at is not None:
            delta.outcome = Outcome("stop", text.stopped_at)
        elif is_over and self.ending:
            delta.outcome = Outcome(self.ending, None)
        return delta if delta.tokens or delta.prompt_logprobs or delta.outcome else None

    def count_new(self) -> int:
        """The tokens that the reply has gained since this was last called, spoken yet or not."""
        out = self._spoken if self._text.stopped_at is not None else self.scored or len(self.tokens)
        new, self._counted = max(0, out - self._counted), max(out, self._counted)
        return new

    def _clock(self) -> None:
        tally, spoken = self.tally, self._spoken - self.prompt_length
        if self.computed >= self.prompt_length:
            tally.last_token = time.perf_counter()
            if tally.first_token is None:
                tally.first_token, tally.first_tokens = tally.last_token, spoken

    def _draw(self, context: Context, row: int) -> None:
        token = self._choose(context, row)
        if self.scored is not None:
            self._score(context.logits(row, copy=False), token)
        self.tokens.append(token)
        if token in self._eog:
            self.ending = "stop"
            return
        if self.constraint:
            self.constraint.accept(token)
        self._follow_grammar()

    def _choose(self, context: Context, row: int) -> int:
        sampler, constraint = self._sampler, self.constraint
        if constraint is None:
            return sampler._sample_from(context, row)
        # Argmax has no state to spoil, and testing one token is far cheaper than a mask.
        if sampler._is_argmax and constraint.allowed([token := sampler._sample_from(context, row)]):
            return token
        logits = context.logits(row, copy=self.scored is not None)
        constraint.mask(logits, 0 if sampler._biased.size else sampler._reach)
        return sampler.sample(logits)

    def _follow_grammar(self) -> None:
        """Take the tokens that the grammar forces. They join the next batch, and need no pass of their own."""
        if constraint := self.constraint:
            forced = constraint.forced()[: self.limit - len(self.tokens)]
            for token in forced:
                constraint.accept(token)
            if forced:
                self._sampler.accept(forced)
                self.forced.update(range(len(self.tokens), len(self.tokens) + len(forced)))
                self.tokens.extend(forced)
            if constraint.finished():
                self.ending = "stop"
        if not self.ending and len(self.tokens) >= self.limit:
            self.ending = "length"

    def _score(self, logits: NDArray[np.float32], token: int) -> None:
        assert self.scored is not None
        entry = score(logits, token, self.request.logprobs or 0, self._vocab)
        (self._prompt_scores if self.scored < self.prompt_length else self._scores).append(entry)
        self.scored += 1
