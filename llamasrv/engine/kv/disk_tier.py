"""The disk tier of the prefix cache: saves slots block by block as they grow, and restores what a prompt needs.

Only the engine's thread calls it. That thread copies a block out of the KV cache, and another encrypts and writes it.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from time import perf_counter

import numpy as np

from llamasrv._disk_store import DiskStore
from llamasrv.engine.kv.cache import KVCache
from llamasrv.engine.kv.disk_keys import BLOCK_TOKENS, CELLS, CHECKPOINT, Block, Keys, block_start
from llamasrv.engine.kv.host_cache import State
from llamasrv.engine.kv.slot import CacheSlot
from llamasrv.errors import DecodeError
from llamasrv.native.memory import SequenceMemory
from llamasrv.native.state_blocks import StateBlocks

logger = logging.getLogger("llamasrv.engine")

# A shorter sequence is soon computed again, and a stream of them would only wear the disk.
MIN_TOKENS = 512
# While requests run, saving gets this share of the time, the writing thread's included. The rest waits until they end.
BUSY_SHARE = 0.015
# The share of up to this much time can be spent at once, as after a long step.
MAX_CREDIT_SECONDS = 5
MAX_QUEUED_BYTES = 256 * 2**20
# Reading, decrypting and loading together, until that has been measured.
PRIOR_BYTES_PER_SECOND = 1e9
READ_LEARNING_RATE = 0.3


class DiskTier:
    """`compute_seconds` estimates the time for some tokens of a prompt."""

    def __init__(
        self,
        store: DiskStore,
        identity: str,
        kv_cache: KVCache,
        memory: SequenceMemory,
        blocks: StateBlocks,
        compute_seconds: Callable[[int], float],
    ) -> None:
        self._exact_suffix: bytes | None = None
        self._store, self._identity = store, identity
        self._kv_cache, self._memory, self._blocks = kv_cache, memory, blocks
        self._compute_seconds = compute_seconds
        self._bytes_per_second = PRIOR_BYTES_PER_SECOND
        self._is_saving = True
        self._next_save = 0.0
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._queued: dict[bytes, int] = {}
        """The size of each entry that is on its way to the disk."""
        self._write_seconds = 0.0
        self._writer = threading.Thread(target=self._write_all, name="llamasrv-disk", daemon=True)

    def start(self, invariant_kernels: str | None) -> None:
        """Start the writing thread. Blocks that seeded requests may use are marked with the name of those kernels."""
        self._exact_suffix = invariant_kernels.encode() if invariant_kernels else None
        self._writer.start()
        self._jobs.put(self._store.expire)

    def restore(self, slot: CacheSlot, limit: int, *, exact_only: bool) -> None:
        """Extend a slot that was just claimed up to `limit` tokens, if that is faster than computing them."""
        limit = _storable(slot, limit)
        if limit - slot.length < BLOCK_TOKENS:
            return
        keys, kv_cache = self._keys(slot, limit), self._kv_cache
        suffixes = self._suffixes(exact_only)
        blocks, checkpoint = list(keys.blocks(slot.length, suffixes)), None
        if not kv_cache.kind.can_roll_back_anywhere:
            blocks, checkpoint = _up_to_checkpoint(keys, blocks, slot.length)
        n_tokens = blocks[-1].end - slot.length if blocks else 0
        n_bytes = sum(block.n_bytes for block in blocks) + (self._store.size_of(checkpoint) if checkpoint else 0)
        if not (blocks and self._pays(n_bytes, n_tokens) and kv_cache.reserve(n_tokens)):
            return
        start = perf_counter()
        if checkpoint:
            is_whole = self._load_with_checkpoint(slot, blocks, checkpoint)
        else:
            is_whole = self._load(slot, blocks, exact_only)
        if is_whole:
            self._bytes_per_second *= (
                n_bytes / (perf_counter() - start) / self._bytes_per_second
            ) ** READ_LEARNING_RATE
            self._jobs.put(partial(self._store.touch, keys.lineage(slot.length, self._suffixes(False))))

    def save_while_busy(self, now: float) -> None:
        """Save some of what is new, as far as `BUSY_SHARE` allows."""
        if now >= self._next_save:
            self._next_save = max(self._next_save, now - MAX_CREDIT_SECONDS)
            while now >= self._next_save and sum(list(self._queued.values())) < MAX_QUEUED_BYTES:
                start = perf_counter()
                if not self._save_next():
                    break
                self._next_save += (perf_counter() - start + self._write_seconds) / BUSY_SHARE

    def save_while_idle(self) -> bool:
        """Save one more block, and return whether there may be others."""
        if sum(list(self._queued.values())) >= MAX_QUEUED_BYTES:
            self._jobs.put((written := threading.Event()).set)
            written.wait(0.01)
            return True
        return self._save_next()

    def close(self, *, saves: bool) -> None:
        """Wait until what is queued has been written. With `saves`, queue all that is left first."""
        while saves and self.save_while_idle():
            pass
        self._jobs.put(None)
        self._writer.join()

    def _keys(self, slot: CacheSlot, length: int) -> Keys:
        return Keys(self._store, self._identity, slot.scope, slot.tokens, length)

    def _suffixes(self, exact_only: bool) -> tuple[bytes, ...]:
        exact = (self._exact_suffix,) if self._exact_suffix else ()
        return exact if exact_only else (CELLS, *exact)

    def _pays(self, n_bytes: int, n_tokens: int) -> bool:
        return n_bytes / self._bytes_per_second < self._compute_seconds(n_tokens)

    def _load(self, slot: CacheSlot, blocks: list[Block], are_exact: bool) -> bool:
        """Load blocks up to the first that is damaged, and return whether none was."""
        # Cells then lie in the order of their positions, which a seeded request needs.
        self._kv_cache.trim(slot, blocks[0].start)
        for block in blocks:
            if not self._append(slot, block):
                return False
            self._kv_cache.grow(slot, block.end - slot.length)
            slot.exact = slot.length if are_exact else slot.exact
        return True

    def _load_with_checkpoint(self, slot: CacheSlot, blocks: list[Block], checkpoint: bytes) -> bool:
        """Load all of it, or else leave the slot empty, as cells are of no use without the state that follows them."""
        end = blocks[-1].end
        if (state := self._store.read(checkpoint)) is None:
            return False
        is_loaded = all(self._append(slot, block) for block in blocks)
        if is_loaded and self._memory.write_state(slot.seq, np.frombuffer(state, np.uint8), rewind_to=end):
            self._kv_cache.grow(slot, end - slot.length)
            slot.saved_checkpoint = end
            return True
        self._kv_cache.discard(slot)
        return False

    def _append(self, slot: CacheSlot, block: Block) -> bool:
        data = self._store.read(block.secret)
        if data is not None and self._blocks.append(slot.seq, data, max(block.start, slot.length)):
            return True
        self._store.delete(block.secret)
        return False

    def _save_next(self) -> bool:
        """Queue one slot's next block or checkpoint. Returns whether any slot had one that was not looked at yet."""
        for slot in self._kv_cache.slots if self._is_saving else ():
            if slot.length >= MIN_TOKENS and (length := _storable(slot, slot.length)) >= MIN_TOKENS:
                try:
                    if self._save_block(slot, length) or self._save_checkpoint(slot, length):
                        return True
                except (DecodeError, MemoryError) as error:
                    logger.warning("No more prefixes are saved to disk. %s", error)
                    self._is_saving = False
        return False

    def _save_block(self, slot: CacheSlot, length: int) -> bool:
        if (first := block_start(slot.saved + 1) + BLOCK_TOKENS) > length:
            return False
        keys = self._keys(slot, length)
        for slot.saved in range(first, length + 1, BLOCK_TOKENS):
            if self._save_cells(slot, keys, slot.saved):
                break
        self._jobs.put(partial(self._store.touch, keys.lineage(slot.saved, self._suffixes(False))))
        return True

    def _save_checkpoint(self, slot: CacheSlot, length: int) -> bool:
        """Save the next checkpoint that is a block past the last one. An idle slot's own state counts as one."""
        if self._kv_cache.kind.can_roll_back_anywhere:
            return False
        positions = [*slot.checkpoints, *([] if slot.busy else [slot.length])]
        if not (at := min((at for at in positions if slot.saved_checkpoint + BLOCK_TOKENS <= at <= length), default=0)):
            return False
        keys = self._keys(slot, at)
        slot.saved_checkpoint = keys.latest_checkpoint(at - BLOCK_TOKENS, at) or at
        if slot.saved_checkpoint == at and not self._has(keys.secret(at, CHECKPOINT)):
            self._save_cells(slot, keys, at)
            state = slot.checkpoints[at] if at in slot.checkpoints else self._memory.read_state(slot.seq, partial=True)
            self._queue(keys.secret(at, CHECKPOINT), state)
            self._jobs.put(partial(self._store.touch, keys.lineage(at, (CELLS,))))
        return True

    def _save_cells(self, slot: CacheSlot, keys: Keys, end: int) -> bool:
        """Queue the block that ends at `end`, unless the disk has it. Returns whether it was read."""
        suffixes = self._suffixes(exact_only=bool(self._exact_suffix) and end <= slot.exact)
        if any(self._has(keys.secret(end, suffix)) for suffix in suffixes):
            return False
        cells = self._blocks.read(slot.seq, block_start(end), end)
        if self._pays(cells.nbytes, BLOCK_TOKENS):
            self._queue(keys.secret(end, suffixes[0]), cells)
        else:
            logger.info("No prefixes are saved to disk, as this model computes them faster than they are read.")
            self._is_saving = False
        return True

    def _has(self, secret: bytes) -> bool:
        return secret in self._queued or bool(self._store.size_of(secret))

    def _queue(self, secret: bytes, data: State) -> None:
        def write() -> None:
            start = perf_counter()
            try:
                self._store.write(secret, data.data)
            finally:
                del self._queued[secret]
            self._write_seconds = perf_counter() - start

        self._queued[secret] = data.nbytes
        self._jobs.put(write)

    def _write_all(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except Exception:
                logger.exception("A prefix could not be saved to disk")


def _storable(slot: CacheSlot, length: int) -> int:
    """Return how many of a slot's first `length` tokens come before any image, which cannot be cut into blocks."""
    return min(length, len(slot.tokens), *(span.start for span in slot.spans[:1]))


def _up_to_checkpoint(keys: Keys, whole: list[Block], held: int) -> tuple[list[Block], bytes | None]:
    """Return the blocks up to the latest checkpoint that they reach, with its own last one, and its secret."""
    reach = (whole[-1].end if whole else block_start(held + 1)) + BLOCK_TOKENS
    while at := keys.latest_checkpoint(held + BLOCK_TOKENS - 1, reach):
        if last := keys.block(at, (CELLS,)):
            return [*(block for block in whole if block.end <= last.start), last], keys.secret(at, CHECKPOINT)
        reach = at - 1
    return [], None
