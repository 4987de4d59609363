"""`doctor`: checks for the usual causes of a slow model, and gives the fix for each."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Unpack

import psutil
from pydantic import Field

from llamasrv import native
from llamasrv._options import INT32_MAX, checked, only
from llamasrv.api.options import LLMOptions
from llamasrv.errors import LibraryError, LlamasrvError, ModelError, RequestError
from llamasrv.install.backends import unused_gpu
from llamasrv.loading.files import find
from llamasrv.loading.fitting import MIN_USEFUL_CONTEXT
from llamasrv.loading.memory import GIB, Machine
from llamasrv.loading.options import LoadOptions
from llamasrv.loading.plan import LoadPlan, plan
from llamasrv.models import resolve
from llamasrv.native import raw
from llamasrv.native.context import ComputeOptions
from llamasrv.native.devices import machine
from llamasrv.native.devices.placement import Placement
from llamasrv.native.kernels import build, timing
from llamasrv.native.model import model_options
from llamasrv.profiling import documents
from llamasrv.profiling.documents import Document
from llamasrv.profiling.tracing.timeline import NATIVE
from llamasrv.profiling.tracing.trace import trace
from llamasrv.recording.provenance import provenance

# Linux's name for each instruction set that ggml has kernels for, and ggml's own.
ESSENTIAL = {"avx": "AVX", "avx2": "AVX2", "fma": "FMA", "f16c": "F16C", "asimd": "NEON", "asimddp": "DOTPROD"}
HELPFUL = {"avx512f": "AVX512", "avx512_vnni": "AVX512_VNNI", "avx_vnni": "AVX_VNNI", "i8mm": "MATMUL_INT8"}
WATCH_SECONDS = 1.0
MAX_FAULTS_PER_SECOND = 50
MAX_SWAPPED_BYTES = 2**24
# The load under which a GPU's idle time is measured, and the share above which the host counts as the limit.
HOST_WORKLOAD = {"requests": 32, "max_tokens": 32, "n_parallel": 32}
MAX_IDLE_SHARE = 0.1


class DoctorOptions(LoadOptions, total=False):
    """The settings to check."""

    pid: Annotated[
        int | None,
        Field(default=None, ge=1, le=INT32_MAX, description="A running server, to watch for swapping and page faults."),
    ]


@dataclass(frozen=True)
class Check:
    """The result of one check."""

    check: str
    status: Literal["ok", "note", "problem", "skipped"]
    detail: str
    fix: str | None = None


def doctor(
    model: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    **options: Unpack[DoctorOptions],
) -> Document:
    """Check this machine and these settings; with `model`, also whether it fits. `out` gets doctor.json."""
    options = checked(DoctorOptions, options)
    n_threads = options["n_threads"] or machine.default_threads()
    if options["pid"] and not psutil.pid_exists(options["pid"]):
        raise RequestError(f"There is no process {options['pid']}.", "pid")
    findings, origin, chosen = [library := _check_library(), _check_threads(n_threads)], None, None
    if library.status == "problem":
        checks = "instructions", "kernels", "gpu", "memory"
        findings += [Check(check, "skipped", "Needs the library.") for check in checks]
    else:
        path = None if model is None else resolve(model)
        kernels = _check_kernels(options["own_kernels"])
        findings += [_check_instructions(), kernels, _check_gpu(options["n_gpu_layers"])]
        try:
            placement = Placement(options)
        except LlamasrvError as error:
            findings += [_problem("placement", error), Check("memory", "skipped", "Needs the placement.")]
        else:
            if placement.devices:
                findings.append(Check("placement", "ok", f"In order: {_describe_gpus(placement.devices)}."))
            fit, chosen = _check_memory(model, options)
            findings.append(fit)
            if path and fit.status == kernels.status == "ok" and not placement.devices:
                findings.append(_check_nodes(path, options))
            elif path and fit.status == "ok" and placement.in_use(options["n_gpu_layers"]):
                findings.append(_check_host(path, options))
            origin = provenance(path, {**options, "n_threads": n_threads}) if path else None
    findings += _watch(n_threads, options["pid"])
    problems = sum(finding.status == "problem" for finding in findings)
    document = documents.new("doctor", provenance=origin, problems=problems, findings=list(map(asdict, findings)))
    document["plan"] = chosen.document() if chosen else None
    if out is not None:
        documents.write(Path(out, "doctor.json"), document)
    return document


def _rebuild_advice() -> str:
    if os.environ.get("LLAMASRV_LIB_PATH"):
        return "Build the library of LLAMASRV_LIB_PATH again, with -DGGML_NATIVE=ON."
    return "Compile llama.cpp for this machine: llamasrv install-backend --from-source"


def _problem(check: str, error: LlamasrvError) -> Check:
    """Turn an error into a finding. In a message of several sentences, the last one gives the fix."""
    detail, _, fix = str(error).rpartition(". ")
    return Check(check, "problem", f"{detail}.", fix) if detail else Check(check, "problem", fix)


def _describe_gpus(gpus: list[machine.Gpu]) -> str:
    return ", ".join(f"{gpu.name} ({gpu.device}, {gpu.free_bytes / GIB:.1f} GiB free)" for gpu in gpus)


def _check_library() -> Check:
    try:
        path = raw.library.load()
    except LibraryError as error:
        return _problem("library", error)
    return Check("library", "ok", f"llama.cpp {raw.library.version} ({raw.ggml_commit().decode()}) at {path}.")


def _check_threads(n_threads: int) -> Check:
    cores, quota = machine.usable_cores(), machine.cpu_quota()
    limits = [f"{psutil.cpu_count(logical=False)} physical"]
    limits += [f"{len(os.sched_getaffinity(0))} by affinity"] if hasattr(os, "sched_getaffinity") else []
    limits += [f"{quota:g} by the container's quota"] if quota else []
    detail = f"n_threads is {n_threads}, and usable cores are {cores} ({', '.join(limits)})."
    if n_threads <= cores:
        return Check("threads", "ok", detail)
    fix = f"Pass --n-threads {cores}, or set neither it nor LLAMASRV_N_THREADS."
    return Check("threads", "problem", f"{detail} The others gain nothing, and stall llama.cpp's kernels.", fix)


def _check_instructions() -> Check:
    built = machine.build_features()
    if not (flags := machine.cpu_flags()):
        return Check("instructions", "skipped", f"Only Linux lists the CPU's. The build has {' '.join(built)}.")
    lacking = [name for flag, name in (ESSENTIAL | HELPFUL).items() if flag in flags and name not in built]
    if not lacking:
        return Check("instructions", "ok", f"The build has {' '.join(built)}.")
    detail, fix = f"This CPU has {', '.join(lacking)}, but the build does not.", _rebuild_advice()
    if set(lacking).isdisjoint(ESSENTIAL.values()):
        return Check("instructions", "note", f"{detail} Prompts may be faster with them.", fix)
    cause = "Whatever runs on the CPU is much slower without them. Prebuilt CUDA wheels are made this way."
    return Check("instructions", "problem", f"{detail} {cause}", fix)


def _check_kernels(wanted: bool) -> Check:
    if not (builds := build.runnable_builds()):
        return Check("kernels", "skipped", f"llamasrv's own kernels do not apply here. {build.UNSUPPORTED}")
    if not wanted:
        fix = "Set neither --own-kernels nor LLAMASRV_OWN_KERNELS."
        return Check("kernels", "note", "llamasrv's own kernels are switched off, and would be faster here.", fix)
    try:
        # Where no build compiles, loading the simplest gives the reason.
        library = build.default_library() or build.KernelLibrary(builds[-1])
    except LlamasrvError as error:
        return _problem("kernels", error)
    return Check("kernels", "ok", f"On the CPU, llamasrv's own compute matmul and attention, in {library.build}.")


def _check_nodes(path: Path, options: DoctorOptions) -> Check:
    """Run one token through the model, and say which of its nodes our kernels took."""
    compute: Any = {**only(ComputeOptions, options), "n_ctx": 8}
    try:
        with native.Model(path, **model_options({**options, "mmap": True})) as model:
            context = model.context(**compute, n_seq=1)
            batch = native.Batch(context)
            batch.add([0], seq=0, position=0, outputs=1)
            context.decode(batch)
    except LlamasrvError as error:
        return Check("nodes", "skipped", str(error))
    executor = context.executor
    if not (executor and (counts := executor.counts())):
        return Check("nodes", "skipped", "The kernels saw no node of this model.")
    listed = ", ".join(f"{kind} {taken} and {declined}" for kind, (taken, declined) in counts.items())
    detail = f"Nodes of one pass that llamasrv's kernels took and declined: {listed}."
    library = executor.library
    types = library.load_types(model.bytes_by_type)
    speeds = [f"{raw.ggml_type_name(type_).decode()} {timing.speedup(library, type_):.1f}" for type_ in types]
    if speeds:
        detail += f" Times as fast as llama.cpp's matmul, as measured in {timing.folder()}: {', '.join(speeds)}."
    if context.has_own_matmul:
        return Check("nodes", "ok", detail)
    fix = (
        "Ours need Q4_K_M or another type in docs/internals/kernels.md, without --repack. "
        "Delete that folder to measure again."
    )
    return Check("nodes", "note", f"{detail} llama.cpp multiplies most of the weights.", fix)


def _check_host(path: Path, options: DoctorOptions) -> Check:
    """Generate under load, and say how much of the time the GPU waited for the host."""
    settings: Any = {name: value for name, value in only(LLMOptions, options).items() if name not in ("lora", "mmproj")}
    try:
        traced = trace(path, **settings | HOST_WORKLOAD | {"n_ctx": options["n_ctx"] or MIN_USEFUL_CONTEXT})
    except LlamasrvError as error:
        return Check("host", "skipped", str(error))
    if not (device := traced["device"]):
        return Check("host", "skipped", "No layer fits a GPU.")
    detail = f"With {HOST_WORKLOAD['requests']} requests at once: {device['summary']}"
    if device["idle_share"] <= MAX_IDLE_SHARE:
        return Check("host", "ok", detail)
    longest = max((row for row in traced["phases"] if row["phase"] not in NATIVE), key=lambda row: row["ms"])
    fix = (
        "A larger model would cost little more. To go faster with this one, give the process more or faster cores, "
        "or run several replicas on the GPU."
    )
    return Check("host", "note", f"{detail} The host limits the speed, most by {longest['phase']}.", fix)


def _check_gpu(n_gpu_layers: int | None) -> Check:
    if gpus := machine.gpus():
        names = _describe_gpus(gpus)
        if n_gpu_layers != 0:
            return Check("gpu", "ok", f"{names}.")
        fix = "Set neither --n-gpu-layers nor LLAMASRV_N_GPU_LAYERS, and all the layers that fit go there."
        return Check("gpu", "problem", f"n_gpu_layers is 0, which leaves {names} unused.", fix)
    if message := unused_gpu():
        return _problem("gpu", LibraryError(message))
    return Check("gpu", "ok", "None found, so models run on the CPU.")


def _check_memory(model: str | os.PathLike[str] | None, options: DoctorOptions) -> tuple[Check, LoadPlan | None]:
    on = Machine.detect(options)
    if model is None:
        detail = f"{on.ram / GIB:.1f} GiB is available. Name a model to see if it fits."
        return Check("memory", "skipped", detail), None
    try:
        chosen = plan(find(model, options), options, on)
    except ModelError as error:
        return _problem("memory", error), None
    gpu = f", and {chosen.need.gpu / GIB:.2f} GiB on the GPU" if chosen.need.gpu else ""
    ram = f"{chosen.need.ram / GIB:.2f} of {on.ram / GIB:.2f} GiB of RAM"
    detail = f"With {chosen.layout.n_ctx} tokens of context it takes up to {ram}{gpu}."
    if chosen.fits == "no":
        detail += " It will not load, or will read the disk for each token."
    elif chosen.fits != "GPU" and on.placement.devices and options["n_gpu_layers"] is None:
        detail += " Some layers will run on the CPU, and set the pace."
    else:
        return Check("memory", "ok", detail), chosen
    fix = "Use a smaller model or quantization, lower --n-ctx, or pass --type-k q8_0 --type-v q8_0."
    return Check("memory", "problem", detail, fix), chosen


def _counter(path: Path, name: str) -> int:
    """Read a number from one of Linux's tables of names and numbers, or 0 where there is none."""
    lines = path.read_text(errors="replace").splitlines() if path.exists() else []
    return next((int(line.split()[1]) for line in lines if line.startswith(name)), 0)


