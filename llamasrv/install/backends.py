"""llama.cpp's backends: which suit this machine, which wheels are published for each, and how each is compiled."""

from __future__ import annotations

import sys
from typing import NamedTuple

from llamasrv.native.devices import hardware, machine


class Backend(NamedTuple):
    """How to compile llama.cpp for one kind of device."""

    title: str
    option: str | None
    """Its CMake option."""
    compiler: str | None
    """A program that compiling it needs, beside a C++ compiler."""
    toolkit: str | None
    """What provides that program."""


# The best comes first.
BACKENDS = {
    "cuda": Backend("CUDA", "GGML_CUDA", "nvcc", "the CUDA toolkit"),
    "rocm": Backend("ROCm", "GGML_HIP", "hipcc", "ROCm"),
    "metal": Backend("Metal", "GGML_METAL", "xcrun", "Xcode's command line tools"),
    "vulkan": Backend("Vulkan", "GGML_VULKAN", "glslc", "the Vulkan SDK"),
    "cpu": Backend("the CPU", None, None, None),
}
# The versions of CUDA for which llama-cpp-python's README lists wheels.
_CUDA_WHEELS = (11, 8), (12, 1), (12, 2), (12, 3), (12, 4), (12, 5), (13, 0), (13, 2)


def suitable_backends() -> list[str]:
    """Return the backends that this machine's hardware calls for, best first."""
    possible = {"cpu", *(name for card in hardware.cards() for name in card.backends)}
    return [name for name in BACKENDS if name in possible]


def wheel_variants(backend: str) -> list[str]:
    """Return the folders of the wheel index in which a backend's wheel could run here, best first."""
    if backend == "cuda":
        # These wheels do not contain the CUDA runtime, so they must match one that is installed.
        return [variant for version in hardware.cuda_runtimes() if (variant := _cuda_variant(version))]
    if backend == "rocm":
        return ["hip-radeon" if sys.platform == "win32" else "rocm72"]
    # The wheels for x86-64 assume AVX2.
    lacks_avx2 = "sse2" in (flags := machine.cpu_flags()) and "avx2" not in flags
    return [] if lacks_avx2 else [backend]


def _cuda_variant(installed: tuple[int, int]) -> str | None:
    """Return the wheel for the newest CUDA that is not newer than `installed`, or else the oldest of its series."""
    series = [version for version in _CUDA_WHEELS if version[0] == installed[0]]
    if not series:
        return None
    major, minor = max((version for version in series if version <= installed), default=series[0])
    return f"cu{major}{minor}"


def unused_gpu() -> str | None:
    """Return a message if the machine has a GPU and llama.cpp sees none. Its last sentence gives the fix."""
    if machine.gpus() or not (cards := hardware.cards()):
        return None
    title = BACKENDS[cards[0].backends[0]].title
    return (
        f"{cards[0].name} is present, but llama.cpp sees none: it was built without {title}, or the driver or "
        "a variable such as CUDA_VISIBLE_DEVICES hides it. To install a build for it, run: llamasrv install-backend"
    )
