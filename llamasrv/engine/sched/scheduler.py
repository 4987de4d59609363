"""The scheduler: admission, the token budget of each step (chunked prefill), and preemption.

It only does accounting, so it needs no weights.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable
from itertools import islice
from typing import Generic

from llamasrv.engine.kv.boundaries import GENERATION_PROMPT_TOKENS
from llamasrv.engine.kv.cache import KVCache, Match
from llamasrv.engine.kv.disk_tier import DiskTier
from llamasrv.engine.kv.slot import CacheSlot
from llamasrv.engine.sched.batch_groups import BatchGroups
from llamasrv.engine.sched.checkpoint_planner import CheckpointPlanner
from llamasrv.engine.sched.prompt_scores import PromptScores
from llamasrv.engine.sched.schedulable import S, ScheduledChunk

# Admission looks this far down the queue for cached prompts, and no sequence is overtaken more often than this.
LOOKAHEAD = 8
# Cells left free for each running sequence, so that an admission is not undone by a preemption at the next step.
HEADROOM = 16
# A seeded sequence computes its prompt in chunks of this size, and reuses whole chunks only.
SEEDED_CHUNK = 256


class Scheduler(Generic[S]):
    """Keeps the waiting and running sequences. A step calls `admit`, `plan`, and after the forward pass `commit`."""

    def __init__(self, kv_cache: KVCache, n_batch: int, n_outputs: int, control_tokens: Iterable[int] = ()) -> None:
        """`control_tokens` mark message boundaries, for memory that needs checkpoints."""
        self.kv_cache = kv_cache
        self.n_batch = n_batch
        self.n_outputs = n_outputs
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # The oldest comes first.
        self.preemptions = 0
        self.are_all_seeded = True
        """Whether every running sequence is seeded, so that neither clocks nor earlier traffic may decide this step."""
        self.is_invariant = False
        """Whether a lone sequence's logits are the same however its tokens are batched."""
        self.disk: DiskTier | None = None
        self._scores = PromptScores()
        self._chunk_size = min(SEEDED_CHUNK, n_batch)
        self._planner = None if kv_cache.kind.can_roll_back_anywhere else CheckpointPlanner(kv_cache, control_tokens)
        self._alone: S | None = None
        """A seeded sequence that has had the KV cache to itself since its admission."""
        self._may_admit = False
        """False while nothing has happened that could let a waiting sequence in."""
        self._groups: BatchGroups | None = None
        """None unless a running sequence has an adapter or images, so that plain batches skip the grouping."""

    @property
    def has_batch_groups(self) -> bool:
        """Whether some running sequence has an adapter or images."""
        return self._groups is not None

    def add(self, sequence: S) -> None:
        sequence.is_repeatable = sequence.is_seeded and not self.running
        self.waiting.append(sequence)
        self._may_admit = True

    def remove(self, sequence: S) -> None:
        """Forget a sequence that finished, failed or was cancelled. What it computed stays in the prefix cache."""
        if sequence.slot:
            self.running.remove(sequence)
            self._scores.release(sequence, sequence.slot.exact * (sequence is self._alone and not sequence.is_seeded))
            self.kv_cache.release(sequence.slot)
            sequence.slot = None
            self.are_all_seeded = all(other.is_seeded for other in self.running)
            if not any(other.adapter or other.spans for other in self.running):
                self._groups = None
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        if sequence is self._alone:
            self._alone = None
        self._may_admit = True

    def admit(self) -> list[S]:
        """Start the waiting sequences that fit, those with the longest cached prefix first, and return them."""
        admitted: list[S] = []
        if not self._may_admit:
            return admitted
        self._may_admit = False
        while self.waiting and len(self.running) < len(self.kv_cache.slots):
            before = len(admitted)
            for sequence in self._admission_order():
                if len(self.running) == len(self.kv_cache.slots) or self._is_overtaking_too_often(sequence):
                    break
                if self._scores.reuse(sequence, may_use_exact=self._is_free_of_batches(sequence)):
                    self._may_admit = True
                    continue
                match = self._match(sequence)
                # Wait for a prefix that a running sequence is about to compute, so as not to compute it twice.
                is_still_waiting = match.length < sequence.awaited_prefix <= match.pending
                if match.pending_slot and (is_still_waiting or match.pending >= match.length + sequence.min_awaited):
                    sequence.awaited_prefix = match.pending
                    if self._planner:
                        match.pending_slot.checkpoint_positions.add(match.pending)
                    self._may_admit = True
                elif self._fits(sequence, match):
                    self._admit_one(sequence, match)
                    admitted.append(sequence)
                else:
                    return admitted
            if len(admitted) == before:
                break
        return admitted

    def plan(self, budget: int, paused: Collection[S] = ()) -> list[ScheduledChunk[S]]:
        """Return the chunks of the next batch, of at most `budget` tokens. Evict or preempt until they fit.

        The sequences in `paused` get none.
        """
        while True:
            sequences = [sequence for sequence in self.running if sequence not in paused] if paused else self.running
            if not sequences:
                return []
            if self._groups:
                sequences = self._groups.select(sequences)
            if self._groups and sequences[0].is_at_image:
                chunks, size = self._image_chunk(sequences[0], budget)
            else:
                n_tokens = self._chunk_size if self.are_all_seeded else min(budget, self.n_batch)
                chunks, size = self._split_budget(sequences, n_tokens)
            if self.kv_cache.reserve(size):
                return chunks
            self._preempt_newest()

    def commit(self, chunk: ScheduledChunk[S]) -> None:
        """Record that a chunk, with its draft tokens, is now in the KV cache."""
        slot = chunk.slot
        self.kv_cache.grow(slot, chunk.count + len(chunk.draft))
        if chunk.sequence is self._alone and chunk.position == slot.exact:
            is_plain = not (chunk.draft or chunk.is_image) and chunk.n_logits <= 1
            if not chunk.sequence.is_seeded:
                slot.exact = slot.length
            elif is_plain and chunk.count == self._chunk_size and slot.length <= self._exact_limit(chunk.sequence):
                self.kv_cache.mark_exact(slot)
        if slot.length in slot.checkpoint_positions:
            slot.checkpoint_positions.remove(slot.length)
            self.kv_cache.checkpoint(slot)
        elif slot.checkpoint_positions and self._planner and not chunk.is_image and chunk.sequence is not self._alone:
            self._planner.after_chunk(slot)

    def preempt(self) -> bool:
        """Evict a prefix or preempt a sequence, and return whether there was any.

        This is for when llama.cpp finds no free cells though the accounting shows some, as with a sliding window.
        """
        if self.kv_cache.evict_oldest():
            return True
        if len(self.running) < 2:
            return False
        self._preempt_newest()
        self.kv_cache.evict_oldest()
        return True

    def _admission_order(self) -> list[S]:
        sequences = list(islice(self.waiting, LOOKAHEAD))
        if sequences[0].is_seeded and not self.running:
            return sequences[:1]
        if len(sequences) > 1 and not sequences[0].is_seeded and sequences[0].times_overtaken < LOOKAHEAD:
            sequences.sort(key=self._cached_length, reverse=True)
        return sequences

    def _cached_length(self, sequence: S) -> int:
        limit = sequence.max_cached_length
        return self.kv_cache.match(sequence.tokens, sequence.spans, limit, sequence.scope).length

    def _is_overtaking_too_often(self, sequence: S) -> bool:
        return sequence is not self.waiting[0] and self.waiting[0].times_overtaken >= LOOKAHEAD

    def _runs_alone(self, sequence: S) -> bool:
        """Return whether a sequence gets an empty KV cache, which a seeded one needs in order to repeat exactly."""
        return sequence.is_seeded and not self.running and self.kv_cache.can_empty_for(sequence.scope)

    def _is_free_of_batches(self, sequence: S) -> bool:
        """Return whether a seeded sequence would repeat exactly in any batches, so that it needs no fixed ones."""
        is_plain = not (sequence.adapter or sequence.spans)
        return self.is_invariant and is_plain and len(self.waiting) == 1 and self._runs_alone(sequence)

    def _match(self, sequence: S) -> Match:
        """Look up the sequence's prompt in the prefix cache."""
        if self._runs_alone(sequence):
            # With others waiting, a cache hit would change which of their tokens meet in a batch.
            limit = min(sequence.max_cached_length, self._exact_limit(sequence)) if len(self.waiting) == 1 else 0
            chunk = 1 if self._is_free_of_batches(sequence) else self._chunk_size
            return self.kv_cache.match_exact(sequence.tokens, limit, sequence.scope, chunk)
        # Sequences that arrived together repeat together, whatever earlier traffic left in the host cache.
        use_host_cache = not (sequence.is_repeatable and self.are_all_seeded)
        return self.kv_cache.match(
            sequence.tokens,
            sequence.spans,
            sequence.max_cached_length,
            sequence.scope,
            use_host_cache=use_host_cache,
        )

    def _exact_limit(self, sequence: S) -> int:
        """Return how far an uncached run of a lone seeded sequence can go in whole chunks."""
        if self.kv_cache.kind.can_roll_back_anywhere:
            return len(sequence.tokens)
        return sequence.prompt_length - GENERATION_PROMPT_TOKENS

    def _fits(self, sequence: S, match: Match) -> bool:
        """Return whether the KV cache can hold its tokens as well as all those of the running sequences."""
        if not self.running:
            return True
        is_shared = isinstance(match.source, CacheSlot) and match.source.busy
        needed = len(sequence.tokens) - (match.length if is_shared else 0)
        committed = sum(other.uncomputed + HEADROOM for other in self.running)
        return self.kv_cache.can_pin(committed + needed + HEADROOM)

    def _admit_one(self, sequence: S, match: Match) -> None:
        is_alone, is_free = self._runs_alone(sequence), self._is_free_of_batches(sequence)
        claim = self.kv_cache.claim_alone if is_alone else self.kv_cache.claim
        sequence.slot = claim(sequence.tokens, sequence.spans, sequence.scope, match)
        self._alone = sequence if is_alone else None
        if self.disk and (is_free or not (is_alone or (sequence.is_repeatable and self.are_all_seeded))):
            self.disk.restore(sequence.slot, sequence.max_cached_length, exact_only=is_free)
        if is_free:
            sequence.is_seeded = sequence.is_repeatable = False
        self._scores.add(sequence)
        if self._planner:
            self._planner.plan(sequence, sequence.slot, match.common, is_alone=is_alone)
        if sequence.cached is None:
            sequence.cached = min(sequence.slot.length, sequence.prompt_length)
        for ahead in islice(self.waiting, self.waiting.index(sequence)):
            ahead.times_overtaken += 1
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self.are_all_seeded = self.are_all_seeded and sequence.is_seeded
        if sequence.adapter or sequence.spans:
            self._groups = self._groups or BatchGroups()

    def _image_chunk(self, sequence: S, budget: int) -> tuple[list[ScheduledChunk[S]], int]:
        """Return the chunk of an image's tile and its size. Only a causal tile can keep to the token budget."""
        span = sequence.spans.next_span(sequence.computed)
        assert span
        assert sequence.slot
        count = min(span.end - sequence.computed, self.n_batch)
        if sequence.has_causal_tiles and not self.are_all_seeded:
            count = min(count, budget)
        return [ScheduledChunk(sequence, sequence.slot, sequence.computed, count, 0, is_image=True)], count

    def _split_budget(self, sequences: list[S], budget: int) -> tuple[list[ScheduledChunk[S]], int]:
        """Divide `budget` among `sequences`, and return their chunks and the total size.

        Those with the fewest uncomputed tokens come first, so that decoding never waits for a prefill. Up to a quarter
        of the budget is reserved for the oldest, so that it cannot starve.

        Chunks are neither padded nor made equal. Equal lengths gain nothing in decoding and slow short prompts by
        two fifths, and padding to the 64 tokens of llama.cpp's tiled attention pays only from about 50.
        """
        chunks = []
        tokens_left, outputs_left = budget, self.n_outputs
        shortest_first, reserved = sequences, 0
        if len(sequences) > 1:
            shortest_first = sorted(sequences, key=lambda sequence: sequence.uncomputed)
            reserved = min(sequences[0].uncomputed, max(1, budget // 4))
        for sequence in shortest_first:
            slot = sequence.slot
            assert slot
            if sequence is sequences[0]:
                reserved = 0
            start, end = slot.length, len(sequence.tokens)
            if sequence.spans and (span := sequence.spans.next_span(start)):
                end = span.start
            for checkpoint_at in slot.checkpoint_positions:
                if start < checkpoint_at < end:
                    end = checkpoint_at
            without_logits = max(0, sequence.first_logits_position - start)
            reserved_outputs = 1 if reserved else 0
            count = min(end - start, tokens_left - reserved, without_logits + outputs_left - reserved_outputs)
            if count > 0:
                n_logits = max(0, count - without_logits)
                chunks.append(ScheduledChunk(sequence, slot, start, count, n_logits))
                tokens_left -= count
                outputs_left -= n_logits
        if len(chunks) > 1:
            # Recurrent memory takes an extra micro-batch wherever sequence ids do not ascend.
            chunks.sort(key=lambda chunk: chunk.slot.seq)
        return chunks, budget - tokens_left

    def _preempt_newest(self) -> None:
        sequence = self.running[-1]
        self.remove(sequence)
        sequence.times_overtaken = LOOKAHEAD
        self.waiting.appendleft(sequence)
        self.preemptions += 1
        # The preempted sequence waits until another ends, or it would take back the cells that it has just freed.
        self._may_admit = False
