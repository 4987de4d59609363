"""Compiles llama-cpp-python's wheel with only the libraries that llamasrv loads. It uses only the standard library."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from llamasrv.errors import LibraryError

DEFINES = {
    "CMAKE_PROJECT_llama.cpp_INCLUDE": Path(__file__).with_name("libraries_only.cmake").as_posix(),
    "LLAMA_OPENSSL": "OFF",
}
# Ninja prints "[12/90]" before each step, and Make "[ 13%]".
_PROGRESS = re.compile(r"\s*\[\s*(\d+)(?:/(\d+)|%)\]")


def build_wheel(
    source: Path,
    folder: Path,
    options: Sequence[str] = (),
    on_progress: Callable[[float], object] = lambda share: None,
    variables: Mapping[str, str] = {},
) -> Path:
    """Compile the source package into a wheel in `folder`, with the CMake `options` on, and return the wheel.

    `on_progress` gets the share that is done. `variables` are defaults for the build's environment.
    """
    with tempfile.TemporaryDirectory() as scratch:
        defines = DEFINES | dict.fromkeys(options, "ON")
        # Not -Ccmake.define, which would take the dot in "llama.cpp" for a nested setting.
        arguments = ";".join(f"-D{name}={value}" for name, value in defines.items())
        command = [sys.executable, "-m", "pip", "wheel", "--verbose", "--no-deps", "--wheel-dir", str(folder)]
        command += [f"-Cbuild-dir={scratch}", f"-Ccmake.args={arguments}", str(source)]
        # ccache then hashes generated sources by their relative paths, which are the same in every build.
        environment = {**variables, **os.environ, "CCACHE_BASEDIR": scratch}
        log = []
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        ) as process:
            for line in process.stdout or ():
                log.append(line)
                if step := _PROGRESS.match(line):
                    on_progress(int(step[1]) / int(step[2] or 100))
    if process.returncode:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".log", delete=False) as file:
            file.writelines(log)
        cause = next((line.strip()[:300] for line in log if re.search(r"(?i)\berror\b[: ]", line)), "")
        raise LibraryError(f"llama.cpp did not compile. {cause}\nThe whole log is in {file.name}")
    return next(folder.glob("*.whl"))
