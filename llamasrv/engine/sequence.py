"""One choice being generated: samples tokens from logits, and verifies draft tokens."""

from __future__ import annotations

import math
import time
from collections import abc
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from llamasrv.constraints.choices import ChoiceConstraint, Scorer
from llamasrv.engine.kv.media_spans import Span
from llamasrv.engine.output.deltas import DeltaBuilder
from llamasrv.engine.output.logprobs import Logprob, token_logprob
from llamasrv.engine.output.queue import Delta, Outcome, OutputQueue, Progress
from llamasrv.engine.request import Request
from llamasrv.engine.sched.schedulable import Schedulable, ScheduledChunk
from llamasrv.engine.stats import SequenceUsage
from llamasrv.errors import DecodeError
from llamasrv.native import Context, Vocab
from llamasrv.native.context import Floats
from llamasrv.native.sampling.parallel_sampler import NO_CHOICE
from llamasrv.native.sampling.sampler import MIN_TEMPERATURE, NO_CHOICE_MESSAGE, BatchSampler


@dataclass
class Lookahead:
    """The state of scoring choices. Meanwhile a sequence's tokens from `start` on are a branch, not output."""

    choices: ChoiceConstraint
    scorer: Scorer
    start: int
    logits: NDArray[np.float32]
    """The logits from which the token at `start` will be drawn."""


