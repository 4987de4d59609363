"""`doctor`: the usual causes of a slow model, each with its fix."""

from __future__ import annotations

import os
import platform
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal, Unpack

import psutil
from pydantic import Field, with_config

from llamasrv import native
from llamasrv.errors import LibraryError, LlamasrvError, ModelError, RequestError
from llamasrv.models import memory, resolve
from llamasrv.native import _kernels, machine, raw
from llamasrv.native._devices import Placement
from llamasrv.native._files import file_bytes
from llamasrv.native._library import PACKAGE
from llamasrv.native._options import INT32_MAX, STRICT_KEYS, checked
from llamasrv.native.context import ComputeOptions
from llamasrv.native.model import ModelOptions
from llamasrv.profiling import documents
from llamasrv.profiling.documents import Document
from llamasrv.profiling.provenance import provenance

# Linux's name for each instruction set that ggml has kernels for, and ggml's own.
ESSENTIAL = {"avx": "AVX", "avx2": "AVX2", "fma": "FMA", "f16c": "F16C", "asimd": "NEON", "asimddp": "DOTPROD"}
HELPFUL = {"avx512f": "AVX512", "avx512_vnni": "AVX512_VNNI", "avx_vnni": "AVX_VNNI", "i8mm": "MATMUL_INT8"}
DEVICES = Path("/dev")
# What each driver creates there, and the CMake option that builds for it.
GPU_DRIVERS = {"nvidia[0-9]*": ("An NVIDIA GPU", "GGML_CUDA"), "kfd": ("An AMD GPU", "GGML_HIP")}
WATCH_SECONDS = 1.0
MOST_FAULTS_A_SECOND = 50
MOST_SWAPPED_BYTES = 2**24
GIB = memory.GIB


@with_config(STRICT_KEYS)
class DoctorOptions(ModelOptions, ComputeOptions, total=False):
    pid: Annotated[
        int | None,
        Field(default=None, ge=1, le=INT32_MAX, description="A running server, to watch for swapping and page faults."),
    ]


@dataclass(frozen=True)
class Finding:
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
    options["n_threads"] = n_threads = options["n_threads"] or machine.default_threads()
    if options["pid"] and not psutil.pid_exists(options["pid"]):
        raise RequestError(f"There is no process {options['pid']}.", "pid")
    findings, origin = [library := _library(), _threads(n_threads)], None
    if library.status == "problem":
        checks = "instructions", "kernels", "gpu", "memory"
        findings += [Finding(check, "skipped", "Needs the library.") for check in checks]
    else:
        path = None if model is None else resolve(model)
        findings += [_instructions(), _own_kernels(options["own_kernels"]), _gpu(options["n_gpu_layers"])]
        try:
            placement = Placement(options)
        except LlamasrvError as error:
            findings += [_problem("placement", error), Finding("memory", "skipped", "Needs the placement.")]
        else:
            if placement.devices:
                findings.append(Finding("placement", "ok", f"In order: {_described(placement.devices)}."))
            findings.append(_memory(path, options, placement.in_use(options["n_gpu_layers"])))
            origin = provenance(path, options) if path else None
    findings += _watch(n_threads, options["pid"])
    problems = sum(finding.status == "problem" for finding in findings)
    document = documents.new("doctor", provenance=origin, problems=problems, findings=list(map(asdict, findings)))
    if out is not None:
        documents.write(Path(out, "doctor.json"), document)
    return document


def _rebuild(option: str) -> str:
    package = f"{PACKAGE}=={raw.library.package_version}"
    if os.environ.get("LLAMASRV_LIB_PATH"):
        return f"Build the library of LLAMASRV_LIB_PATH again, with -D{option}=ON."
    flags = f"--force-reinstall --no-cache-dir --no-deps --no-binary {PACKAGE}"
    return f'Build llama.cpp here: CMAKE_ARGS="-D{option}=ON" pip install {flags} {package}'


def _problem(check: str, error: LlamasrvError) -> Finding:
    """A message of several sentences ends with the one that gives the fix."""
    detail, _, fix = str(error).rpartition(". ")
    return Finding(check, "problem", f"{detail}.", fix) if detail else Finding(check, "problem", fix)


def _described(gpus: list[machine.Gpu]) -> str:
    return ", ".join(f"{gpu.name} ({gpu.device}, {gpu.free_bytes / GIB:.1f} GiB free)" for gpu in gpus)


