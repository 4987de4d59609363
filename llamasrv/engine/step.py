"""One step of continuous batching: admit, plan, draft, run one forward pass, sample, and send the outputs."""

from __future__ import annotations

import logging
from collections import abc
from concurrent import futures
from contextlib import suppress
from itertools import chain
from time import perf_counter, thread_time

from llamasrv.engine.kv.cache import KVCache
from llamasrv.engine.kv.slot import Slot
from llamasrv.engine.model_runner import ForwardPass, ModelRunner
from llamasrv.engine.output.queue import Delta
from llamasrv.engine.progress import PrefillProgress
from llamasrv.engine.sched.prefill_split import PrefillSplit
from llamasrv.engine.sched.schedulable import ScheduledChunk
from llamasrv.engine.sched.scheduler import Scheduler
from llamasrv.engine.sched.throttle import Throttle
from llamasrv.engine.sequence import Sequence
from llamasrv.engine.spec.controller import SpeculationController
from llamasrv.engine.spec.cost_model import MAX_BATCH
from llamasrv.engine.stats import EngineStats, Step, Work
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
# Beside streams, a prompt leaves this share of the largest batch to their draft tokens.
DRAFT_SHARE = 1 / 16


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
        kv_cache = KVCache(SequenceMemory(context), cache_bytes, speculation.models if speculation else ())
        control_tokens = () if kv_cache.kind.can_roll_back_anywhere else _control_tokens(context.model.vocab)
        self.scheduler = Scheduler[Sequence](kv_cache, context.n_batch, context.n_outputs, control_tokens)
        self.context = context
        self.n_seq = context.n_seq
        self.runner = ModelRunner(context)
        self.speculation = speculation
        self._chunk_size = MIN_CHUNK_TOKENS
        self._interval = interval
        self._throttle = Throttle()
        self._progress = PrefillProgress()
        model = context.model
        can_split = kv_cache.kind.can_roll_back_a_batch  # llama.cpp splits a recurrent model's batches itself.
        should_split = can_split and model.has_per_sequence_attention(context.options["flash_attn"])
        self.split = PrefillSplit.of(model) if should_split else None
        self._deferred: list[Sequence] = []
        """The sequences whose output is due, and is to be sent during the next forward pass."""

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting)

    @property
    def running(self) -> list[Sequence]:
        return self.scheduler.running

    def warm_up(self) -> None:
        self.runner.warm_up()

    def stats(self) -> EngineStats:
        scheduler = self.scheduler
        kv_cache = scheduler.kv_cache
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            busy_slots=sum(slot.busy for slot in kv_cache.slots),
            kv_used=kv_cache.used,
            host_cache_bytes=kv_cache.host_cache.size,
            preemptions=scheduler.preemptions,
        )

    def after_last_step(self) -> None:
        with suppress(MemoryError):
            self.scheduler.kv_cache.offload_ahead()

    def add(self, sequence: Sequence) -> None:
        """Queue a new sequence."""
        self.scheduler.add(sequence)
        # A grammar may have forced the start of the output, or all of it.
        if delta := sequence.detokenize():
            self._post(sequence, delta, wake=True)
        sequence.count_new_tokens()

    def remove(self, sequence: Sequence, *, is_damaged: bool = False) -> None:
        """Forget a sequence that finished, failed or was cancelled."""
        if is_damaged and sequence.slot:
            # Its KV cache may be half written, so it must not serve as a cached prefix.
            self.scheduler.kv_cache.discard(sequence.slot)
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
        if self.split:
            chunks = self.split.select(chunks)
        planned = perf_counter()
        if not chunks:
            self._send_deferred()
            return None

        depth = chunks[len(chunks) // 2].position
        batch_costs = costs.pessimistic if scheduler.deterministic else costs.at(depth)
        if self.speculation:
            self.speculation.draft(chunks, scheduler, batch_costs, costs.unit_seconds)
        if scheduler.kv_cache.max_rollback:
            # To keep snapshots, llama.cpp ends a micro-batch before any chunk that is a little larger than the first.
            chunks.sort(key=lambda chunk: chunk.size)
        drafted = perf_counter()

        if not (forward := self._launch(chunks)):
            self._send_deferred()
            return None
        launch = overlap = 0.0
        if self.runner.frees_host:
            launch = perf_counter() - drafted
            self._overlap(chunks)
            overlap = perf_counter() - drafted - launch
        self.runner.wait()
        decoded = perf_counter()

        self.runner.collect()
        if self.speculation:
            self.speculation.observe(chunks)
        for chunk in chunks:
            self._update(chunk)
        sampled = perf_counter()

        # Flush the streams whose interval would expire during the next step.
        next_step_end = sampled + (sampled - start)
        outputs = self._detokenize(self._to_send_now(chunks, due_if_before=next_step_end - self._interval))
        detokenized = perf_counter()

        work = tuple(map(_work, chunks))
        if forward.is_typical:
            self._record_cost(forward, work, depth, decoded - drafted)
        for sequence, delta, is_due in outputs:
            self._post(sequence, delta, wake=is_due)
        everyone = chain(scheduler.running, scheduler.waiting)
        for sequence, too_slow in self._throttle.settle([chunk.sequence for chunk in chunks], everyone, detokenized):
            self._fail(sequence, too_slow)
        if detokenized >= self._progress.due:
            self._progress.report(scheduler.running, detokenized)
        phases = admitted - start, planned - admitted, drafted - planned, decoded - drafted, sampled - decoded
        load = len(scheduler.waiting), scheduler.kv_cache.used
        return Step(start, *phases, detokenized - sampled, perf_counter() - detokenized, work, *load, launch, overlap)

    def _overlap(self, chunks: abc.Sequence[ScheduledChunk[Sequence]]) -> None:
        """While the GPU computes, send the last step's output, and do what this one's needs no logits for."""
        self._send_deferred()
        speculation = self.speculation if len(chunks) < MAX_BATCH else None
        for chunk in chunks:
            sequence = chunk.sequence
            if chunk.is_last and not sequence.error:
                try:
                    sequence.prepare_mask()
                    if speculation and chunk.position < sequence.prompt_length:
                        speculation.prepare(sequence)
                except Exception as error:
                    sequence.error = error

    def _send_deferred(self) -> None:
        deferred, self._deferred = self._deferred, []
        for sequence, delta, _ in self._detokenize([(sequence, True) for sequence in deferred]):
            self._post(sequence, delta, wake=True)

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
        budget = uncomputed if budget < uncomputed < budget + MIN_CHUNK_TOKENS else budget
        if streaming and self.speculation:
            return min(budget, max(streaming + 1, int(self.scheduler.n_batch * (1 - DRAFT_SHARE))))
        return budget

    def _launch(self, chunks: abc.Sequence[ScheduledChunk[Sequence]]) -> ForwardPass | None:
        """Run the forward pass and commit its chunks. If it fails, preempt a sequence or else fail them all."""
        try:
            forward = self.runner.launch(chunks)
        except Exception as error:
            if not (isinstance(error, CacheFullError) and self.scheduler.preempt()):
                for chunk in chunks:
                    self.scheduler.kv_cache.discard(chunk.slot)
                    self._fail(chunk.sequence, error)
            return None
        for chunk in chunks:
            self.scheduler.commit(chunk)
        return forward

    def _update(self, chunk: ScheduledChunk[Sequence]) -> None:
        """Count a sampled chunk, and remove its rejected draft tokens from the KV cache."""
        sequence, stats = chunk.sequence, chunk.sequence.stats
        stats.passes += 1
        if chunk.draft:
            self.scheduler.kv_cache.drop_draft(chunk.slot, chunk.position + chunk.count + chunk.accepted)
            stats.drafted += len(chunk.draft)
            stats.accepted += chunk.accepted
        if (
            sequence.lookahead
            and chunk.position + chunk.count + chunk.accepted == len(sequence.tokens)
            and not sequence.error
        ):
            self._look_ahead(sequence, chunk.slot, sequence.lookahead.start)
        if sequence.error and sequence.slot:
            self._fail(sequence, sequence.error)

    def _look_ahead(self, sequence: Sequence, slot: Slot, start: int) -> None:
        """Take the branch that a sequence has scored back out of the KV cache, and give it its next tokens."""
        kv_cache = self.scheduler.kv_cache
        kv_cache.trim(slot, start)
        if not kv_cache.kind.can_roll_back_a_batch and start not in slot.checkpoints:
            if slot.length == start:
                kv_cache.checkpoint(slot)
            else:
                slot.checkpoint_positions.add(start)
        try:
            sequence.next_branch()
        except Exception as error:
            sequence.error = error

    def _to_send_now(
        self, chunks: abc.Sequence[ScheduledChunk[Sequence]], due_if_before: float
    ) -> list[tuple[Sequence, bool]]:
        """Return the sequences whose text is needed now, each with whether its reader is due to be woken.

        Text that could end a sequence decides the next batch, and a first token is awaited. Other text can wait for
        the next forward pass, if that leaves the host free.
        """
        chosen, can_defer = [], self.runner.frees_host
        for chunk in chunks:
            sequence = chunk.sequence
            is_due = sequence.flushed_at <= due_if_before
            if sequence.finish_reason or sequence.request.stop:
                chosen.append((sequence, is_due))
            elif is_due and can_defer and sequence.stats.first_token is not None:
                self._deferred.append(sequence)
            elif is_due:
                chosen.append((sequence, True))
        return chosen

    def _detokenize(self, chosen: abc.Sequence[tuple[Sequence, bool]]) -> list[tuple[Sequence, Delta, bool]]:
        """Return the delta of each sequence that has one, with its flag from `chosen`."""
        outputs, now = [], perf_counter()
        for sequence, is_due in chosen:
            if not sequence.slot:
                continue
            # Only stop strings can make text slow.
            start = thread_time() if sequence.request.stop else None
            try:
                if delta := sequence.detokenize():
                    outputs.append((sequence, delta, is_due))
                    if is_due:
                        sequence.flushed_at = now
            except Exception as error:
                self._fail(sequence, error)
            if start is not None:
                sequence.own_seconds += thread_time() - start
        return outputs

    def _record_cost(self, forward: ForwardPass, work: abc.Sequence[Work], depth: int, seconds: float) -> None:
        """Update the prefill chunk size and, after a batch without prefill, the cost model."""
        if forward.n_tokens >= MIN_CHUNK_TOKENS:
            self._chunk_size = max(MIN_CHUNK_TOKENS, int(forward.n_tokens * MAX_CHUNK_SECONDS / seconds))
        for part in work:
            if part.is_prefill:
                return
        self.runner.costs.observe(forward.n_tokens, depth, seconds)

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
        sequence.error = error  # It may be in the forward pass that is under way.
        self.remove(sequence)
        sequence.output_queue.close(DecodeError(str(error) or type(error).__name__))


def _control_tokens(vocab: Vocab) -> frozenset[int]:
    """Return the tokens that frame messages. User-defined ones, such as a tool call's tags, occur inside them."""
    return vocab.eog | {t for t in vocab.markers.values() if vocab.attributes(t) & raw.LLAMA_TOKEN_ATTR_CONTROL}


def _work(chunk: ScheduledChunk[Sequence]) -> Work:
    sequence = chunk.sequence
    counts = chunk.count, len(chunk.draft), chunk.accepted, sequence.count_new_tokens()
    return Work(sequence.id, chunk.position, *counts, chunk.position < sequence.prompt_length, sequence.stats.arrived)
