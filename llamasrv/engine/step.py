"""One step of continuous batching: admit, plan, draft, run one forward pass, sample, and send the outputs."""

from __future__ import annotations

import logging
from collections import abc
from concurrent import futures
from itertools import chain
from time import perf_counter, thread_time

from llamasrv.engine.kv.cache import KVCache
from llamasrv.engine.model_runner import ForwardPass, ModelRunner
from llamasrv.engine.output.queue import Delta
from llamasrv.engine.progress import PrefillProgress
from llamasrv.engine.schedulable import ScheduledChunk
from llamasrv.engine.scheduler import Scheduler
from llamasrv.engine.sequence import Sequence
from llamasrv.engine.spec import SpeculationController
from llamasrv.engine.spec.cost_model import BatchCosts
from llamasrv.engine.stats import Step, Work
from llamasrv.engine.throttle import Throttle
from llamasrv.errors import CacheFullError, DecodeError
from llamasrv.native import Context, Vocab, raw
from llamasrv.native.memory import SequenceMemory

logger = logging.getLogger("llamasrv.engine")

# Chunked prefill: while other sequences are streaming, a prompt is cut into chunks that take about this long.
MAX_CHUNK_SECONDS = 0.25
# Below this a chunk misses llama.cpp's tiled kernels, and the prompt costs far more in all.
MIN_CHUNK_TOKENS = 64
# With nothing to run but for an image's encoder, the engine looks for new requests and cancellations this often.
ENCODER_POLL_SECONDS = 0.02