def _library() -> Finding:
    try:
        path = raw.library.load()
    except LibraryError as error:
        return _problem("library", error)
    return Finding("library", "ok", f"llama.cpp {raw.library.version} ({raw.ggml_commit().decode()}) at {path}.")


def _threads(n_threads: int) -> Finding:
    cores, quota = machine.usable_cores(), machine.cpu_quota()
    limits = [f"{psutil.cpu_count(logical=False)} physical"]
    limits += [f"{len(os.sched_getaffinity(0))} by affinity"] if hasattr(os, "sched_getaffinity") else []
    limits += [f"{quota:g} by the container's quota"] if quota else []
    detail = f"n_threads is {n_threads}, and usable cores are {cores} ({', '.join(limits)})."
    if n_threads <= cores:
        return Finding("threads", "ok", detail)
    fix = f"Pass --n-threads {cores}, or set neither it nor LLAMASRV_N_THREADS."
    return Finding("threads", "problem", f"{detail} Threads spin, so one without a core stalls them all.", fix)


def _instructions() -> Finding:
    built = machine.build_features()
    if not (flags := machine.cpu_flags()):
        return Finding("instructions", "skipped", f"Only Linux lists the CPU's. The build has {' '.join(built)}.")
    lacking = [name for flag, name in (ESSENTIAL | HELPFUL).items() if flag in flags and name not in built]
    if not lacking:
        return Finding("instructions", "ok", f"The build has {' '.join(built)}.")
    detail, fix = f"This CPU has {', '.join(lacking)}, but the build does not.", _rebuild("GGML_NATIVE")
    if set(lacking).isdisjoint(ESSENTIAL.values()):
        return Finding("instructions", "note", f"{detail} Prompts may be faster with them.", fix)
    cause = "Whatever runs on the CPU is much slower without them. Prebuilt CUDA wheels are made this way."
    return Finding("instructions", "problem", f"{detail} {cause}", f"{fix} (keep a GPU's option, as -DGGML_CUDA=ON)")


def _own_kernels(wanted: bool) -> Finding:
    if reason := _kernels.why_unsuited():
        return Finding("kernels", "skipped", f"llamasrv's own kernels do not apply here. {reason}")
    if not wanted:
        fix = "Set neither --own-kernels nor LLAMASRV_OWN_KERNELS."
        return Finding("kernels", "note", "llamasrv's own kernels are switched off, and would be faster here.", fix)
    build = _kernels.runnable_builds()[0]
    try:
        _kernels.load(build)
    except LlamasrvError as error:
        return _problem("kernels", error)
    return Finding("kernels", "ok", f"On the CPU, llamasrv's own take over Q8_0 weights and f16 attention, in {build}.")


def _gpu(n_gpu_layers: int | None) -> Finding:
    if gpus := machine.gpus():
        names = _described(gpus)
        if n_gpu_layers != 0:
            return Finding("gpu", "ok", f"{names}.")
        fix = "Set neither --n-gpu-layers nor LLAMASRV_N_GPU_LAYERS, and all the layers that fit go there."
        return Finding("gpu", "problem", f"n_gpu_layers is 0, which leaves {names} unused.", fix)
    present = [driver for pattern, driver in GPU_DRIVERS.items() if any(DEVICES.glob(pattern))]
    present += [("Apple's GPU", "GGML_METAL")] if (sys.platform, platform.machine()) == ("darwin", "arm64") else []
    if not present:
        return Finding("gpu", "ok", "None found, so models run on the CPU.")
    name, option = present[0]
    detail = f"{name} is present, but llama.cpp sees none: it was built without {option}, or the GPU is hidden from it."
    fix = f"Check the driver, and CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES. {_rebuild(option)}"
    return Finding("gpu", "problem", detail, _rebuild(option) if option == "GGML_METAL" else fix)


