"""The `compute` fixture, which runs a test on each build of the kernels."""

import shutil

import pytest

from llamasrv.native.kernels import build
from tests.kernels.nodes import InProcess, InSubprocess

SANITIZERS = ["cc", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
BEST, OTHERS = build.runnable_builds()[:1], build.runnable_builds()[1:]
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in (*OTHERS, "sanitizers", "emulated NEON")]


@pytest.fixture(scope="session", params=[*BEST, *SLOW])
def compute(request, tmp_path_factory):
    """A function that computes a node with one build of the kernels, and returns None if they decline it."""
    if request.param == "emulated NEON":
        if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
            pytest.skip("needs Debian's gcc-aarch64-linux-gnu and qemu-user")
        # The Raspberry Pi 5's core, so that an instruction from a later extension would fault.
        emulator = ["qemu-aarch64", "-cpu", "cortex-a76"]
        return InSubprocess(tmp_path_factory.mktemp("neon"), "NEON", ["aarch64-linux-gnu-gcc", "-static"], emulator)
    if request.param == "sanitizers":
        if not build.runnable_builds():
            pytest.skip("this machine cannot run them")
        return InSubprocess(tmp_path_factory.mktemp("sanitized"), build.runnable_builds()[0], SANITIZERS)
    return InProcess(request.param)