def _major_faults(pid: int | None) -> int:
    if pid is None:
        return _counter(Path("/proc/vmstat"), "pgmajfault ")
    # The twelfth field, counting from after the second: the command's name, which may hold anything.
    stat = Path(f"/proc/{pid}/stat")
    return int(stat.read_bytes().rpartition(b")")[2].split()[9]) if stat.exists() else 0


def _watch(n_threads: int, pid: int | None) -> Iterator[Check]:
    """Check swapping, page faults and CPU load while this process sleeps."""
    swapped_in, faults = psutil.swap_memory().sin, _major_faults(pid)
    psutil.cpu_percent(percpu=True)
    time.sleep(WATCH_SECONDS)
    loads = psutil.cpu_percent(percpu=True)
    swapped_in, faults = psutil.swap_memory().sin - swapped_in, _major_faults(pid) - faults
    if sys.platform == "linux":
        yield _check_swap(swapped_in, 1024 * _counter(Path(f"/proc/{pid}/status"), "VmSwap:") if pid else 0)
        yield _check_page_faults(faults / WATCH_SECONDS, f"Process {pid}" if pid else "This machine")
    else:
        yield from (Check(check, "skipped", "Measured on Linux only.") for check in ("swap", "page faults"))
    # The watched server's own work would look like another process's load.
    if not pid:
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(loads))
        yield _check_load([load / 100 for index, load in enumerate(loads) if index in allowed], n_threads)


