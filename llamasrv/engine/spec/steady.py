"""Speculative decoding for a model that is wholly on GPUs, where a wider pass is cheap and a change of shape is not.

Every sequence's chunk is brought to one width, with padding where there is nothing to propose. At a width of 1 the
free proposers still run, but during the pass, only to show what a wider batch would gain.
"""

from __future__ import annotations

from collections import abc
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple

from llamasrv.engine.kv.cache import KVCache
from llamasrv.engine.sched.scheduler import Scheduler
from llamasrv.engine.sequence import Sequence
from llamasrv.engine.spec.controller import MIN_ACCEPT_PROB, SpeculationController
from llamasrv.engine.spec.cost_model import MAX_BATCH, CostModel
from llamasrv.engine.spec.plan import NO_DRAFT
from llamasrv.engine.spec.proposers.base import Chunk, Proposal, Proposer
from llamasrv.engine.spec.proposers.model import ModelProposer
from llamasrv.engine.spec.width import WIDTHS, Cost, Mode, WidthChooser, passes_needed

Model = ModelProposer[Any]

# The width is judged on this many of a batch's sequences, so that judging fits into the pass.
MAX_WATCHED = 4
# Learning from logits cannot overlap a pass. At a width of 1 it gets this share of the time.
LEARNING_SHARE = 0.005
# The host's time for each sequence in a step without drafts and with them, until it has been measured.
PRIOR_HOST_SECONDS = 1e-4, 3e-4
HOST_LEARNING_RATE = 0.05
# The same for seeded sequences, which must not depend on timings. These are in passes of one token.
SEEDED_HOST_COSTS = 0.05, 0.2


class _Watch(NamedTuple):
    """What the free proposers expected to follow a sequence's first `length` tokens."""

    sequence: Sequence
    length: int
    expected: list[int]


class _Batch(NamedTuple):
    """The decoding part of one step."""

    chunks: list[Chunk]
    mode: Mode[Model]
    max_width: int
    watches: list[_Watch]
    accept_probs: dict[Model, float]
    kv_cache: KVCache
    costs: CostModel
    is_seeded: bool


