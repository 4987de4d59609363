"""Finds GPUs by their drivers' files, whether or not this build of llama.cpp can use them."""

from __future__ import annotations

import ctypes
import os
import platform
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(os.environ.get("SYSTEMROOT", "/")) if sys.platform == "win32" else Path("/")


class Card(NamedTuple):
    """A kind of GPU."""

    name: str
    backends: tuple[str, ...]
    """The backends of llama.cpp that can drive it, best first."""


NVIDIA = Card("An NVIDIA GPU", ("cuda", "vulkan"))
AMD = Card("An AMD GPU", ("rocm", "vulkan"))
INTEL = Card("An Intel GPU", ("vulkan",))
APPLE = Card("Apple's GPU", ("metal",))

_DRIVER_FILES = {
    NVIDIA: ("dev/nvidia[0-9]*", "usr/lib/wsl/lib/libcuda.so*", "System32/nvcuda.dll"),
    AMD: ("dev/kfd", "System32/amdhip64*.dll"),
}
_PCI_VENDORS = {"0x1002": AMD, "0x8086": INTEL}
# Intel's integrated graphics always have this address, and are seldom faster than the processor that they are part of.
_INTEL_INTEGRATED = "0000:00:02.0"
_CUDA_RUNTIMES = (
    ("cudart64_13.dll", "cudart64_12.dll", "cudart64_110.dll")
    if sys.platform == "win32"
    else ("libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0")
)


def cards() -> list[Card]:
    """Return the kinds of GPU that this machine has, best first."""
    if (sys.platform, platform.machine()) == ("darwin", "arm64"):
        return [APPLE]
    found = [card for card, patterns in _DRIVER_FILES.items() if any(any(ROOT.glob(one)) for one in patterns)]
    # A container sees all of its host's devices in /sys, and only its own in /dev.
    for node in sorted(ROOT.glob("dev/dri/renderD*")):
        vendor = ROOT / "sys/class/drm" / node.name / "device/vendor"
        if vendor.is_file() and vendor.parent.resolve().name != _INTEL_INTEGRATED:
            found += filter(None, [_PCI_VENDORS.get(vendor.read_text().strip())])
    return list(dict.fromkeys(found))


def cuda_runtimes() -> list[tuple[int, int]]:
    """Return the major and minor version of each CUDA runtime library that loads, newest first."""
    versions = []
    for name in _CUDA_RUNTIMES:
        try:
            runtime = ctypes.CDLL(name, winmode=0)  # On Windows, this searches PATH.
        except OSError:
            continue
        version = ctypes.c_int()
        if runtime.cudaRuntimeGetVersion(ctypes.byref(version)) == 0:
            versions.append((version.value // 1000, version.value % 1000 // 10))
    return versions
