"""Runs scheduled chunks on the model: fills the batch, runs the forward pass, and samples from its logits."""

from __future__ import annotations

from collections import abc
from time import perf_counter, thread_time
from typing import NamedTuple

from llamasrv.engine.sched.schedulable import ScheduledChunk
from llamasrv.engine.sequence import Sequence
from llamasrv.engine.spec.cost_model import OWN, TILED, CostModel, GpuCostModel
from llamasrv.native import Batch, Context
from llamasrv.native.lora import Adapter, use_adapter
from llamasrv.native.sampling.parallel_sampler import ParallelSampler


class ForwardPass(NamedTuple):
    """What `ModelRunner.launch` ran."""

    n_tokens: int
    predicts_cost: bool
    """False for an image, or after a change of LoRA adapter, when its time says nothing of other batches."""
    repeats: int
    """How many passes in a row before it had the same shape."""


class ModelRunner:
    """Owns the context's batch and its cost model. A step calls `launch`, `wait` and `collect`."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.is_asynchronous = context.model.is_wholly_on_gpus
        """Whether `launch` returns long before its pass ends, so that other work can overlap that."""
        self.costs = GpuCostModel() if self.is_asynchronous else CostModel(OWN if context.has_own_matmul else TILED)
        self._batch = Batch(context)
        self._sampler = ParallelSampler.of(context)
        self._adapter: Adapter | None = None
        self._shape, self._repeats = (0, 0, 0), 0
        self._launched: list[tuple[ScheduledChunk[Sequence], range]] = []
        """The chunks of the last forward pass, each with the batch indices of its logits."""

    def warm_up(self) -> None:
        """Page the weights in, start the compute threads and calibrate the cost model, before the first request."""
        with self.context.slot() as slot:
            slot.eval([0, 0], copy=False)
        self.context.model.vocab.build_tables()
        self.costs.calibrate(self._time_pass, self.context.n_outputs)
        if self.context.weight_copies:
            self.context.weight_copies.start()

    def launch(self, chunks: abc.Sequence[ScheduledChunk[Sequence]]) -> ForwardPass:
        """Start one forward pass over `chunks`."""
        first, batch = chunks[0], self._batch
        is_same_adapter = not self._switch_adapter(first.sequence.request.adapter)
        if copies := self.context.weight_copies:
            # The copies change the rounding, and which exist depends on timing, so seeded requests do without.
            copies.enable(not all(chunk.sequence.is_seeded for chunk in chunks))
        batch.clear()
        rows = [range(0)] if first.is_image else list(map(self._add, chunks))
        n_tokens = len(batch)
        if first.is_image:
            self._feed_image(first)
        else:
            self.context.launch(batch)
        self._launched = list(zip(chunks, rows, strict=True))
        shape = n_tokens, len(chunks), sum(map(len, rows))
        self._shape, self._repeats = shape, self._repeats + 1 if shape == self._shape else 0
        return ForwardPass(n_tokens, is_same_adapter and not first.is_image, self._repeats)

    def wait(self) -> None:
        """Wait for the pass of the last `launch` to end."""
        self.context.synchronize()

    def collect(self) -> None:
        """Sample the chunks of the last `launch`, and note in each how many of its draft tokens were accepted.

        An error in one is left in its sequence, and the others are unharmed.
        """
        launched, self._launched = self._launched, []
        sampler = self._sampler
        together = []
        for chunk, rows in launched:
            sequence = chunk.sequence
            if sequence.error or not rows:
                continue
            try:
                if sampler and sequence.is_plain:
                    sampler.add(sequence.sampler().address, rows.start, chunk.draft)
                    together.append((chunk, rows))
                else:
                    start = thread_time()
                    chunk.accepted = sequence.advance(chunk, rows, self.context)
                    sequence.own_seconds += thread_time() - start
            except Exception as error:
                sequence.error = error
        if sampler and together:
            drawn, end = sampler.sample(), 0
            for chunk, rows in together:
                first, end = end, end + 1 + len(chunk.draft)
                try:
                    chunk.accepted = chunk.sequence.advance(chunk, rows, self.context, drawn[first:end])
                except Exception as error:
                    chunk.sequence.error = error

    def _add(self, chunk: ScheduledChunk[Sequence]) -> range:
        sequence = chunk.sequence
        tokens = sequence.tokens[chunk.position : chunk.position + chunk.count]
        tokens.extend(chunk.draft)
        position = sequence.spans.position(chunk.position) if sequence.spans else chunk.position
        rows = self._batch.add(tokens, seq=chunk.slot.seq, position=position, outputs=chunk.n_logits + len(chunk.draft))
        chunk.batch_index = rows.stop - len(tokens)
        return rows

    def _feed_image(self, chunk: ScheduledChunk[Sequence]) -> None:
        """Run the forward pass of a chunk that lies in an image's tile. Raises if encoding that failed."""
        sequence = chunk.sequence
        embeddings, span = sequence.tile_embeddings().result(), sequence.spans.next_span(chunk.position)
        assert span
        first = chunk.position - span.start
        cells = slice(first, first + chunk.count)
        sequence.request.prompt.feeds[span].decode(embeddings, self.context, chunk.slot.seq, cells)
        if chunk.position + chunk.count == span.end:
            sequence.release_tile()

    def _switch_adapter(self, adapter: Adapter | None) -> bool:
        """Apply `adapter` to the passes that follow, and return whether that changed anything."""
        if adapter == self._adapter:
            return False
        self._adapter = adapter
        use_adapter(self.context, adapter)
        return True

    def _time_pass(self, n_tokens: int) -> float:
        self._batch.clear()
        self._batch.add([0] * n_tokens, seq=0, position=0, outputs=n_tokens)
        start = perf_counter()
        self.context.decode(self._batch)
        seconds = perf_counter() - start
        self.context.truncate(0, 0)
        return seconds
