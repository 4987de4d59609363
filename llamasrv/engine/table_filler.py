"""Fills the shared table of token recycling, by having an idle model answer everyday prompts."""

from __future__ import annotations

import logging
from collections.abc import Callable
from time import perf_counter

from llamasrv._cache import announce
from llamasrv.engine.output.queue import OutputQueue
from llamasrv.engine.request import Request
from llamasrv.engine.sequence import Sequence
from llamasrv.engine.spec.proposers.recycling import SHARED_SCOPE, RecyclingProposer
from llamasrv.engine.spec.table_file import N_ENTRIES, TableFile
from llamasrv.engine.step import Stepper
from llamasrv.native.devices.activity import Activity
from llamasrv.native.speculative.recycling import Table

logger = logging.getLogger("llamasrv.engine")

# A table is full at either. For SmolLM2-360M, each doubling of the tokens adds about 0.025 to the acceptance rate.
MAX_TOKENS = 2**17
MAX_SECONDS = 1800
IDLE_SECONDS = 30
SAVE_SECONDS = 60
# A request that arrives waits for one forward pass of about this many tokens.
MAX_SEQUENCES = 24
# An idle prefix up to this long, which is soon computed again, gives up its slot. Longer ones are never touched.
MAX_EVICTED_TOKENS = 512


class TableFiller:
    """An `IdleTask`. Its sequences run in free cells of the KV cache, and leave nothing there."""

    def __init__(
        self, stepper: Stepper, proposer: RecyclingProposer, request: Callable[[int], Request], *, is_polite: bool
    ) -> None:
        """`request` makes the request of each number. If it `is_polite`, it runs only on an otherwise idle machine."""
        self._stepper = stepper
        self._proposer = proposer
        self._request = request
        self._activity = Activity() if is_polite else None
        self._file = TableFile(stepper.context.model)
        self._has_failed = False

    def delay(self) -> float | None:
        if self._is_done:
            return None
        if self._activity:
            self._activity.start()
        return IDLE_SECONDS

    def run(self, is_interrupted: Callable[[], bool]) -> None:
        activity, progress = self._activity, self._proposer.progress
        if self._is_done or (activity and (activity.is_busy() or activity.is_on_battery())):
            return
        table = self._proposer.shared = self._proposer.shared or Table(N_ENTRIES)
        if not activity:
            announce(f"Filling the token recycling table, once. It takes up to {MAX_SECONDS // 60} minutes.")
        tokens_before, saved_at = progress.tokens, progress.seconds
        try:
            while not (self._is_done or is_interrupted() or (activity and activity.is_busy())) and self._step():
                if progress.seconds >= saved_at + SAVE_SECONDS:
                    self._file.save(table, progress)
                    saved_at = progress.seconds
        except Exception:
            logger.exception("Filling the token recycling table failed")
            self._has_failed = True
        finally:
            for sequence in [*self._stepper.scheduler.waiting, *self._stepper.running]:
                self._stepper.remove(sequence)
            self._free_slots()
        if progress.tokens > tokens_before:
            saving = self._file.save(table, progress)
            logger.info("The token recycling table has %d of %d tokens.", min(progress.tokens, MAX_TOKENS), MAX_TOKENS)
            if not activity:
                saving.join()

    @property
    def _is_done(self) -> bool:
        progress = self._proposer.progress
        return self._has_failed or progress.tokens >= MAX_TOKENS or progress.seconds >= MAX_SECONDS

    def _step(self) -> bool:
        """Run one step, with one more sequence if that fits. Returns False if nothing can run."""
        start, progress = perf_counter(), self._proposer.progress
        self._free_slots()
        if len(self._stepper.running) < MAX_SEQUENCES and not self._stepper.scheduler.waiting:
            request = self._request(progress.prompts)
            if self._make_room(len(request.prompt.tokens) + request.max_tokens):
                sequence = Sequence(request, self._stepper.context.model.vocab, OutputQueue(1), 0)
                sequence.may_draft = False
                self._stepper.add(sequence)
                progress.prompts += 1
        if self._stepper.is_idle or not (record := self._stepper.step(start)):
            return False
        progress.tokens += sum(work.produced for work in record.work)
        progress.seconds += perf_counter() - start
        return True

    def _make_room(self, cells: int) -> bool:
        """Return whether a slot and `cells` are free, beside all that the running sequences may come to need."""
        kv_cache = self._stepper.scheduler.kv_cache
        cells += sum(sequence.max_length - sequence.computed for sequence in self._stepper.running)
        idle = sorted((slot for slot in kv_cache.slots if not slot.busy), key=lambda slot: slot.length)
        if not idle or idle[0].length > MAX_EVICTED_TOKENS or kv_cache.used + cells > kv_cache.capacity:
            return False
        kv_cache.offload(idle[0])
        kv_cache.trim(idle[0], 0)
        return True

    def _free_slots(self) -> None:
        kv_cache = self._stepper.scheduler.kv_cache
        for slot in kv_cache.slots:
            if slot.scope is SHARED_SCOPE and not slot.busy:
                kv_cache.trim(slot, 0)