class Sequence(Schedulable):
    """The state of one choice. It is built on the caller's thread, and from then on only the engine's uses it."""

    def __init__(self, request: Request, vocab: Vocab, output_queue: OutputQueue, choice: int) -> None:
        prompt = request.prompt
        super().__init__(
            prompt.tokens,
            output_queue,
            spans=prompt.spans,
            adapter=request.adapter,
            scope=request.scope,
            is_seeded=request.seed is not None,
        )
        self.has_causal_tiles = prompt.has_causal_tiles
        self.reuse_prefix = request.reuse_prefix
        self.request = request
        self.constraint = request.constraint() if request.constraint else None
        self.max_length = self.prompt_length + request.max_tokens
        self.finish_reason: Literal["stop", "length"] | None = None
        """The finish reason, set once no more tokens will be sampled. Some may still await their logprobs."""
        self.forced: set[int] = set()
        """The indices of the tokens that the grammar forced."""
        self.flushed_at = -math.inf
        """When its reader was last woken."""
        self.error: Exception | None = None
        """What went wrong in its own part of this step. The step goes on for the others, and then ends it."""
        self.lookahead: Lookahead | None = None
        self.is_plain = bool(request.sampler.address) and not self.constraint and request.logprobs is None
        """Whether its sampler alone reads its logits, so that it can be sampled together with others."""
        self._vocab = vocab
        self._eog = vocab.eog
        self._choice = choice
        self._sampler: BatchSampler | None = None
        self._tile: tuple[Span, Future[Floats]] | None = None
        self._deltas = DeltaBuilder(request, vocab, choice)
        self._detokenized = self._counted = self.prompt_length
        if request.logprobs is not None:
            self.next_logprob = max(1, request.score_start) if request.score_prompt else self.prompt_length
            self.n_alternatives = request.logprobs
            if request.score_start:
                # The continuations of a prompt are short, so even a few common tokens are much of their work.
                self.min_awaited = 2
            elif request.score_prompt:
                self.prompt_scores = self._deltas.prompt_logprobs
                self.prompt_scores.append(Logprob(self.tokens[0], vocab.piece(self.tokens[0]), None))
        self._append_forced_tokens()
        self.report_usage()

    @property
    def is_greedy(self) -> bool:
        return self.request.sampler.is_argmax

    @property
    def first_logits_position(self) -> int:
        return self.lookahead.start if self.lookahead else super().first_logits_position

    def release(self) -> None:
        """Free what only a running sequence needs, since its request's other choices may take much longer."""
        if self._tile:
            self._tile[1].cancel()
        self._sampler = self._tile = None

    def report_usage(self) -> None:
        """Publish the counts and times so far to the reader."""
        stats = self.stats
        self.output_queue.usage[self._choice] = SequenceUsage(
            self.prompt_length,
            self.cached or 0,
            len(self.tokens) - self.prompt_length,
            stats.predicted,
            len(self.request.prediction) - stats.predicted,
            stats.passes,
            stats.drafted,
            stats.accepted,
            stats.arrived,
            stats.admitted,
            stats.first_token,
            stats.first_tokens,
            stats.last_token,
        )

    def report_progress(self, now: float) -> None:
        """Tell the reader how far its prompt has been computed, if it asked for that and the prompt is not done."""
        if self.request.reports_progress and self.stats.first_token is None:
            done, seconds = min(self.computed, self.prompt_length), now - (self.stats.admitted or now)
            progress = Progress(self.prompt_length, self.cached or 0, done, seconds)
            self.output_queue.post(Delta(self._choice, progress=progress))

    def tile_embeddings(self) -> Future[Floats]:
        """Return the embeddings of the tile that it is at. The first call for a tile starts to encode it."""
        span = self.spans.next_span(self.computed)
        assert span
        if not (self._tile and self._tile[0] == span):
            self._tile = span, self.request.prompt.feeds[span].encode()
        return self._tile[1]

    def release_tile(self) -> None:
        self._tile = None

    def advance(
        self, chunk: ScheduledChunk[Sequence], rows: range, context: Context, drawn: abc.Sequence[int] = ()
    ) -> int:
        """Sample from a chunk's logits and verify its draft. Returns how many draft tokens were accepted.

        `rows` are the batch indices of the logits. Every token is sampled by the request's own sampler, and a draft
        token is accepted if it equals that one. So a draft only decides how many of the rows are valid. `drawn`
        has a token for each row, if a `ParallelSampler` has already run the sampler on them.
        """
        tokens, known_end = self.tokens, chunk.position + chunk.count
        accepted = 0
        if lookahead := self.lookahead:
            for position, row in enumerate(rows, known_end - chunk.n_logits):
                lookahead.scorer.observe(position - lookahead.start, context.logits(row, copy=False))
            return accepted
        for position, row in enumerate(rows, known_end - chunk.n_logits):
            if position >= known_end:
                if position == len(tokens) or tokens[position] != chunk.draft[accepted]:
                    break
                accepted += 1
            if position + 1 < len(tokens):
                if self.next_logprob == position + 1:
                    self._add_logprob(context.logits(row, copy=False), tokens[position + 1])
            elif self.finish_reason:
                break
            elif not drawn:
                self._draw(context, row)
            elif drawn[accepted] == NO_CHOICE:
                raise DecodeError(NO_CHOICE_MESSAGE)
            else:
                self.append(drawn[accepted])
        return accepted

    def next_branch(self) -> None:
        """Replace the branch that was scored by the next one or, after the last, by the token that is then drawn."""
        lookahead = self.lookahead
        assert lookahead
        del self.tokens[lookahead.start :]
        if branch := lookahead.scorer.next_branch():
            self.tokens.extend(branch)
        else:
            self.lookahead = None
            self._draw_choice(lookahead)

    def prepare_mask(self) -> None:
        """Have the grammar compute the next token's mask now. Greedy sampling seldom needs one."""
        if self.constraint and not (self.is_greedy or self.finish_reason):
            start = time.thread_time()
            self.constraint.prepare()
            self.own_seconds += time.thread_time() - start

    def sampler(self) -> BatchSampler:
        """Return its own sampler, which is made on first use so that a queued sequence holds none."""
        if self._sampler is None:
            self._sampler = self.request.sampler.fresh(self.request.seed)
            self._sampler.accept_prompt(self.tokens)
        return self._sampler

    def append(self, token: int) -> None:
        """Add a sampled token, with any that the grammar forces after it, and check for the end."""
        self.tokens.append(token)
        if token in self._eog:
            self.finish_reason = "stop"
        elif self.constraint:
            self.constraint.accept(token)
            self._append_forced_tokens()
        elif len(self.tokens) >= self.max_length:
            self.finish_reason = "length"

    def detokenize(self) -> Delta | None:
        """Return the tokens that are ready, with their text, or None. The last delta has an outcome."""
        ready = self.next_logprob or len(self.tokens)
        if ready < self.prompt_length or self.lookahead:
            return None
        is_last = self.finish_reason is not None and ready == len(self.tokens)
        delta = self._deltas.feed(self.tokens[self._detokenized : ready], is_last=is_last)
        self._detokenized += len(delta.tokens)
        self._record_times()
        if is_last and self.finish_reason and not delta.outcome:
            choices = self.constraint.choices() if self.constraint else None
            delta.outcome = Outcome(self.finish_reason, None, choices.probabilities() if choices else None)
        return delta if delta.tokens or delta.prompt_logprobs or delta.outcome else None

    def count_new_tokens(self) -> int:
        """Return how many output tokens it has gained since the last call, detokenized or not."""
        if self.lookahead:
            return 0
        is_stopped = self._deltas.detokenizer.stopped_at is not None
        end = self._detokenized if is_stopped else self.next_logprob or len(self.tokens)
        new = max(0, end - self._counted)
        self._counted += new
        return new

    def _record_times(self) -> None:
        stats, detokenized = self.stats, self._detokenized - self.prompt_length
        if self.computed >= self.prompt_length or (stats.passes and not self.slot):
            stats.last_token = time.perf_counter()
            if stats.first_token is None:
                stats.first_token, stats.first_tokens = stats.last_token, detokenized

    def _draw(self, context: Context, row: int) -> None:
        """Sample one token and append it, with any that the grammar forces after it."""
        choices = self.constraint.choices() if self.constraint else None
        if choices and not choices.is_scored:
            logits, start = context.logits(row), len(self.tokens)
            lookahead = Lookahead(choices, choices.scorer(logits, self.max_length - start), start, logits)
            if lookahead.scorer.is_done:
                self._draw_choice(lookahead)
            else:
                self.lookahead, self.may_draft = lookahead, False
            return
        token = self._sample(context, row, needs_mask=bool(choices) or self.request.edits_logits)
        if self.next_logprob is not None:
            self._add_logprob(context.logits(row, copy=False), token)
        self.append(token)

    def _draw_choice(self, lookahead: Lookahead) -> None:
        """As `_draw`, for the first token of some choices that have been scored."""
        assert self.constraint
        sampler, masked = self.sampler(), lookahead.logits.copy()
        lookahead.choices.take_scores(lookahead.scorer, is_greedy=sampler.temperature <= MIN_TEMPERATURE)
        self.constraint.mask(masked, sampler.n_candidates)
        token = sampler.sample(masked)
        if self.next_logprob is not None:
            self._add_logprob(lookahead.logits, token)
        self.append(token)

    def _sample(self, context: Context, row: int, *, needs_mask: bool) -> int:
        sampler, constraint = self.sampler(), self.constraint
        if constraint is None:
            return sampler.sample_from(context, row)
        # Argmax has no state to undo, and testing one token is far cheaper than a mask.
        if sampler.is_argmax and not needs_mask:
            token = sampler.sample_from(context, row)
            if constraint.allowed([token]):
                return token
        logits = context.logits(row, copy=self.next_logprob is not None)
        constraint.mask(logits, sampler.n_candidates)
        return sampler.sample(logits)

    def _append_forced_tokens(self) -> None:
        """Append the tokens that the grammar forces (jump-forward decoding), and check for the end.

        They join the next batch, and need no forward pass of their own.
        """
        if constraint := self.constraint:
            forced = constraint.forced()[: self.max_length - len(self.tokens)]
            for token in forced:
                constraint.accept(token)
            if forced:
                if self._sampler:
                    self._sampler.accept(forced)
                self.forced.update(range(len(self.tokens), len(self.tokens) + len(forced)))
                self.tokens.extend(forced)
            if constraint.finished():
                self.finish_reason = "stop"
        if not self.finish_reason and len(self.tokens) >= self.max_length:
            self.finish_reason = "length"

    def _add_logprob(self, logits: NDArray[np.float32], token: int) -> None:
        assert self.next_logprob is not None
        entry = token_logprob(logits, token, self.request.logprobs or 0, self._vocab)
        pending = self._deltas.prompt_logprobs if self.next_logprob < self.prompt_length else self._deltas.logprobs
        pending.append(entry)
        self.next_logprob += 1
