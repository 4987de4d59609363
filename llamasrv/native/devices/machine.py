"""What this process may use of the machine, and what the loaded llama.cpp can use."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from llamasrv.errors import RequestError
from llamasrv.native import raw

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
CPU_INFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Gpu:
    backend: str
    name: str
    free_bytes: int
    total_bytes: int
    device: str = ""
    """What options call it, such as `CUDA0`."""
    address: int = 0
    bus_id: str | None = None
    is_integrated: bool = False


def _cgroup_folders() -> list[Path]:
    """This process's control groups and their ancestors, each of which may set a limit. Linux only."""
    if not OWN_CGROUPS.exists():
        return []
    folders = []
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        folders += [CGROUPS / controllers / ancestor for ancestor in (group, *group.parents)]
    return folders


def _numbers(folder: Path, *names: str) -> list[int]:
    """The positive numbers in those of the files that exist. No limit is written as `max` or -1."""
    words = [word for name in names if (folder / name).exists() for word in (folder / name).read_text().split()]
    return [int(word) for word in words if word.isdigit()]


def cpu_quota() -> float | None:
    """The cores' worth of time that a container allows, if it sets a limit."""
    limits = [_numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for folder in _cgroup_folders()]
    return min((limit[0] / limit[1] for limit in limits if len(limit) == 2), default=None)


def usable_cores() -> int:
    """The least of physical cores, affinity and quota: one spinning thread too many stalls all the others."""
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    limits = [psutil.cpu_count(logical=False), affinity, cpu_quota()]
    return max(1, int(min((limit for limit in limits if limit), default=1)))


def default_threads() -> int:
    setting = os.environ.get("LLAMASRV_N_THREADS", "").strip()
    if setting and not (setting.isdecimal() and 0 < int(setting) <= 512):
        raise RequestError(f"LLAMASRV_N_THREADS must be a number from 1 to 512, not {setting!r}.", "n_threads")
    return int(setting) if setting else usable_cores()


def available_memory() -> int:
    """Bytes that could be allocated without swapping or meeting a container's limit."""
    own = psutil.Process().memory_info().rss
    limits = [n - own for folder in _cgroup_folders() for n in _numbers(folder, "memory.max", "memory.limit_in_bytes")]
    return int(max(0, min([psutil.virtual_memory().available, *limits])))


def gpu(address: int) -> Gpu:
    """One of ggml's devices, as it is now."""
    facts = raw.ggml_backend_dev_props()
    raw.ggml_backend_dev_get_props(address, facts)
    return Gpu(
        backend=raw.ggml_backend_reg_name(raw.ggml_backend_dev_backend_reg(address)).decode(),
        name=facts.description.decode(),
        free_bytes=facts.memory_free,
        total_bytes=facts.memory_total,
        device=facts.name.decode(),
        address=address,
        bus_id=facts.device_id and facts.device_id.decode(),
        is_integrated=facts.type == raw.GGML_BACKEND_DEVICE_TYPE_IGPU,
    )


def gpus() -> list[Gpu]:
    """This machine's devices that this build of llama.cpp can offload layers to. RPC workers are never among them."""
    kinds = raw.GGML_BACKEND_DEVICE_TYPE_GPU, raw.GGML_BACKEND_DEVICE_TYPE_IGPU
    addresses = map(raw.ggml_backend_dev_get, range(raw.ggml_backend_dev_count()))
    return [gpu(address) for address in addresses if raw.ggml_backend_dev_type(address) in kinds]


def preferred(found: list[Gpu]) -> list[Gpu]:
    """llama.cpp's own choice: each card once, though several backends see it; or else the integrated GPUs."""
    cards: dict[str, Gpu] = {}
    for one in found:
        if not one.is_integrated:
            cards.setdefault(one.bus_id or one.device, one)
    return list(cards.values()) or [one for one in found if one.backend == found[0].backend]


def cpu_fact(*names: str) -> str:
    """From Linux's description of the processor. Empty on other systems."""
    lines = CPU_INFO.read_text().splitlines() if CPU_INFO.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(names)), "")


def cpu_flags() -> set[str]:
    """The processor's instruction sets, by Linux's names."""
    return set(cpu_fact("flags", "Features").split())


def build_features() -> list[str]:
    """The instruction sets and options that llama.cpp was compiled with, such as `AVX2` and `OPENMP`."""
    return re.findall(r"(\w+) = 1\b", raw.llama_print_system_info().decode())
