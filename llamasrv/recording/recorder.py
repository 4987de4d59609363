"""Writes an engine's steps, and when callers got their tokens, into a file. It holds times and counts, no text.

The file is JSON Lines: a header, then a page of records for each flush.
"""

from __future__ import annotations

import json
import logging
import threading
import uuid
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from llamasrv.engine.request import Request
from llamasrv.engine.stats import Step
from llamasrv.recording.observations import CoreWatch, PromptHistory

logger = logging.getLogger("llamasrv.profiling")

FORMAT = {"format": "llamasrv.recording", "version": 1}
FILE = "recording.jsonl"
OLDER_FILE = "recording.older.jsonl"
FLUSH_SECONDS = 0.5
# If the disk stalls for this many records, later ones are counted and dropped.
MAX_PENDING = 8192
MAX_FILE_BYTES = 2**24
# A step is stored up to this field. `launch` and `overlap` are stored only as sums over a page.
STORED_STEP_FIELDS = Step._fields.index("launch")

GpuMemory = dict[str, tuple[int, int]]
"""For each GPU, the bytes in use and in all."""


class Read(NamedTuple):
    """The moment when a caller had the tokens of sequence `job`, parsed, up to the position `end`."""

    job: int
    time: float
    end: int
    streamed: bool


class Recorder:
    """Writes a recording on a thread of its own. The engine and the callers only append to queues."""

    def __init__(
        self,
        folder: Path,
        origin: dict[str, Any],
        gpu_memory: Callable[[], GpuMemory] = dict,
        **setup_seconds: float | None,
    ) -> None:
        self.called: float | None = None
        self._gpu_memory = gpu_memory
        self._path = folder / FILE
        header = {**FORMAT, "id": uuid.uuid4().hex, "provenance": origin, **setup_seconds}
        self._history, self._cores = PromptHistory(), CoreWatch()
        self._requests: deque[tuple[int, Request]] = deque()
        self._known: set[int] = set()
        self._header = json.dumps(header, default=str) + "\n"
        self._steps: deque[Step] = deque()
        self._reads: deque[Read] = deque()
        self._lost = 0
        self._stopping = threading.Event()
        self._start_file()
        self._thread = threading.Thread(target=self._run, name="llamasrv-recorder", daemon=True)
        self._thread.start()

    def step(self, step: Step) -> None:
        """Queue an engine step. Runs on the engine's thread."""
        if len(self._steps) < MAX_PENDING:
            self._steps.append(step)
        else:
            self._lost += 1

    def read(self, read: Read) -> None:
        """Queue the delivery of some outputs. Runs on the caller's thread."""
        if len(self._reads) < MAX_PENDING:
            self._reads.append(read)

    def prompt(self, job: int, request: Request) -> None:
        """Queue a sequence's request, unless that was done before. Runs on the caller's thread."""
        if job not in self._known and len(self._requests) < MAX_PENDING:
            if len(self._known) > 16 * MAX_PENDING:
                self._known.clear()
            self._known.add(job)
            self._requests.append((job, request))

    def close(self) -> None:
        self._stopping.set()
        if self._thread is not threading.current_thread():  # A finalizer may run on any thread.
            self._thread.join()

    def _start_file(self) -> None:
        if self._path.exists():
            self._path.replace(self._path.with_name(OLDER_FILE))
        # Renamed into place, so that a reader never finds a file without its header.
        (scratch := self._path.with_suffix(".partial")).write_bytes(self._header.encode())
        scratch.replace(self._path)
        self._size = 0

    def _run(self) -> None:
        try:
            while not self._stopping.wait(FLUSH_SECONDS):
                self._flush()
            self._flush()
        except OSError as error:
            logger.error("The trace stops here, because %s cannot be written: %s", self._path, error.strerror)

    def _flush(self) -> None:
        steps = [self._steps.popleft() for _ in range(len(self._steps))]
        reads = [self._reads.popleft() for _ in range(len(self._reads))]
        prompts = [self._history.compare(*self._requests.popleft()) for _ in range(len(self._requests))]
        cores = self._cores.read()
        if steps or reads or prompts:
            if self._size > MAX_FILE_BYTES:
                self._start_file()
            stored = [step[:STORED_STEP_FIELDS] for step in steps]
            page: dict[str, Any] = {"steps": stored, "reads": reads, "called": self.called, "lost": self._lost}
            page |= {"prompts": prompts, "cores": cores}
            if gpu_memory := self._gpu_memory():
                launch, overlap = sum(step.launch for step in steps), sum(step.overlap for step in steps)
                page |= {"launch": launch, "overlap": overlap, "gpu_memory": gpu_memory}
            self.called = None
            with self._path.open("ab") as file:
                self._size += file.write(json.dumps(page, separators=(",", ":")).encode() + b"\n")
