"""The engine: one thread that owns the context and runs steps, and the commands that other threads send to it."""

from __future__ import annotations

import logging
import threading
from collections import abc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from weakref import WeakSet

from llamasrv.engine.diffusion import DiffusionStepper
from llamasrv.engine.output.queue import OutputQueue
from llamasrv.engine.request import Request
from llamasrv.engine.sequence import Sequence
from llamasrv.engine.spec.controller import SpeculationController
from llamasrv.engine.stats import EngineLimits, EngineStats, SequenceUsage, Step
from llamasrv.engine.step import Stepper
from llamasrv.errors import ClosedError, DecodeError, LlamasrvError
from llamasrv.native.runtime import threadpool
from llamasrv.native.runtime.handles import process

logger = logging.getLogger("llamasrv.engine")


@dataclass(frozen=True)
class RequestHandle:
    """A request and its choices: where their deltas arrive, and the way to cancel them from any thread."""

    sequences: list[Sequence]
    """One for each choice. Once submitted they are the engine's, and other threads use the methods below."""
    output_queue: OutputQueue
    cancel: Callable[[], None]

    @property
    def ids(self) -> list[int]:
        """The id under which each choice appears in step records."""
        return [sequence.id for sequence in self.sequences]

    def usage(self) -> list[SequenceUsage]:
        """Return each choice's counts and times as of its latest delta."""
        return list(self.output_queue.usage.values())


