"""`flame`: samples a workload or a running process with py-spy, native frames included, for a flame graph."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Annotated, Any, Unpack

import psutil
from pydantic import Field

from llamasrv import errors
from llamasrv._options import INT32_MAX, StrictDict, checked, only
from llamasrv._progress import progress
from llamasrv.errors import LlamasrvError, RequestError
from llamasrv.models import DEFAULT_MODEL, resolve
from llamasrv.profiling import documents
from llamasrv.profiling.documents import Document
from llamasrv.profiling.flamegraph import stacks
from llamasrv.profiling.flamegraph.viewer import MAX_FUNCTIONS, viewer_page
from llamasrv.profiling.options import refuse_never_used
from llamasrv.profiling.report import charts, save
from llamasrv.profiling.schemas import Flame, Stack
from llamasrv.profiling.workload import Workload, WorkloadOptions, refuse_unused, run_program
from llamasrv.recording.provenance import provenance

DENIED = re.compile(r"permission denied|operation not permitted|requires root|access is denied", re.IGNORECASE)
PTRACE_FIX = (
    "py-spy may not read the process, because ptrace is denied. Run this command with sudo, or allow it with "
    "`sudo sysctl kernel.yama.ptrace_scope=0`. In Docker, add `--cap-add SYS_PTRACE`; in Kubernetes, add SYS_PTRACE "
    "to securityContext.capabilities. `llamasrv profile trace` needs no ptrace."
)


class PySpyOptions(StrictDict, total=False):
    """What py-spy samples, and how often."""

    pid: Annotated[
        int | None, Field(default=None, ge=1, le=INT32_MAX, description="Sample this process, not a workload.")
    ]
    seconds: Annotated[int, Field(default=10, ge=1, le=3600, description="How long to sample the process of --pid.")]
    rate: Annotated[int, Field(default=50, ge=1, le=1000, description="Samples a second. Each pauses the process.")]


class FlameOptions(PySpyOptions, WorkloadOptions, total=False):
    """All the options of `flame`."""


def flame(
    model: str | os.PathLike[str] | None = None,
    *,
    command: Sequence[str] | None = None,
    recording: str | os.PathLike[str] | None = None,
    against: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    **options: Unpack[FlameOptions],
) -> Document:
    """Sample a workload on `model`, the Python program `command` or the process `pid`, or read a `recording`.

    That is an earlier flame.json or its folder, and `against` is another to show the difference from. `out` gets
    flame.json, flame.html, flame.svg, flame.speedscope.json, report.html and, with `against`, flame.difference.svg.
    """
    before = None if against is None else stacks.without_idle_threads(_read(against)["stacks"])
    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)
    found = _load_or_sample(model, command, recording, options)
    kept = stacks.without_idle_threads(found["stacks"])
    document = documents.new("flame", **_summary(kept, found["stacks"]), difference=None, **found)
    if before:
        document["difference"] = {
            "shares": stacks.changes(stacks.shares(before), stacks.shares(kept)),
            "functions": stacks.changes(stacks.self_shares(before), stacks.self_shares(kept))[:MAX_FUNCTIONS],
            "stacks": before,
        }
    if out is not None:
        folder = Path(out)
        documents.write(folder / "flame.speedscope.json", stacks.speedscope(kept, found["rate"]))
        documents.write_text(folder / "flame.svg", charts.flamegraph(kept))
        documents.write_text(folder / "flame.html", viewer_page(document))
        if before:
            documents.write_text(folder / "flame.difference.svg", charts.flamegraph(kept, before))
    return save(document, out)


def _load_or_sample(model: Any, command: Sequence[str] | None, recording: Any, given: FlameOptions) -> Document:
    refuse_never_used(given)
    options = checked(FlameOptions, given)
    if command is not None:
        unused = {name: value for name, value in given.items() if name != "rate"}
        refuse_unused({"model": model, "recording": recording, **unused}, "a command")
        return _sample_command(command, options["rate"])
    if recording is not None:
        refuse_unused({"model": model, **given}, "a recording")
        return _read(recording)
    if options["pid"]:
        refuse_unused({"model": model, **only(WorkloadOptions, given)}, "pid")
        return _sample_process(options["pid"], options["seconds"], options["rate"])
    if given.get("seconds"):
        raise RequestError("seconds goes with pid. A workload's length is max_tokens.", "seconds")
    return _sample_workload(resolve(model or DEFAULT_MODEL), options)


def _read(given: str | os.PathLike[str]) -> Document:
    path = Path(given)
    stored = documents.read(path / "flame.json" if path.is_dir() else path, "flame", Flame)
    return {name: stored.get(name) for name in ("provenance", "workload", "rate", "stacks")}


def _summary(kept: list[Stack], all_samples: list[Stack]) -> Document:
    threads = {stack["thread"]: [s for s in all_samples if s["thread"] == stack["thread"]] for stack in kept}
    functions = list(stacks.self_shares(kept).items())[:MAX_FUNCTIONS]
    return {
        "samples": stacks.total(kept),
        "shares": stacks.shares(kept),
        "threads": {name: stacks.shares(thread_stacks) for name, thread_stacks in threads.items()},
        "functions": [{"name": name, "share": share} for name, share in functions],
    }


def _sample_workload(model: Path, options: FlameOptions) -> Document:
    """Sample a workload. py-spy starts the process itself, because most systems allow ptrace of a child only."""
    with tempfile.TemporaryDirectory() as folder:
        task_file = Path(folder, "order.json")
        task_file.write_text(json.dumps([str(model), only(WorkloadOptions, options)]))
        sampled = _run_py_spy(
            options["rate"], ["--", sys.executable, "-m", "llamasrv.profiling.workload", str(task_file)]
        )
        outcome = json.loads(task_file.read_bytes())
    if "error" in outcome:
        raise getattr(errors, outcome["error"]["kind"], errors.ModelError)(outcome["error"]["message"])
    if "provenance" not in outcome:
        raise LlamasrvError("The workload's process died. Run `llamasrv profile trace` to see why.")
    generating = [stack for stack in sampled if _is_generating(stack)]
    if not generating:
        raise RequestError("The workload ended before the first sample. Raise max_tokens or rate.")
    return {**outcome, "workload": only(Workload, options), "rate": options["rate"], "stacks": generating}


def _is_generating(stack: Stack) -> bool:
    """Return whether a stack is part of generation, and not of importing, loading or closing."""
    if stack["thread"] != stacks.ENGINE:
        return "generate (llamasrv/profiling/workload.py)" in stack["frames"]
    names = {frame.partition(" (")[0].rpartition(".")[2] for frame in stack["frames"]}
    return "step" in names or ("_iterate" in names and stacks.kind(stack["frames"]) != "waiting")


def _sample_process(pid: int, seconds: int, rate: int) -> Document:
    if not psutil.pid_exists(pid):
        raise RequestError(f"There is no process {pid}.", "pid")
    sampled = _run_py_spy(rate, ["--pid", str(pid), "--duration", str(seconds)], seconds)
    if not sampled:
        raise RequestError(f"Process {pid} gave no samples. Is it still running?", "pid")
    origin = None
    # Another process's settings cannot be read, but its model can be seen if it is mapped.
    with suppress(psutil.Error, OSError):
        models = sorted(region.path for region in psutil.Process(pid).memory_maps() if region.path.endswith(".gguf"))
        origin = provenance(Path(max(models, key=os.path.getsize)), {}) if models else None
    return {"provenance": origin, "workload": None, "rate": rate, "stacks": sampled}


def _sample_command(command: Sequence[str], rate: int) -> Document:
    if isinstance(command, str) or not (command and shutil.which(command[0])):
        raise RequestError(f"Cannot run {command!r}. Give a Python program, such as: python app.py", "command")
    with tempfile.TemporaryDirectory() as folder:
        folded = Path(folder, "stacks.txt")
        run_program([*_py_spy_command(rate, folded), "--", *command])
        if not (sampled := _read_folded(folded)):
            raise LlamasrvError("There are no samples; py-spy's message is above. The command must be Python itself.")
    return {"provenance": None, "workload": None, "rate": rate, "stacks": sampled}


def _py_spy_command(rate: int, output: Path) -> list[str]:
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
    if program is None:
        raise LlamasrvError("py-spy is not installed. Run: pip install py-spy")
    flags = ["--native", "--idle", "--threads", "--nolineno", "--format", "raw", "--rate", str(rate)]
    return [program, "record", *flags, "--output", str(output)]


def _read_folded(path: Path) -> list[Stack]:
    return stacks.parse(path.read_text(encoding="utf-8", errors="replace")) if path.exists() else []


def _run_py_spy(rate: int, target: list[str], seconds: int | None = None) -> list[Stack]:
    """Run py-spy on `target`, which is the end of its command line, and return the stacks."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        folded = Path(folder, "stacks.txt")
        command = [*_py_spy_command(rate, folded), *target]
        with (
            progress("Sampling stacks", seconds or 1) as done,
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as spy,
        ):
            start = monotonic()
            while spy.poll() is None:
                elapsed = monotonic() - start
                # A workload's length is not known, so its bar only approaches the end.
                done(elapsed if seconds else elapsed / (elapsed + 5))
                with suppress(subprocess.TimeoutExpired):
                    spy.wait(0.5)
        if sampled := _read_folded(folded):
            return sampled
        log.seek(0)
        output = " ".join(log.read().decode(errors="replace").split())
    if DENIED.search(output):
        raise LlamasrvError(PTRACE_FIX)
    if spy.returncode:
        raise LlamasrvError(f"py-spy failed: {output[-500:]}")
    return []