class Stepper:
    """Joins the scheduler, speculative decoding and the model runner. Only the engine's thread may call it.

    A forward pass leaves the CPU's caches cold, so each Python call in a step costs several times its usual time.
    """

    def __init__(
        self, context: Context, speculation: SpeculationController | None, *, cache_bytes: int, interval: float
    ) -> None:
        """A reader is woken at most once in `interval` seconds, and at once for its first and last tokens.

        Readers run beside the next forward pass, and with no core to spare they take their time from it.
        """
        kv_cache = KVCache(SequenceMemory(context), cache_bytes)
        control_tokens = () if kv_cache.kind.can_roll_back_anywhere else _control_tokens(context.model.vocab)
        self.scheduler = Scheduler[Sequence](kv_cache, context.n_batch, context.n_outputs, control_tokens)
        self.runner = ModelRunner(context)
        self.speculation = speculation
        self._chunk_size = MIN_CHUNK_TOKENS
        self._interval = interval
        self._throttle = Throttle()
        self._progress = PrefillProgress()

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting)

    def add(self, sequence: Sequence) -> None:
        """Queue a new sequence."""
        self.scheduler.add(sequence)
        # A grammar may have forced the start of the output, or all of it.
        if delta := sequence.detokenize():
            self._post(sequence, delta, wake=True)
        sequence.count_new_tokens()

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence that finished, failed or was cancelled."""
        self.scheduler.remove(sequence)
        sequence.release()
        try:
            if self.speculation:
                self.speculation.forget(sequence)
        except Exception:
            # Its reply is already whole, or has already failed.
            logger.exception("A proposer failed to forget a sequence")

    def step(self, start: float) -> Step | None:
        """Schedule one batch, run it, sample, and send the outputs. Returns None if no forward pass succeeded.

        An error in one sequence's own work ends that sequence alone.
        """
        scheduler, costs = self.scheduler, self.runner.costs
        for sequence in scheduler.admit():
            sequence.stats.admitted = sequence.stats.admitted or start
            try:
                sequence.report_usage()
            except Exception as error:
                self._fail(sequence, error)
        admitted = perf_counter()

        chunks = scheduler.plan(self._token_budget(), self._paused(admitted))
        planned = perf_counter()
        if not chunks:
            return None

        depth = chunks[len(chunks) // 2].position
        batch_costs = costs.pessimistic if scheduler.deterministic else costs.at(depth)
        if self.speculation:
            self.speculation.draft(chunks, scheduler, batch_costs, costs.unit_seconds)
        drafted = perf_counter()

        if not (forward := self._launch(chunks, batch_costs)):
            return None
        decoded = perf_counter()

        accepted = self.runner.collect()
        for chunk, n_accepted in zip(chunks, accepted, strict=True):
            self._update(chunk, n_accepted)
        sampled = perf_counter()

        outputs = self._detokenize(chunks, sampled, step_seconds=sampled - start)
        detokenized = perf_counter()

        work = tuple(map(_work, chunks, accepted))
        if forward.is_typical:
            self._record_cost(forward, work, depth, decoded - drafted)
        for sequence, delta in outputs:
            self._post(sequence, delta, wake=sequence.flushed_at == sampled)
        everyone = chain(scheduler.running, scheduler.waiting)
        for sequence, too_slow in self._throttle.settle([chunk.sequence for chunk in chunks], everyone, detokenized):
            self._fail(sequence, too_slow)
        if detokenized >= self._progress.due:
            self._progress.report(scheduler.running, detokenized)
        phases = admitted - start, planned - admitted, drafted - planned, decoded - drafted, sampled - decoded
        load = len(scheduler.waiting), scheduler.kv_cache.used
        return Step(start, *phases, detokenized - sampled, perf_counter() - detokenized, work, *load)

    def _paused(self, now: float) -> list[Sequence]:
        """Return the running sequences that sit out this step: slow ones, and those whose tile is being encoded."""
        running = self.scheduler.running
        encoding = self._encoding() if self.scheduler.has_batch_groups else []
        slow = self._throttle.paused([s for s in running if s not in encoding] if encoding else running, now)
        if not (encoding or slow):
            return []
        # Requests that must repeat together cannot have their batches decided by a clock.
        is_repeatable = all(sequence.is_repeatable for sequence in running)
        if encoding and (is_repeatable or len(encoding) == len(running)):
            tiles = [sequence.tile_embeddings() for sequence in encoding]
            futures.wait(tiles, ENCODER_POLL_SECONDS, futures.FIRST_COMPLETED)
            return running
        return [] if is_repeatable else encoding + slow

    def _encoding(self) -> list[Sequence]:
        """Start to encode the tiles that sequences have reached, and return those that have to wait for theirs."""
        encoding = []
        for sequence in list(self.scheduler.running):
            try:
                if sequence.spans and sequence.is_at_image and not sequence.tile_embeddings().done():
                    encoding.append(sequence)
            except Exception as error:
                self._fail(sequence, error)
        return encoding

    def _token_budget(self) -> int:
        streaming = uncomputed = 0
        for sequence in self.scheduler.running:
            streaming += sequence.stats.first_token is not None
            uncomputed += sequence.uncomputed
        budget = streaming + self._chunk_size if streaming else self.scheduler.n_batch
        # A remainder that is too small for the tiled kernels joins this batch. The ends of seven prompts, of 133
        # tokens in all, take 0.69 of the time in one batch that they take in two.
        return uncomputed if budget < uncomputed < budget + MIN_CHUNK_TOKENS else budget

    def _launch(self, chunks: abc.Sequence[ScheduledChunk[Sequence]], batch_costs: BatchCosts) -> ForwardPass | None:
        """Run the forward pass and commit its chunks. If it fails, preempt a sequence or else fail them all."""
        try:
            forward = self.runner.launch(chunks, batch_costs)
        except Exception as error:
            if not (isinstance(error, CacheFullError) and self.scheduler.preempt()):
                for chunk in chunks:
                    self.scheduler.kv_cache.discard(chunk.slot)
                    self._fail(chunk.sequence, error)
            return None
        for chunk in chunks:
            self.scheduler.commit(chunk)
        return forward

    def _update(self, chunk: ScheduledChunk[Sequence], accepted: int) -> None:
        """Count a sampled chunk, and remove its rejected draft tokens from the KV cache."""
        sequence, stats = chunk.sequence, chunk.sequence.stats
        stats.passes += 1
        if chunk.draft:
            self.scheduler.kv_cache.trim(chunk.slot, chunk.position + chunk.count + accepted)
            stats.drafted += len(chunk.draft)
            stats.accepted += accepted
        if self.speculation and not sequence.error:
            try:
                self.speculation.update(chunk)
            except Exception as error:
                sequence.error = error
        if sequence.error:
            self._fail(sequence, sequence.error)

    def _detokenize(
        self, chunks: abc.Sequence[ScheduledChunk[Sequence]], now: float, step_seconds: float
    ) -> list[tuple[Sequence, Delta]]:
        """Return the deltas of the sequences that end, have stop strings to look for, or are due to be flushed."""
        # Flush the streams whose interval would expire during the next step.
        due_if_before = now + step_seconds - self._interval
        outputs = []
        for chunk in chunks:
            sequence = chunk.sequence
            is_due = sequence.flushed_at <= due_if_before
            needs_text = is_due or sequence.finish_reason or sequence.request.stop
            if not (sequence.slot and needs_text):
                continue
            start = thread_time()
            try:
                if delta := sequence.detokenize():
                    outputs.append((sequence, delta))
                    if is_due:
                        sequence.flushed_at = now
            except Exception as error:
                self._fail(sequence, error)
            sequence.own_seconds += thread_time() - start
        return outputs

    def _record_cost(self, forward: ForwardPass, work: abc.Sequence[Work], depth: int, seconds: float) -> None:
        """Update the prefill chunk size and, after a batch without prefill, the cost model."""
        if forward.n_tokens >= MIN_CHUNK_TOKENS:
            self._chunk_size = max(MIN_CHUNK_TOKENS, int(forward.n_tokens * MAX_CHUNK_SECONDS / seconds))
        for part in work:
            if part.is_prefill:
                return
        self.runner.costs.observe(forward.n_tokens, depth, forward.is_rowwise, seconds)

    def _post(self, sequence: Sequence, delta: Delta, *, wake: bool) -> None:
        if delta.outcome:
            self.remove(sequence)
        try:
            # Before the delta, so that a reader who has the last one has the final usage too.
            sequence.report_usage()
            sequence.output_queue.post(delta, wake=wake)
        except Exception as error:
            self._fail(sequence, error)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if not isinstance(error, DecodeError):
            logger.error("A reply failed", exc_info=error)
        self.remove(sequence)
        sequence.output_queue.close(DecodeError(str(error) or type(error).__name__))


def _control_tokens(vocab: Vocab) -> frozenset[int]:
    """Return the tokens that frame messages. User-defined ones, such as a tool call's tags, occur inside them."""
    return vocab.eog | {t for t in vocab.markers.values() if vocab.attributes(t) & raw.LLAMA_TOKEN_ATTR_CONTROL}


def _work(chunk: ScheduledChunk[Sequence], accepted: int) -> Work:
    sequence = chunk.sequence
    counts = chunk.count, len(chunk.draft), accepted, sequence.count_new_tokens()
    return Work(sequence.id, chunk.position, *counts, chunk.position < sequence.prompt_length, sequence.stats.arrived)