def _memory(path: Path | None, options: DoctorOptions, gpus: list[machine.Gpu]) -> Finding:
    available = machine.available_memory()
    if path is None:
        return Finding("memory", "skipped", f"{available / GIB:.1f} GiB is available. Name a model to see if it fits.")
    try:
        with native.Model(path, vocab_only=True) as header:
            per_token = memory.kv_bytes_per_token(header.metadata, options["type_k"], options["type_v"])
    except ModelError as error:
        return Finding("memory", "problem", str(error), "Download or convert the model again.")
    n_ctx = options["n_ctx"] or memory.SHORTEST_USEFUL_CONTEXT
    weights, cache = file_bytes(path), per_token * n_ctx
    on_gpus = sum(max(0, gpu.free_bytes - memory.GPU_MARGIN) for gpu in gpus)
    room = f"{available / GIB:.2f} GiB of RAM" + (f" and {on_gpus / GIB:.2f} GiB on the GPU" if gpus else "")
    detail = (
        f"The weights take {weights / GIB:.2f} GiB and a context of {n_ctx} tokens {cache / GIB:.2f} GiB, of {room}."
    )
    fix = "Use a smaller model or quantization, lower --n-ctx, or pass --type-k q8_0 --type-v q8_0."
    if weights + cache > available + on_gpus:
        return Finding("memory", "problem", f"{detail} It will not load, or will read the disk for each token.", fix)
    if gpus and weights + cache > on_gpus:
        return Finding("memory", "problem", f"{detail} Some layers will run on the CPU, and set the pace.", fix)
    return Finding("memory", "ok", detail)


def _counter(path: Path, name: str) -> int:
    """A number from one of Linux's tables of names and numbers, or 0 where there is none."""
    lines = path.read_text(errors="replace").splitlines() if path.exists() else []
    return next((int(line.split()[1]) for line in lines if line.startswith(name)), 0)


def _major_faults(pid: int | None) -> int:
    if pid is None:
        return _counter(Path("/proc/vmstat"), "pgmajfault ")
    # The twelfth field, counting from after the second: the command's name, which may hold anything.
    stat = Path(f"/proc/{pid}/stat")
    return int(stat.read_bytes().rpartition(b")")[2].split()[9]) if stat.exists() else 0


def _watch(n_threads: int, pid: int | None) -> Iterator[Finding]:
    """What the machine does while this process sleeps."""
    swapped_in, faults = psutil.swap_memory().sin, _major_faults(pid)
    psutil.cpu_percent(percpu=True)
    time.sleep(WATCH_SECONDS)
    loads = psutil.cpu_percent(percpu=True)
    swapped_in, faults = psutil.swap_memory().sin - swapped_in, _major_faults(pid) - faults
    if sys.platform == "linux":
        yield _swapping(swapped_in, 1024 * _counter(Path(f"/proc/{pid}/status"), "VmSwap:") if pid else 0)
        yield _faulting(faults / WATCH_SECONDS, f"Process {pid}" if pid else "This machine")
    else:
        yield from (Finding(check, "skipped", "Measured on Linux only.") for check in ("swap", "page faults"))
    # The watched server's own work would look like a neighbour's.
    if not pid:
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(loads))
        yield _neighbours([load / 100 for index, load in enumerate(loads) if index in allowed], n_threads)


def _swapping(read_back: int, held: int) -> Finding:
    detail = f"{read_back / 2**20 / WATCH_SECONDS:.0f} MiB a second are being read back from swap"
    detail += f", and the process has {held / 2**20:.0f} MiB there." if held else "."
    if max(read_back, held) <= MOST_SWAPPED_BYTES:
        return Finding("swap", "ok", detail)
    return Finding("swap", "problem", detail, "Free memory, use a smaller model or --n-ctx, or pass --mlock.")


def _faulting(rate: float, who: str) -> Finding:
    detail = f"{who} waits for the disk in {rate:.0f} major page faults a second."
    if rate <= MOST_FAULTS_A_SECOND:
        return Finding("page faults", "ok", detail)
    fix = (
        "Unless a model is loading now, its weights are being evicted. Free memory, use a smaller one, or pass --mlock."
    )
    return Finding("page faults", "problem", detail, fix)


def _neighbours(loads: list[float], n_threads: int) -> Finding:
    busy = sum(loads)
    detail = f"Other processes keep {busy:.1f} of {len(loads)} logical CPUs busy."
    # More threads than CPUs is the finding about threads, and no fault of the neighbours.
    if min(n_threads, len(loads)) <= (free := round(len(loads) - busy)):
        return Finding("load", "ok", detail)
    fix = f"Stop them, or pass --n-threads {free}." if free else "Stop them. If one is your server, give its --pid."
    return Finding("load", "problem", f"{detail} Too few are left for n_threads={n_threads}.", fix)