def _check_swap(read_back: int, held: int) -> Check:
    detail = f"{read_back / 2**20 / WATCH_SECONDS:.0f} MiB a second are being read back from swap"
    detail += f", and the process has {held / 2**20:.0f} MiB there." if held else "."
    if max(read_back, held) <= MAX_SWAPPED_BYTES:
        return Check("swap", "ok", detail)
    return Check("swap", "problem", detail, "Free memory, use a smaller model or --n-ctx, or pass --mlock.")


def _check_page_faults(rate: float, who: str) -> Check:
    detail = f"{who} waits for the disk in {rate:.0f} major page faults a second."
    if rate <= MAX_FAULTS_PER_SECOND:
        return Check("page faults", "ok", detail)
    fix = (
        "Unless a model is loading now, its weights are being evicted. Free memory, use a smaller one, or pass --mlock."
    )
    return Check("page faults", "problem", detail, fix)


def _check_load(loads: list[float], n_threads: int) -> Check:
    busy = sum(loads)
    detail = f"Other processes keep {busy:.1f} of {len(loads)} logical CPUs busy."
    # More threads than CPUs is the finding about threads, and no fault of other processes.
    if min(n_threads, len(loads)) <= (free := round(len(loads) - busy)):
        return Check("load", "ok", detail)
    fix = (
        f"Stop them. If you cannot, and own_kernels is off, pass --n-threads {free}."
        if free
        else "Stop them. If one is your server, give its --pid."
    )
    return Check("load", "problem", f"{detail} Too few are left for n_threads={n_threads}.", fix)
