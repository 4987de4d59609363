"""The thread that owns the context, and the door through which every other thread reaches it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from weakref import WeakSet

from llamasrv.engine.mailbox import Mailbox
from llamasrv.engine.records import Step
from llamasrv.engine.reply import Reply, Request
from llamasrv.engine.stepper import Stepper
from llamasrv.errors import ClosedError, DecodeError, LlamasrvError
from llamasrv.native import Vocab, _threads
from llamasrv.native._owner import process

logger = logging.getLogger("llamasrv.engine")

on_submit = ContextVar[Callable[[Sequence[Reply]], None] | None]("on_submit", default=None)
"""Sees the jobs that the current task submits, and may raise to refuse them."""


@dataclass(frozen=True)
class Ticket:
    """A request and its choices: where their deltas arrive, and the way to cancel them from any thread."""

    jobs: list[Reply]
    mailbox: Mailbox
    cancel: Callable[[], None]


class Engine:
    def __init__(self, stepper: Stepper, vocab: Vocab) -> None:
        self.stepper = stepper
        self.failure: LlamasrvError | None = None
        """Why the engine takes no more requests, once it does not."""
        self.busy_since: float | None = None
        """When the present step began, on the clock of `Step.start`."""
        self._is_abandoned = False
        self._vocab = vocab
        self._mailboxes = WeakSet[Mailbox]()
        # A SimpleQueue may be written to from a finalizer, which can run in the middle of anything.
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._observers: list[Callable[[Step], None]] = []
        self._door = threading.Lock()
        self._process = process()
        self._ready = threading.Event()
        self._thread = threading.Thread(target=self._run, name="llamasrv-engine", daemon=True)
        self._thread.start()
        self._ready.wait()
        self.check()

    def check(self) -> None:
        if self._process != process():
            raise ClosedError("This LLM belongs to the parent process. Create it after the fork.")
        if self.failure:
            raise type(self.failure)(*self.failure.args)

    def prepare(self, requests: Sequence[Request]) -> Ticket:
        """Build the samplers and matchers on the caller's thread. Each request is one choice of the ticket."""
        self.check()
        mailbox = Mailbox(len(requests))
        jobs = [Reply(request, self._vocab, mailbox, choice) for choice, request in enumerate(requests)]
        return Ticket(jobs, mailbox, partial(self._inbox.put, partial(self._cancel, jobs)))

    def submit(self, *tickets: Ticket) -> None:
        """Queue tickets as one, so that the same step sees them all."""
        self.check()
        jobs, now = [job for ticket in tickets for job in ticket.jobs], perf_counter()
        if hook := on_submit.get():
            hook(jobs)
        for job in jobs:
            job.tally.arrived = now
        with self._door:
            self.check()
            self._mailboxes.update(ticket.mailbox for ticket in tickets)
            self._inbox.put(partial(self._add, jobs))

    def abort(self, failure: LlamasrvError) -> None:
        """End every request and take no more. It does not wait for the engine's thread, which may be stuck."""
        self._stop(failure)
        self._inbox.put(lambda: None)
        # Nothing is added to the set once there is a failure.
        for mailbox in list(self._mailboxes):
            mailbox.close(self.failure)

    def abandon(self, failure: LlamasrvError) -> None:
        """As `abort`, when the engine's thread may never return, so that `close` must not wait for it."""
        self._is_abandoned = True
        self.abort(failure)

    @contextmanager
    def observed(self, observer: Callable[[Step], None]) -> Iterator[None]:
        """Call `observer` with each step's record, on the engine's thread, so it must be brief."""
        with self._door:
            self._observers = [*self._observers, observer]
        try:
            yield
        finally:
            # The last delta is posted before its step's record is made.
            self._between_steps()
            with self._door:
                self._observers = [other for other in self._observers if other is not observer]

    def close(self) -> None:
        if self._process == process():
            self._inbox.put(partial(self._stop, ClosedError("This LLM is closed.")))
            while threading.current_thread() is not self._thread and self._thread.is_alive() and not self._is_abandoned:
                self._thread.join(0.1)

    def _between_steps(self) -> None:
        reached = threading.Event()
        self._inbox.put(reached.set)
        while not self.failure and not reached.wait(0.1):
            pass

    def _add(self, jobs: list[Reply]) -> None:
        for job in jobs:
            if self.failure:
                job.mailbox.close(self.failure)
                continue
            try:
                self.stepper.add(job)
            except Exception as error:
                self._fail([job], error)

    def _fail(self, jobs: list[Reply], error: Exception) -> None:
        """What these jobs computed may be half written, so it is not kept. If this fails too, the engine stops."""
        logger.error("%d replies failed", len(jobs), exc_info=error)
        for job in jobs:
            job.mailbox.close(DecodeError(str(error) or type(error).__name__))
            if job.slot:
                self.stepper.scheduler.pool.discard(job.slot)
            self.stepper.remove(job)

    def _cancel(self, jobs: list[Reply]) -> None:
        for job in jobs:
            self.stepper.remove(job)
            job.mailbox.close()

    def _stop(self, failure: LlamasrvError) -> None:
        with self._door:
            self.failure = self.failure or failure

    def _run(self) -> None:
        try:
            self._start_work()
            self.stepper.warm_up()
            self._ready.set()
            while not self.failure:
                self._turn()
        except BaseException as error:
            if self._ready.is_set():
                logger.exception("The engine stopped")
            self._stop(DecodeError(f"The engine stopped: {error}"))
        finally:
            _threads.end_work()
            self._ready.set()
            self.abort(ClosedError("This LLM is closed."))
            while not self._inbox.empty():
                self._inbox.get()()

    def _start_work(self) -> None:
        if not self.stepper.on_gpu:
            _threads.start_work()

    def _rest(self) -> Callable[[], None]:
        """Leave the cores to the other models until there is an errand."""
        _threads.end_work()
        errand = self._inbox.get()
        self._start_work()
        return errand

    def _turn(self) -> None:
        errand = self._rest() if self.stepper.is_idle else None
        start = self.busy_since = perf_counter()
        if errand:
            errand()
        while not self._inbox.empty():
            self._inbox.get()()
        if not (self.failure or self.stepper.is_idle) and (record := self._step(start)):
            for observer in self._observers:
                try:
                    observer(record)
                except Exception:
                    logger.exception("An observer of steps failed")
            if self.stepper.is_idle and self._inbox.empty():
                with suppress(MemoryError):
                    self.stepper.scheduler.pool.save_ahead()
        self.busy_since = None

    def _step(self, start: float) -> Step | None:
        try:
            return self.stepper.step(start)
        except Exception as error:
            # With no job to blame, the next step would fail in the same way.
            if not self.stepper.scheduler.running:
                raise
            self._fail(list(self.stepper.scheduler.running), error)
            return None
