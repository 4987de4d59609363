"""Detects the cores, memory and GPUs that this process can use, within a container's limits."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from llamasrv.errors import ClosedError, RequestError
from llamasrv.native import raw

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
CPU_INFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Gpu:
    """A ggml device that layers can be offloaded to: a GPU, or a device of an RPC worker."""

    backend: str
    name: str
    free_bytes: int
    total_bytes: int
    device: str = ""
    """Its name in options such as `device`, for example `CUDA0`."""
    address: int = 0
    """Its `ggml_backend_dev_t` pointer."""
    bus_id: str | None = None
    is_integrated: bool = False

    @property
    def shares_ram(self) -> bool:
        """Whether its memory is the machine's RAM. Metal does not report its GPUs as integrated."""
        return self.is_integrated or self.backend == "MTL"

    @property
    def is_discrete(self) -> bool:
        """Whether it is in this machine, and has memory of its own."""
        return not (self.shares_ram or self.backend == "RPC")


def _cgroup_folders() -> list[Path]:
    """Return this process's control groups and their ancestors, each of which may set a limit. Linux only."""
    if not OWN_CGROUPS.exists():
        return []
    folders = []
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        folders += [CGROUPS / controllers / ancestor for ancestor in (group, *group.parents)]
    return folders


def _read_numbers(folder: Path, *names: str) -> list[int]:
    """Return the numbers in those of the files that exist, skipping `max` and -1, which mean no limit."""
    words = [word for name in names if (folder / name).exists() for word in (folder / name).read_text().split()]
    return [int(word) for word in words if word.isdigit()]


def cpu_quota() -> float | None:
    """Return a container's CPU limit in cores, or None if it has none."""
    # Each is a quota and a period, from cgroup v2's one file or v1's two.
    limits = [_read_numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for folder in _cgroup_folders()]
    return min((limit[0] / limit[1] for limit in limits if len(limit) == 2), default=None)


def usable_cores() -> int:
    """Return the least of the physical cores, the CPU affinity and the CPU quota."""
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    limits = [psutil.cpu_count(logical=False), affinity, cpu_quota()]
    return max(1, int(min((limit for limit in limits if limit), default=1)))


def default_threads() -> int:
    """Return the default of `n_threads`: LLAMASRV_N_THREADS if it is set, or else the usable cores."""
    setting = os.environ.get("LLAMASRV_N_THREADS", "").strip()
    if setting and not (setting.isdecimal() and 0 < int(setting) <= 512):
        raise RequestError(f"LLAMASRV_N_THREADS must be a number from 1 to 512, not {setting!r}.", "n_threads")
    return int(setting) if setting else usable_cores()


def _memory_in_use(cgroup: Path) -> int:
    """Return what all processes of a control group hold, but for cached files, which the kernel can drop."""
    stat = cgroup / "memory.stat"
    counts = dict(line.split() for line in stat.read_text().splitlines()) if stat.exists() else {}
    # In cgroup v1, only the totals include the groups below.
    cached = sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in ("active_file", "inactive_file"))
    used = _read_numbers(cgroup, "memory.current", "memory.usage_in_bytes")
    return used[0] - cached if used else psutil.Process().memory_info().rss


def available_memory() -> int:
    """Return the bytes that could be allocated without swapping or reaching a container's limit."""
    available = psutil.virtual_memory().available
    for folder in _cgroup_folders():
        for limit in _read_numbers(folder, "memory.max", "memory.limit_in_bytes"):
            available = min(available, limit - _memory_in_use(folder))
    return int(max(0, available))


def total_memory() -> int:
    """Return the bytes of RAM, within a container's limit, and of the GPUs that have their own."""
    limits = [
        one for folder in _cgroup_folders() for one in _read_numbers(folder, "memory.max", "memory.limit_in_bytes")
    ]
    cards = sum(card.total_bytes for card in preferred(gpus()) if not card.shares_ram)
    return int(min([psutil.virtual_memory().total, *limits])) + cards


def gpu(address: int) -> Gpu:
    """Describe one of ggml's devices, with its current free memory."""
    props = raw.ggml_backend_dev_props()
    raw.ggml_backend_dev_get_props(address, props)
    return Gpu(
        backend=raw.ggml_backend_reg_name(raw.ggml_backend_dev_backend_reg(address)).decode(),
        name=props.description.decode(),
        free_bytes=props.memory_free,
        total_bytes=props.memory_total,
        device=props.name.decode(),
        address=address,
        bus_id=props.device_id and props.device_id.decode(),
        is_integrated=props.type == raw.GGML_BACKEND_DEVICE_TYPE_IGPU,
    )


def gpus() -> list[Gpu]:
    """Return the local devices that this build of llama.cpp can offload layers to. RPC workers are not included."""
    kinds = raw.GGML_BACKEND_DEVICE_TYPE_GPU, raw.GGML_BACKEND_DEVICE_TYPE_IGPU
    addresses = map(raw.ggml_backend_dev_get, range(raw.ggml_backend_dev_count()))
    found = [address for address in addresses if raw.ggml_backend_dev_type(address) in kinds]
    # A driver's threads and handles do not exist in the child, which would hang or abort.
    if found and raw.library.loaded_in != os.getpid():
        raise ClosedError(
            "The GPU belongs to the parent process, which loaded llama.cpp before it forked. "
            "Start processes with the 'spawn' method, or pass device='none'."
        )
    return list(map(gpu, found))


def preferred(found: list[Gpu]) -> list[Gpu]:
    """Return the GPUs that llama.cpp would use by default.

    Those are the discrete ones, each once even if several backends see it, or else the first backend's integrated ones.
    """
    cards: dict[str, Gpu] = {}
    for card in found:
        if not card.is_integrated:
            cards.setdefault(card.bus_id or card.device, card)
    return list(cards.values()) or [device for device in found if device.backend == found[0].backend]


def cpuinfo_field(*names: str) -> str:
    """Return the first field of /proc/cpuinfo that has one of these names, or "" if there is none or no such file."""
    lines = CPU_INFO.read_text().splitlines() if CPU_INFO.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(names)), "")


def cpu_flags() -> set[str]:
    """Return the processor's instruction sets, by Linux's names."""
    return set(cpuinfo_field("flags", "Features").split())


def build_features() -> list[str]:
    """Return the instruction sets and options that llama.cpp was compiled with, such as `AVX2` and `OPENMP`."""
    return re.findall(r"(\w+) = 1\b", raw.llama_print_system_info().decode())
