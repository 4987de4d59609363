"""One step of continuous batching: schedule, draft, run one forward pass, sample, and send the outputs."""

from __future__ import annotations

import logging
from concurrent import futures
from contextlib import suppress
from time import perf_counter

from llamasrv._disk_store import DiskStore
from llamasrv.engine.kv.cache import KVCache
from llamasrv.engine.kv.disk_tier import DiskTier
from llamasrv.engine.kv.slot import CacheSlot
from llamasrv.engine.misses import MissLog
from llamasrv.engine.model_runner import ForwardPass, ModelRunner
from llamasrv.engine.output.sender import Output, Sender
from llamasrv.engine.progress import report_progress
from llamasrv.engine.sched.batch_planner import BatchPlanner
from llamasrv.engine.sched.prefill_split import PrefillSplit
from llamasrv.engine.sched.schedulable import ScheduledChunk
from llamasrv.engine.sched.scheduler import Scheduler
from llamasrv.engine.sequence import Sequence
from llamasrv.engine.spec.controller import SpeculationController
from llamasrv.engine.spec.cost_model import MAX_BATCH
from llamasrv.engine.stats import EngineStats, Step, Work
from llamasrv.errors import CacheFullError
from llamasrv.native import Context, Vocab, raw
from llamasrv.native.memory import SequenceMemory
from llamasrv.native.state_blocks import StateBlocks

logger = logging.getLogger("llamasrv.engine")

Chunks = list[ScheduledChunk[Sequence]]

# With nothing to run but for an image's encoder, the engine looks for new requests and cancellations this often.
ENCODER_POLL_SECONDS = 0.02