class SteadyController(SpeculationController):
    """Holds one width over many steps. `n_positions` is how far padding may reach past the end of a reply."""

    def __init__(self, proposers: abc.Sequence[Proposer], n_positions: int) -> None:
        super().__init__(proposers)
        self._n_positions = n_positions
        self._chooser = self._unseeded_chooser = WidthChooser[Model]()
        self._host_seconds = list(PRIOR_HOST_SECONDS)
        self._batch: _Batch | None = None
        self._previous: _Batch | None = None
        self._runs: dict[Sequence, int] = {}
        """For each watched sequence, how many tokens in a row were predicted."""
        self._next_lesson = 0.0

    def draft(self, chunks: abc.Sequence[Chunk], scheduler: Scheduler[Sequence], costs: CostModel) -> None:
        self._keep_up()
        self._previous, self._batch = self._batch, None
        decoding = [chunk for chunk in chunks if chunk.is_decoding and chunk.sequence.may_draft]
        if not decoding:
            if all(sequence.computed < sequence.prompt_length for sequence in scheduler.running):
                self._restart(is_seeded=scheduler.are_all_seeded)
            return
        kv_cache = scheduler.kv_cache
        # Restoring a checkpoint after every padded pass would cost far more than any draft gains.
        max_width = 1 if kv_cache.drafts_need_checkpoints else min(MAX_BATCH, scheduler.n_batch) // len(decoding)
        max_width = min(max_width, kv_cache.max_rollback + 1 if kv_cache.max_rollback else WIDTHS[-1])
        if max_width < 2:
            return
        width, model = self._chooser.mode
        if width > 1:
            width = _fitted(min(width, max_width), chunks, decoding, scheduler)
        mode = Mode(width, model if width > 1 and model in self.models else None)
        probs = {model: fmean(map(model.accept_prob, decoding[:MAX_WATCHED])) for model in self.models}
        self._batch = batch = _Batch(decoding, mode, max_width, [], probs, kv_cache, costs, scheduler.are_all_seeded)
        if width > 1:
            self._fill(batch, sum(chunk.count for chunk in chunks))

    def during_pass(self, chunks: abc.Sequence[Chunk]) -> None:
        super().during_pass(chunks)
        if self._previous:
            self._judge(self._previous)
        if (batch := self._batch) and batch.mode.width == 1:
            for chunk in batch.chunks[:MAX_WATCHED]:
                self._watch(batch, chunk.sequence, 1)

    def record_host_time(self, seconds: float) -> None:
        if (batch := self._batch) and not batch.mode.model:
            has_drafts, each = batch.mode.width > 1, seconds / len(batch.chunks)
            known = self._host_seconds[has_drafts]
            # The timing is clipped, as a step that was interrupted says little.
            self._host_seconds[has_drafts] += HOST_LEARNING_RATE * (min(each, 3 * known) - known)

    def _learn(self, chunks: abc.Sequence[Chunk]) -> None:
        start = perf_counter()
        if start >= self._next_lesson or (self._batch and self._batch.mode.width > 1):
            super()._learn(chunks)
            self._next_lesson = start + (perf_counter() - start) / LEARNING_SHARE

    def _restart(self, *, is_seeded: bool) -> None:
        self._unseeded_chooser.restart()
        self._chooser = WidthChooser() if is_seeded else self._unseeded_chooser
        self._previous, self._runs = None, {}

    def _watch(self, batch: _Batch, sequence: Sequence, max_tokens: int) -> Proposal:
        """Return a sequence's best free proposal, and note it for `_judge`."""
        if sequence.finish_reason or sequence.error or max_tokens < 1:
            return NO_DRAFT
        best = _likeliest(self._free_proposals(sequence, max_tokens, MIN_ACCEPT_PROB, batch.kv_cache))
        batch.watches.append(_Watch(sequence, len(sequence.tokens), best.tokens))
        return best

    def _fill(self, batch: _Batch, n_tokens: int) -> None:
        """Bring each chunk to the batch's width, if the KV cache has room for that beside the batch's `n_tokens`."""
        (width, model), chunks = batch.mode, batch.chunks
        lengths = [self._draft_length(chunk, width) for chunk in chunks]
        # The token after a draft is proposed too, as it shows whether a wider batch would have gained more.
        drafts = [self._watch(batch, chunk.sequence, n + 1) for chunk, n in zip(chunks, lengths, strict=True)]
        if not batch.kv_cache.reserve(n_tokens + sum(lengths)):
            return
        if model:
            wanted = [(c, n) for c, n in zip(chunks, lengths, strict=True) if n and model.accept_prob(c)]
            unit_seconds = batch.costs.unit_seconds or 1
            proposed = self._model_proposals(model, wanted, width - 1, MIN_ACCEPT_PROB, unit_seconds, batch.kv_cache)
            drafts = [_likeliest([d, proposed.get(c.sequence, NO_DRAFT)]) for c, d in zip(chunks, drafts, strict=True)]
        for chunk, draft, length in zip(chunks, drafts, lengths, strict=True):
            chunk.draft = draft.padded(length).tokens
            # The number of logits is part of the shape, so tokens that a grammar forced get them too.
            if chunk.sequence.constraint and chunk.count <= width:
                chunk.n_logits = chunk.count

    def _draft_length(self, chunk: Chunk, width: int) -> int:
        """Return the tokens that bring a chunk to `width`, or 0 if they would pass the model's last position."""
        end = chunk.position + width
        return max(0, width - chunk.count) if end <= max(self._n_positions, chunk.sequence.max_length - 1) else 0

    def _judge(self, batch: _Batch) -> None:
        """Tell the chooser what the tokens of a finished step would have cost in each mode."""
        if not (watches := batch.watches[:MAX_WATCHED]):
            return
        outcomes = [(self._runs.get(watch.sequence, 0), _hits(watch)) for watch in watches]
        self._runs = {
            watch.sequence: run + len(hits) if all(hits) else hits[::-1].index(False)
            for watch, (run, hits) in zip(watches, outcomes, strict=True)
        }
        n, unit = len(batch.chunks), batch.costs.unit_seconds or 1
        table = batch.costs.table(batch.chunks, is_seeded=batch.is_seeded)
        host = SEEDED_HOST_COSTS if batch.is_seeded else [seconds / unit for seconds in self._host_seconds]

        def step_cost(width: int, model: Model | None) -> float:
            drafting = model.cost(n, width - 1) + sum(map(model.catch_up_cost, batch.chunks)) if model else 0
            return table.costs[n * width] + n * host[width > 1] + drafting

        costs, n_tokens = {}, fmean(len(hits) for _, hits in outcomes)
        for nominal in WIDTHS:
            width = min(nominal, batch.max_width)
            passes = fmean(passes_needed(width, run, hits) for run, hits in outcomes)
            costs[Mode[Model](nominal)] = Cost(passes, step_cost(width, None))
            for model, prob in batch.accept_probs.items():
                if 1 < width <= model.max_tokens + 1:
                    tokens_per_pass = sum(prob**depth for depth in range(width))
                    costs[Mode(nominal, model)] = Cost(n_tokens / tokens_per_pass, step_cost(width, model))
        # At a width of 1, forced tokens need no pass of their own, but they change the shape of the next.
        forced = [sum(map(w.sequence.forced.__contains__, range(w.length, len(w.sequence.tokens)))) for w in watches]
        passes, each = costs[Mode(1)]
        costs[Mode(1)] = Cost(passes - fmean(forced) + any(forced) * table.change / each, each)
        self._chooser.update(costs, step_cost(*batch.mode), table.change)


def _fitted(width: int, chunks: abc.Sequence[Chunk], decoding: list[Chunk], scheduler: Scheduler[Sequence]) -> int:
    """Return as much of `width` as the batch's other chunks leave for `decoding`."""
    # Each decoding chunk is counted with one token and one row of logits, which are part of its width.
    tokens = scheduler.n_batch - sum(chunk.count for chunk in chunks) + len(decoding)
    outputs = scheduler.n_outputs - sum(chunk.n_logits for chunk in chunks) + len(decoding)
    width = max(1, min(width, min(tokens, outputs) // len(decoding)))
    # Recurrent memory loses its snapshots if several larger chunks follow: see `SequenceMemory.roll_back`.
    return 1 if scheduler.kv_cache.max_rollback and sum(chunk.count > width for chunk in chunks) > 1 else width


def _likeliest(proposals: list[Proposal]) -> Proposal:
    return max(proposals, key=lambda proposal: sum(proposal.accept_probs), default=NO_DRAFT)


def _hits(watch: _Watch) -> list[bool]:
    """Return, for each token that a watched sequence has gained, whether it was expected or forced."""
    sequence, start, expected = watch
    return [
        at in sequence.forced or expected[at - start : at - start + 1] == [sequence.tokens[at]]
        for at in range(start, len(sequence.tokens))
    ]
