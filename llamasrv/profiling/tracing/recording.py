"""Records an engine's steps, and when callers got their tokens, into a file. It holds times and counts, no text.

The file is JSON Lines: a header, then one `Page` for each flush.
"""

from __future__ import annotations

import json
import logging
import re
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, NotRequired

from filelock import FileLock, Timeout
from pydantic import ConfigDict, ValidationError, with_config
from typing_extensions import TypedDict

from llamasrv import LLM
from llamasrv._options import adapter, request_error
from llamasrv.api import streams
from llamasrv.api.llm import engine_of
from llamasrv.api.output_processor import OutputProcessor
from llamasrv.engine.output.queue import Delta
from llamasrv.engine.stats import Step
from llamasrv.errors import RequestError
from llamasrv.native import internals
from llamasrv.profiling import documents
from llamasrv.profiling.provenance import provenance
from llamasrv.profiling.schemas import Provenance

logger = logging.getLogger("llamasrv.profiling")

FILE = "recording.jsonl"
OLDER_FILE = "recording.older.jsonl"
FLUSH_SECONDS = 0.5
# If the disk stalls for this many records, later ones are counted and dropped.
MAX_PENDING = 8192
MAX_FILE_BYTES = 2**24
# The format has a step's first fields. Those for a GPU are summed over the page.
STORED_STEP_FIELDS = Step._fields.index("launch")

GpuMemory = dict[str, tuple[int, int]]
"""For each GPU, the bytes in use and in all."""


class Read(NamedTuple):
    """The moment when a caller had the tokens of sequence `job`, parsed, up to the position `end`."""

    job: int
    time: float
    end: int
    streamed: bool


class Header(TypedDict):
    """The first line of a recording."""

    id: str
    provenance: Provenance


@with_config(ConfigDict(allow_inf_nan=False))
class Page(TypedDict):
    """One later line: the records since the previous flush."""

    steps: list[Step]
    reads: list[Read]
    called: float | None
    lost: int
    launch: NotRequired[float]
    overlap: NotRequired[float]
    gpu_memory: NotRequired[GpuMemory]


@dataclass
class Recording:
    """The contents of a recording's pages, joined."""

    provenance: dict[str, Any]
    steps: list[Step] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    called: float | None = None
    """When a workload made its first call. A server's recording starts with its first request instead."""
    lost: int = 0
    launch: float = 0
    overlap: float = 0
    gpu_memory: GpuMemory = field(default_factory=dict)
    """At its highest."""


class Recorder:
    """Writes a recording on a thread of its own. The engine and the callers only append to queues."""

    def __init__(self, folder: Path, origin: dict[str, Any], gpu_memory: Callable[[], GpuMemory] = dict) -> None:
        self.called: float | None = None
        self._gpu_memory = gpu_memory
        self._path = folder / FILE
        self._header = json.dumps(documents.new("recording", id=uuid.uuid4().hex, provenance=origin)) + "\n"
        self._steps: deque[Step] = deque()
        self._reads: deque[tuple[int, float, int, bool]] = deque()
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

    def read(self, processor: OutputProcessor[Any], deltas: list[Delta], streamed: bool) -> None:
        """Queue the delivery of some outputs. Runs on the caller's thread."""
        now = perf_counter()
        for delta in deltas:
            if len(self._reads) < MAX_PENDING:
                sequence_id, end = processor.read_so_far(delta.choice)
                self._reads.append((sequence_id, now, end, streamed))

    def close(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _start_file(self) -> None:
        if self._path.exists():
            self._path.replace(self._path.with_name(OLDER_FILE))
        documents.write_text(self._path, self._header)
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
        if steps or reads:
            if self._size > MAX_FILE_BYTES:
                self._start_file()
            stored = [step[:STORED_STEP_FIELDS] for step in steps]
            page: dict[str, Any] = {"steps": stored, "reads": reads, "called": self.called, "lost": self._lost}
            if gpu_memory := self._gpu_memory():
                launch, overlap = sum(step.launch for step in steps), sum(step.overlap for step in steps)
                page |= {"launch": launch, "overlap": overlap, "gpu_memory": gpu_memory}
            self.called = None
            with self._path.open("ab") as file:
                self._size += file.write(json.dumps(page, separators=(",", ":")).encode() + b"\n")


@contextmanager
def record(llm: LLM, folder: Path) -> Iterator[Recorder]:
    """Record all that `llm` does meanwhile. A full file, or an earlier run's, replaces the older one beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / "recording.lock", timeout=0))
        except Timeout:
            raise RequestError(f"Something else is recording into {folder}. Choose another folder.") from None
        recorder = Recorder(folder, provenance(llm.model.path, llm.options), partial(internals.gpu_memory, llm.model))
        stack.callback(recorder.close)

        def read(processor: OutputProcessor[Any], deltas: list[Delta], streamed: bool) -> None:
            if engine_of(llm).owns(processor.handle):  # Listeners hear every model of the process.
                recorder.read(processor, deltas, streamed)

        streams.listeners.append(read)
        stack.callback(streams.listeners.remove, read)
        stack.enter_context(engine_of(llm).observed(recorder.step))
        yield recorder


def load(path: Path) -> Recording:
    """Load a recording from its file or folder. A folder includes the older file if that is of the same run."""
    header, pages = _read(path / FILE if path.is_dir() else path)
    if (older := path / OLDER_FILE).exists():
        older_header, older_pages = _read(older)
        pages = older_pages + pages if older_header["id"] == header["id"] else pages
    recording = Recording(header["provenance"])
    for page in pages:
        recording.steps += page["steps"]
        recording.reads += page["reads"]
        recording.called = recording.called or page["called"]
        recording.lost = page["lost"]
        recording.launch += page.get("launch", 0)
        recording.overlap += page.get("overlap", 0)
        for name, sizes in page.get("gpu_memory", {}).items():
            recording.gpu_memory[name] = max(sizes, recording.gpu_memory.get(name, sizes))
    if not recording.steps:
        raise RequestError(f"{path} holds no steps yet. Send the server a request first.")
    return recording


def _read(path: Path) -> tuple[documents.Document, list[Page]]:
    first, *lines = re.split(rb"\r\n?|\n", documents.read_bytes(path))
    header, pages = documents.parse(first, str(path), "recording", Header), []
    for index, line in enumerate(lines, 1):
        try:
            pages += [adapter(Page).validate_json(line)] if line.strip() else []
        except ValidationError as error:
            # A last line without its end is being written, or was when the server was killed.
            if index < len(lines):
                problem = request_error(error.errors())
                raise RequestError(f"{path} is damaged at line {index + 1} ({problem}). Record it again.") from None
    return header, pages