class Stepper:
    """Joins the scheduler, speculative decoding, the model runner and the sender.

    Only the engine's thread may call it, except for `stats`.

    A forward pass leaves the CPU's caches cold, so each Python call in a step costs several times its usual time.
    """

    def __init__(
        self,
        context: Context,
        speculation: SpeculationController | None,
        store: DiskStore | None = None,
        *,
        cache_bytes: int,
        interval: float,
    ) -> None:
        model, memory = context.model, SequenceMemory(context)
        kv_cache = KVCache(memory, cache_bytes, speculation.models if speculation else ())
        control_tokens = () if kv_cache.kind.can_roll_back_anywhere else _control_tokens(model.vocab)
        self.scheduler = Scheduler[Sequence](kv_cache, context.n_batch, context.n_outputs, control_tokens)
        # llama.cpp splits a recurrent model's batches itself.
        can_split = kv_cache.kind.can_roll_back_a_batch and model.has_per_sequence_attention(
            context.options["flash_attn"]
        )
        split = PrefillSplit.of(model) if can_split else None
        self.planner = BatchPlanner(self.scheduler, split, uploads_weights=model.uploads_weights)
        self.context = context
        self.n_seq = context.n_seq
        self.runner = ModelRunner(context)
        self.speculation = speculation
        self._sender = Sender(self.remove, interval)
        self._next_progress_report = 0.0
        self._misses = MissLog(kv_cache, model.vocab.eog)
        if store:
            blocks = StateBlocks(context)
            self.scheduler.disk = DiskTier(store, memory.identity(), kv_cache, memory, blocks, self._prefill_seconds)

    def step(self, start: float) -> Step | None:
        """Run one batch. Returns None if no forward pass succeeded. An error in a sequence's own work ends it alone."""
        if not (self._admits_during_pass and self.scheduler.running):
            self._admit(start)
        admitted = perf_counter()
        chunks = self._schedule(admitted)
        planned = perf_counter()
        self._draft(chunks)
        drafted = perf_counter()
        if not (forward := self._launch(chunks)):
            self._sender.send_deferred()
            self._admit(drafted)
            return None
        overlap = self._overlap(chunks, drafted)
        self.runner.wait()
        decoded = perf_counter()
        self._sample(chunks)
        sampled = perf_counter()
        sequences, next_step_end = [chunk.sequence for chunk in chunks], 2 * sampled - start
        outputs = self._sender.collect(sequences, next_step_end, can_defer=self.runner.is_asynchronous)
        detokenized = perf_counter()
        work = self._send(chunks, outputs, detokenized)
        self._record_cost(forward, work, decoded - drafted, drafted - admitted + detokenized - decoded)
        phases = admitted - start, planned - admitted, drafted - planned, decoded - drafted, sampled - decoded
        load = len(self.scheduler.waiting), self.scheduler.kv_cache.used
        return Step(start, *phases, detokenized - sampled, perf_counter() - detokenized, work, *load, *overlap)

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting)

    @property
    def running(self) -> list[Sequence]:
        return self.scheduler.running

    @property
    def _admits_during_pass(self) -> bool:
        """Whether admission overlaps a GPU's pass. Memory that needs checkpoints cannot be shared during one."""
        return self.runner.is_asynchronous and self.scheduler.kv_cache.kind.can_roll_back_anywhere

    def warm_up(self) -> None:
        self.runner.warm_up()
        kernels = self.context.invariant_kernels()
        self.scheduler.is_invariant = bool(kernels)
        if disk := self.scheduler.disk:
            disk.start(kernels)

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

    def work_while_idle(self) -> bool:
        """Do a brief part of the work that can wait until the engine is idle. Returns whether there may be more."""
        if self.scheduler.disk and self.scheduler.disk.save_while_idle():
            return True
        with suppress(MemoryError):
            self.scheduler.kv_cache.offload_ahead()
        return False

    def close(self, *, saves: bool) -> None:
        """Stop the disk tier, after the last step. With `saves`, it first gets what it still lacks."""
        if self.scheduler.disk:
            self.scheduler.disk.close(saves=saves)

    def add(self, sequence: Sequence) -> None:
        """Queue a new sequence."""
        self.scheduler.add(sequence)
        # A grammar may have forced the start of the output, or all of it.
        self._sender.send(sequence)
        sequence.count_new_tokens()

    def remove(self, sequence: Sequence, *, is_damaged: bool = False) -> None:
        """Forget a sequence that finished, failed or was cancelled."""
        if is_damaged and sequence.slot:
            # The slot's cells may be half written, so they must not serve as a cached prefix.
            self.scheduler.kv_cache.discard(sequence.slot)
        self.scheduler.remove(sequence)
        self._misses.pending.pop(sequence, None)
        sequence.release()
        try:
            if self.speculation:
                self.speculation.forget(sequence)
        except Exception:
            # The sequence's reply is already whole or has failed, so this error changes nothing for it.
            logger.exception("A proposer failed to forget a sequence")

    def _admit(self, now: float) -> None:
        for sequence in self.scheduler.admit():
            sequence.stats.admitted = sequence.stats.admitted or now
            try:
                sequence.report_usage()
                sequence.report_progress(now)
                self._misses.note(sequence)
            except Exception as error:
                self._sender.fail(sequence, error)

    def _schedule(self, now: float) -> Chunks:
        encoding = self._encoding() if self.scheduler.has_batch_groups else []
        chunks = self.planner.plan(now, encoding, has_drafts=bool(self.speculation))
        if encoding and not chunks:
            tiles = [sequence.tile_embeddings() for sequence in encoding]
            futures.wait(tiles, ENCODER_POLL_SECONDS, futures.FIRST_COMPLETED)
        return chunks

    def _encoding(self) -> list[Sequence]:
        """Start to encode the tiles that sequences have reached, and return those that have to wait for theirs."""
        encoding = []
        for sequence in list(self.scheduler.running):
            try:
                if sequence.spans and sequence.is_at_image and not sequence.tile_embeddings().done():
                    encoding.append(sequence)
            except Exception as error:
                self._sender.fail(sequence, error)
        return encoding

    def _draft(self, chunks: Chunks) -> None:
        if self.speculation and chunks:
            self.speculation.draft(chunks, self.scheduler, self.runner.costs)
        self.planner.order(chunks)

    def _launch(self, chunks: Chunks) -> ForwardPass | None:
        """Start the forward pass and commit its chunks. If it fails, preempt a sequence or else fail them all."""
        if not chunks:
            return None
        try:
            forward = self.runner.launch(chunks)
        except Exception as error:
            if not (isinstance(error, CacheFullError) and self.scheduler.preempt()):
                for chunk in chunks:
                    self.scheduler.kv_cache.discard(chunk.slot)
                    self._sender.fail(chunk.sequence, error)
            return None
        for chunk in chunks:
            self.scheduler.commit(chunk)
        return forward

    def _overlap(self, chunks: Chunks, start: float) -> tuple[float, float]:
        """While a GPU runs this pass, send the last step's output, compute masks, prepare drafts and admit requests.

        Returns the seconds that the launch took, and those of this work.
        """
        if not self.runner.is_asynchronous:
            return 0, 0
        launched = perf_counter()
        self._sender.send_deferred()
        for chunk in chunks:
            sequence = chunk.sequence
            if chunk.is_last and not sequence.error:
                try:
                    sequence.prepare_mask()
                except Exception as error:
                    sequence.error = error
        if self.speculation:
            self.speculation.during_pass(chunks)
        if self._admits_during_pass:
            self._admit(launched)
        return launched - start, perf_counter() - launched

    def _sample(self, chunks: Chunks) -> None:
        """Sample the chunks, count them, and remove their rejected draft tokens from the KV cache."""
        self.runner.collect()
        if self.speculation:
            self.speculation.observe(chunks)
        for chunk in chunks:
            sequence, stats = chunk.sequence, chunk.sequence.stats
            valid_end = chunk.position + chunk.count + chunk.accepted
            stats.passes += 1
            if chunk.position < sequence.prompt_length:
                self._report_prefill(sequence)
            if chunk.draft:
                self.scheduler.kv_cache.drop_draft(chunk.slot, valid_end)
                stats.drafted += len(chunk.draft)
                stats.accepted += chunk.accepted
            if sequence.lookahead and valid_end == len(sequence.tokens) and not sequence.error:
                self._look_ahead(sequence, chunk.slot, sequence.lookahead.start)
            if sequence.error and sequence.slot:
                self._sender.fail(sequence, sequence.error)

    def _report_prefill(self, sequence: Sequence) -> None:
        now = perf_counter()
        sequence.report_progress(now)
        self._misses.report(sequence, now)

    def _prefill_seconds(self, n_tokens: int) -> float:
        """Estimate the time for some tokens of a prompt, from the last long pass or else from the cost model."""
        costs = self.runner.costs
        per_token = costs.unit_seconds * costs.at(0).costs[MAX_BATCH] / MAX_BATCH
        return n_tokens * (self.planner.budget.seconds_per_token or per_token)

    def _look_ahead(self, sequence: Sequence, slot: CacheSlot, start: int) -> None:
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

    def _send(self, chunks: Chunks, outputs: list[Output], now: float) -> tuple[Work, ...]:
        """Post the outputs, end the sequences that are too slow, and return each chunk's record."""
        work = tuple(map(_work, chunks))
        self._sender.post(outputs)
        for sequence, too_slow in self.planner.review(chunks, now):
            self._sender.fail(sequence, too_slow)
        if now >= self._next_progress_report:
            self._next_progress_report = report_progress(self.scheduler.running, now)
        if self.scheduler.disk:
            self.scheduler.disk.save_while_busy(now)
        return work

    def _record_cost(self, forward: ForwardPass, work: tuple[Work, ...], seconds: float, host_seconds: float) -> None:
        """Update the size of prompts' chunks and, after a batch without prefill, the cost model."""
        if forward.predicts_cost:
            self.planner.budget.observe(forward.n_tokens, seconds)
            if not any(part.is_prefill for part in work):
                self.runner.costs.observe(forward.n_tokens, work[len(work) // 2].position, seconds, forward.repeats)
                if self.speculation:
                    self.speculation.record_host_time(host_seconds)


def _control_tokens(vocab: Vocab) -> frozenset[int]:
    """Return the tokens that frame messages. User-defined ones, such as a tool call's tags, occur inside them."""
    return vocab.eog | {t for t in vocab.markers.values() if vocab.attributes(t) & raw.LLAMA_TOKEN_ATTR_CONTROL}


def _work(chunk: ScheduledChunk[Sequence]) -> Work:
    sequence = chunk.sequence
    counts = chunk.count, len(chunk.draft), chunk.accepted, sequence.count_new_tokens()
    return Work(sequence.id, chunk.position, *counts, chunk.position < sequence.prompt_length, sequence.stats.arrived)
