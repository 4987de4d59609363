"""Plays the engine's part without weights, against a memory that really keeps cells."""

import hashlib
import random
import re

import numpy as np

from llamasrv.engine.kv.cache import KVCache
from llamasrv.engine.kv.media_spans import MediaSpans, Span
from llamasrv.engine.output.queue import OutputQueue
from llamasrv.engine.sched.batch_planner import BatchPlanner
from llamasrv.engine.sched.schedulable import Schedulable
from llamasrv.engine.sched.scheduler import Scheduler
from llamasrv.native.memory import MemoryKind

IMAGE = b"\xff[\xc8-\xfe]+"
CONTROL = 199


class Cell:
    def __init__(self, token):
        self.token = token


class FakeMemory:
    max_rollback = 0

    def __init__(self, n_ctx, n_seq, rolls_back, checkpoint_bytes):
        self.n_ctx, self.n_seq, self.rolls_back, self.checkpoint_bytes = n_ctx, n_seq, rolls_back, checkpoint_bytes
        self.kind = MemoryKind.FULL_ATTENTION if rolls_back else MemoryKind.RECURRENT
        self.sequences = [[] for _ in range(n_seq)]

    def used(self):
        return len({id(cell) for sequence in self.sequences for cell in sequence})

    def tokens(self, seq):
        return [cell.token for cell in self.sequences[seq]]

    def can_truncate(self, seq, length):
        return self.rolls_back or length == 0 or length >= len(self.sequences[seq])

    def truncate(self, seq, length):
        del self.sequences[seq][length if self.can_truncate(seq, length) else 0 :]
        return len(self.sequences[seq])

    def clear(self):
        self.sequences = [[] for _ in self.sequences]

    def copy(self, source, target):
        self.sequences[target] = list(self.sequences[source])

    def state_size(self, seq, partial=False):
        return self.checkpoint_bytes if partial else len(self.sequences[seq])

    def read_state(self, seq, partial=False, size=0):
        assert size in (0, self.state_size(seq, partial))
        return self.digest(self.tokens(seq)) if partial else np.array(self.tokens(seq), np.uint8)

    def digest(self, tokens):
        """A recurrent state: of one size, and different for each prefix."""
        return np.frombuffer(hashlib.shake_128(bytes(tokens)).digest(self.checkpoint_bytes), np.uint8)

    def write_state(self, seq, data, rewind_to=None):
        if rewind_to is None:
            self.sequences[seq] = list(map(Cell, data.tolist()))
        else:
            assert np.array_equal(self.digest(self.tokens(seq)[:rewind_to]), data), "a checkpoint of other tokens"
            del self.sequences[seq][rewind_to:]
        assert self.used() <= self.n_ctx
        return True


class Simulation:
    """Plays the engine's part, and checks the accounting against the cells at every step."""

    def __init__(self, n_ctx=512, n_seq=4, n_batch=64, cache_bytes=0, rolls_back=True, checkpoint_bytes=30, split=None):
        self.cells = FakeMemory(n_ctx, n_seq, rolls_back, checkpoint_bytes)
        self.kv_cache = KVCache(self.cells, cache_bytes)
        self.scheduler = Scheduler(self.kv_cache, n_batch, n_outputs=max(8, n_seq), control_tokens=[CONTROL])
        self.planner = BatchPlanner(self.scheduler, split)
        self.planner.budget.observe(n_batch, 0.001)
        self.ends, self.started, self.computed, self.batches = {}, [], 0, []

    def add(self, prompt, max_tokens=4, scored=False, seconds=0, **options):
        spans = [Span(*found.span(), len(found[0])) for found in re.finditer(IMAGE, bytes(prompt))]
        sequence = Schedulable(prompt, OutputQueue(1), spans=MediaSpans(spans), **options)
        sequence.seconds_per_step = seconds
        sequence.next_logprob = 1 if scored and not spans else None
        self.ends[sequence] = min(len(prompt) + max_tokens, self.kv_cache.capacity)
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.ends[sequence]

    def step(self):
        admitted = self.scheduler.admit()
        assert all(sequence.spans.boundary(sequence.computed) == sequence.computed for sequence in admitted)
        self.started += admitted
        now = len(self.batches) / 10
        chunks = self.planner.plan(now, [], has_drafts=False)
        assert chunks, "sequences are waiting and nothing runs"
        assert sum(chunk.count for chunk in chunks) <= self.scheduler.n_batch
        assert sum(chunk.n_logits for chunk in chunks) <= self.scheduler.n_outputs
        assert len({chunk.sequence.adapter for chunk in chunks}) == 1
        assert len(chunks) == 1 or not any(chunk.is_image for chunk in chunks)
        self.batches.append([(chunk.position, chunk.count) for chunk in chunks])
        for chunk in chunks:
            self.decode(chunk)
        assert self.planner.review(chunks, now) == []
        for sequence in [chunk.sequence for chunk in chunks if len(chunk.sequence.tokens) == self.ends[chunk.sequence]]:
            self.remove(sequence)
        if not self.ends:
            self.kv_cache.offload_ahead()
        assert self.cells.used() == self.kv_cache.used <= self.kv_cache.capacity
        assert self.kv_cache.host_cache.size <= self.kv_cache.host_cache.capacity
        assert self.kv_cache.checkpoints.size <= self.kv_cache.checkpoints.capacity
        for slot in self.kv_cache.slots:
            assert self.cells.tokens(slot.seq) == slot.tokens[: slot.length].tolist()

    def decode(self, chunk):
        sequence, end = chunk.sequence, chunk.position + chunk.count
        assert self.cells.tokens(chunk.slot.seq) == sequence.tokens[: chunk.position].tolist()
        assert chunk.slot.scope == sequence.scope
        assert chunk.n_logits == max(0, end - sequence.first_logits_position), (
            "the logits that are needed, and no others"
        )
        assert chunk.position <= sequence.first_logits_position
        assert {token >= 200 for token in sequence.tokens[chunk.position : end]} == {chunk.is_image}
        self.cells.sequences[chunk.slot.seq] += map(Cell, sequence.tokens[chunk.position : end])
        assert self.cells.used() <= self.kv_cache.capacity
        self.computed += chunk.count
        self.scheduler.commit(chunk)
        if sequence.next_logprob is not None:
            sequence.next_logprob = max(sequence.next_logprob, end + 1)
        sequence.own_seconds += sequence.seconds_per_step
        if chunk.is_last:
            sequence.stats.first_token = 0
            sequence.tokens.append(sum(sequence.tokens) % 3)

    def finish(self):
        for _ in range(20_000):
            if not self.ends:
                assert self.kv_cache.pinned() == 0
                return self
            self.step()
        raise AssertionError("some sequence never finishes")


def text(seed, count):
    return random.Random(seed).choices(range(200), k=count)
