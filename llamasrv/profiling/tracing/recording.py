"""Reads the files that `llamasrv.recording.recorder` writes."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired

from pydantic import ConfigDict, ValidationError, with_config
from typing_extensions import TypedDict

from llamasrv._options import adapter, request_error
from llamasrv.engine.stats import Step
from llamasrv.errors import RequestError
from llamasrv.profiling import documents
from llamasrv.profiling.schemas import Provenance
from llamasrv.recording.observations import Cores, Likeness
from llamasrv.recording.recorder import FILE, OLDER_FILE, GpuMemory, Read


class Header(TypedDict):
    """The first line of a recording."""

    id: str
    provenance: Provenance
    load_seconds: NotRequired[float | None]
    import_seconds: NotRequired[float]
    hash_seconds: NotRequired[float]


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
    prompts: NotRequired[list[Likeness]]
    cores: NotRequired[Cores]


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
    """The peak of each GPU."""
    prompts: dict[int, Likeness] = field(default_factory=dict)
    cores: list[tuple[float, Cores]] = field(default_factory=list)
    """For each page, the seconds of its forward passes and how the cores were used."""

    def extend(self, later: Recording) -> None:
        """Append the recording of a later load of the same model."""
        # Another process numbers its sequences from the start again.
        shift = 1 + max(work.job for step in self.steps for work in step.work)
        for step in later.steps:
            self.steps.append(step._replace(work=tuple(work._replace(job=work.job + shift) for work in step.work)))
        self.reads += [read._replace(job=read.job + shift) for read in later.reads]
        self.prompts |= {job + shift: likeness for job, likeness in later.prompts.items()}
        for name in ("cores", "lost", "launch", "overlap"):
            setattr(self, name, getattr(self, name) + getattr(later, name))


def recordings_in(folder: Path) -> list[Path]:
    """Return the folder itself if it has a recording, or else those of its subfolders that have, the largest first."""
    if not folder.is_dir() or (folder / FILE).exists():
        return [folder]
    files = sorted(folder.glob(f"*/{FILE}"), key=lambda file: -file.stat().st_size)
    return [file.parent for file in files] or [folder]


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
        recording.prompts |= {likeness.job: likeness for likeness in page.get("prompts", ())}
        recording.cores += [(sum(step.decode for step in page["steps"]), page["cores"])] if "cores" in page else []
        recording.launch += page.get("launch", 0)
        recording.overlap += page.get("overlap", 0)
        for name, sizes in page.get("gpu_memory", {}).items():
            recording.gpu_memory[name] = max(sizes, recording.gpu_memory.get(name, sizes))
    if not recording.steps:
        raise RequestError(f"{path} holds no steps yet. Nothing was generated while it recorded.")
    return recording


def load_program(folder: Path) -> tuple[Recording, dict[str, float], int, list[Path]]:
    """Load all that a program's most recorded model did, over its loads that followed one another.

    Returns that, the seconds that the program spent on llamasrv besides, the number of loads, and the other recordings.
    """
    files = {path: _read(path / FILE) for path in recordings_in(folder)}
    used = {path: load(path) for path, (_, pages) in files.items() if any(page["steps"] for page in pages)}
    model = next(iter(files.values()))[0]["provenance"]["model_sha256"]
    same = [path for path, (header, _) in files.items() if header["provenance"]["model_sha256"] == model]
    first, *later = sorted(used.keys() & same, key=lambda path: used[path].steps[0].start) or same[:1]
    joined = used.pop(first, None) or load(first)
    for path in later:
        if used[path].steps[0].start > joined.steps[-1].end:
            joined.extend(used.pop(path))
    besides = {
        "importing llamasrv": max(header.get("import_seconds", 0) for header, _ in files.values()),
        "loading": sum(header.get("load_seconds") or 0 for header, _ in files.values()),
        "the profiler": sum(header.get("hash_seconds", 0) for header, _ in files.values()),
        "other models": sum(step.end - step.start for other in used.values() for step in other.steps),
    }
    return joined, besides, len(same), list(used)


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