class Engine:
    """Runs steps on a thread of its own. Any thread may call its methods."""

    def __init__(self, stepper: Stepper | DiffusionStepper, max_model_len: int) -> None:
        context = stepper.context
        self.limits = EngineLimits(context.n_ctx, max_model_len, context.n_batch, stepper.n_seq)
        self.context_options = context.options
        self.has_own_matmul = context.has_own_matmul
        """Whether llamasrv's kernels multiply most of the weights."""
        self.n_draft_params = sum(p.n_params for p in stepper.speculation.proposers) if stepper.speculation else 0
        """The parameters of its draft models."""
        self._stepper = stepper
        self.failure: LlamasrvError | None = None
        """Why the engine takes no more requests, once it does not."""
        self.busy_since: float | None = None
        """When the present step began, on the clock of `Step.start`."""
        self._is_abandoned = False
        self._vocab = context.model.vocab
        self._is_on_cpu = not context.model.gpus
        self._output_queues = WeakSet[OutputQueue]()
        # A SimpleQueue may be written to from a finalizer, which can run in the middle of anything.
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._observers: list[Callable[[Step], None]] = []
        self._submit_lock = threading.Lock()
        self._process = process()
        self._ready = threading.Event()
        self._thread = threading.Thread(target=self._run, name="llamasrv-engine", daemon=True)
        self._thread.start()
        self._ready.wait()
        self.check()

    def check(self) -> None:
        """Raise if the engine has stopped, or belongs to the parent process."""
        if self._process != process():
            raise ClosedError("This LLM belongs to the parent process. Create it after the fork.")
        if self.failure:
            raise type(self.failure)(*self.failure.args)

    def prepare(self, requests: abc.Sequence[Request]) -> RequestHandle:
        """Build the sequences, with their grammars, on the caller's thread. Each request is a choice."""
        self.check()
        output_queue = OutputQueue(len(requests))
        sequences = [Sequence(request, self._vocab, output_queue, choice) for choice, request in enumerate(requests)]
        return RequestHandle(sequences, output_queue, partial(self._commands.put, partial(self._cancel, sequences)))

    def submit(self, *handles: RequestHandle) -> None:
        """Queue prepared requests together, so that the same step sees them all."""
        self.check()
        sequences, now = [sequence for handle in handles for sequence in handle.sequences], perf_counter()
        for sequence in sequences:
            sequence.stats.arrived = now
        with self._submit_lock:
            self.check()
            self._output_queues.update(handle.output_queue for handle in handles)
            self._commands.put(partial(self._add, sequences))

    def stats(self) -> EngineStats:
        """Return the present load. It does not wait for the step under way, so counts may be of either side of it."""
        return self._stepper.stats()

    def owns(self, handle: RequestHandle) -> bool:
        """Return whether `handle` was submitted to this engine."""
        return handle.output_queue in self._output_queues

    @contextmanager
    def speculating_with(self, other: SpeculationController | None) -> Iterator[None]:
        """Use another controller meanwhile, or none, for a benchmark. The engine must be idle at both ends."""
        self.wait_for_step()
        speculation, self._stepper.speculation = self._stepper.speculation, other
        try:
            yield
        finally:
            self.wait_for_step()
            self._stepper.speculation = speculation

    def abort(self, failure: LlamasrvError) -> None:
        """End every request and take no more. It does not wait for the engine's thread, which may be stuck."""
        self._stop(failure)
        self._commands.put(lambda: None)
        # Nothing is added to the set once there is a failure.
        for output_queue in list(self._output_queues):
            output_queue.close(self.failure)

    def abandon(self, failure: LlamasrvError) -> None:
        """As `abort`, when the engine's thread may never return, so that `close` must not wait for it."""
        self._is_abandoned = True
        self.abort(failure)

    @contextmanager
    def observed(self, observer: Callable[[Step], None]) -> Iterator[None]:
        """Call `observer` with each step's record, on the engine's thread, so it must be brief."""
        with self._submit_lock:
            self._observers = [*self._observers, observer]
        try:
            yield
        finally:
            # A step posts its deltas before its record is made, so the observer may still lack the last record.
            self.wait_for_step()
            with self._submit_lock:
                self._observers = [other for other in self._observers if other is not observer]

    def close(self) -> None:
        """Stop after the present step, end every request with `ClosedError`, and join the thread."""
        if self._process == process():
            self._commands.put(partial(self._stop, ClosedError("This LLM is closed.")))
            while threading.current_thread() is not self._thread and self._thread.is_alive() and not self._is_abandoned:
                self._thread.join(0.1)

    def wait_for_step(self) -> None:
        """Wait until the present step has ended and the commands queued so far have run."""
        reached = threading.Event()
        self._commands.put(reached.set)
        while not self.failure and not reached.wait(0.1):
            pass

    def _add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if self.failure:
                sequence.output_queue.close(self.failure)
                continue
            try:
                self._stepper.add(sequence)
            except Exception as error:
                self._fail([sequence], error)

    def _fail(self, sequences: list[Sequence], error: Exception) -> None:
        """End `sequences` with an error. If this fails too, the engine stops."""
        logger.error("%d replies failed", len(sequences), exc_info=error)
        for sequence in sequences:
            sequence.output_queue.close(DecodeError(str(error) or type(error).__name__))
            self._stepper.remove(sequence, is_damaged=True)

    def _cancel(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._stepper.remove(sequence)
            sequence.output_queue.close()

    def _stop(self, failure: LlamasrvError) -> None:
        with self._submit_lock:
            self.failure = self.failure or failure

    def _run(self) -> None:
        try:
            self._claim_cores()
            self._stepper.warm_up()
            self._ready.set()
            while not self.failure:
                self._iterate()
            # After a failure the KV cache may hold anything, so only a regular close saves it.
            self._stepper.close(saves=isinstance(self.failure, ClosedError))
        except BaseException as error:
            if self._ready.is_set():
                logger.exception("The engine stopped")
            self._stop(DecodeError(f"The engine stopped: {error}"))
        finally:
            threadpool.end_work()
            self._ready.set()
            self.abort(ClosedError("This LLM is closed."))
            while not self._commands.empty():
                self._commands.get()()

    def _claim_cores(self) -> None:
        if self._is_on_cpu:
            threadpool.start_work()

    def _wait_for_command(self) -> Callable[[], None]:
        """Block until there is a command, leaving the cores to other models meanwhile."""
        threadpool.end_work()
        while self._commands.empty() and self._stepper.work_while_idle():
            pass
        command = self._commands.get()
        self._claim_cores()
        return command

    def _iterate(self) -> None:
        """Run the queued commands, then one step if there is work."""
        command = self._wait_for_command() if self._stepper.is_idle else None
        start = self.busy_since = perf_counter()
        if command:
            command()
        while not self._commands.empty():
            self._commands.get()()
        if not (self.failure or self._stepper.is_idle) and (record := self._step(start)):
            for observer in self._observers:
                try:
                    observer(record)
                except Exception:
                    logger.exception("An observer of steps failed")
        self.busy_since = None

    def _step(self, start: float) -> Step | None:
        try:
            return self._stepper.step(start)
        except Exception as error:
            # With no running sequence to remove, the next step would fail in the same way.
            if not self._stepper.running:
                raise
            self._fail(list(self._stepper.running), error)
            return None
