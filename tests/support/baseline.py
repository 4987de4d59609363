"""llama.cpp's own programs, from the pinned source. Import the fixture into a module of slow tests."""

import subprocess
import sys
from pathlib import Path

import pytest
from source import CACHE

BUILD_SCRIPT = Path(__file__).parents[2] / "vendor" / "build_baseline.py"
PROGRAMS = ("llama-server", "llama-bench", "ggml-rpc-server", "llama-diffusion-cli")
# The marks of such a module. Whichever test comes first may have to wait for the build.
NEEDS_BASELINE = [pytest.mark.slow, pytest.mark.timeout(300, func_only=True)]


@pytest.fixture(scope="session")
def baseline():
    """The folder of `PROGRAMS`, and of a libllama with RPC. They are built if they are not there."""
    folder = CACHE / "build" / "bin"
    if not all((folder / program).exists() for program in PROGRAMS):
        subprocess.run([sys.executable, BUILD_SCRIPT], check=True)
    return folder
