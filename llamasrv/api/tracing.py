"""Attaches a recorder to a model: when the profiler or the server asks, and in any process by `LLAMASRV_TRACE`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from time import perf_counter
from typing import Any
from urllib.parse import quote

from llamasrv import import_seconds
from llamasrv.api import streams
from llamasrv.api.output.processor import OutputProcessor
from llamasrv.api.runtime import Runtime
from llamasrv.engine.output.queue import Delta
from llamasrv.errors import RequestError
from llamasrv.recording.provenance import provenance
from llamasrv.recording.recorder import Read, Recorder

VARIABLE = "LLAMASRV_TRACE"
SUBFOLDERS_VARIABLE = "_LLAMASRV_TRACE_SUBFOLDERS"
"""Set for a program that `profile trace` runs, so that none of its processes replaces another's recording."""

_models_traced = count()


class _FolderInUseError(RequestError):
    pass


def subfolder_name(model_name: str) -> str:
    """Return a model's name as that of a folder."""
    return re.sub(r"^\.", "%2E", quote(model_name, safe="", errors="replace"))


@contextmanager
def record(
    traced: Runtime, folder: Path, load_seconds: float | None = None, shown_options: Mapping[str, Any] | None = None
) -> Iterator[Recorder]:
    """Record all that a model does meanwhile. A full file, or an earlier run's, replaces the older one beside it.

    `shown_options` are those to write into the recording, if not all.
    """
    from filelock import FileLock, Timeout

    engine, model, options = traced.engine, traced.model, traced.options
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / "recording.lock", timeout=0, thread_local=False))
        except Timeout:
            raise _FolderInUseError(f"Something else is recording into {folder}. Choose another folder.") from None
        start = perf_counter()
        origin = provenance(model.path, options) | ({"settings": shown_options} if shown_options else {})
        setup = {"import_seconds": max(import_seconds, default=0), "hash_seconds": perf_counter() - start}
        recorder = Recorder(folder, origin, model.gpu_memory, load_seconds=load_seconds, **setup)
        stack.callback(recorder.close)

        def read(processor: OutputProcessor[Any], deltas: list[Delta], streamed: bool) -> None:
            now = perf_counter()
            for delta in deltas if engine.owns(processor.handle) else ():  # Listeners hear every model of the process.
                sequence_id, end = processor.read_so_far(delta.choice)
                recorder.prompt(sequence_id, processor.handle.sequences[delta.choice].request)
                recorder.read(Read(sequence_id, now, end, streamed))

        streams.listeners.append(read)
        stack.callback(streams.listeners.remove, read)
        stack.enter_context(engine.observed(recorder.step))
        yield recorder


@contextmanager
def record_beside_others(traced: Runtime, folder: Path, load_seconds: float) -> Iterator[Recorder]:
    """As `record`, for a process's first model. Any other, or one that finds the folder in use, gets a subfolder."""
    number, folder = next(_models_traced), folder.expanduser().absolute()
    subfolder = folder / f"{subfolder_name(traced.model.path.stem)[:100]}-{os.getpid()}-{number}"
    is_first = not (number or os.environ.get(SUBFOLDERS_VARIABLE))
    with ExitStack() as stack:
        try:
            recorder = stack.enter_context(record(traced, folder if is_first else subfolder, load_seconds))
        except _FolderInUseError:
            recorder = stack.enter_context(record(traced, subfolder, load_seconds))
        except OSError as error:
            raise RequestError(f"{VARIABLE} names {folder}, which cannot be written: {error.strerror}.") from None
        yield recorder
