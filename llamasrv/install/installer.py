"""Chooses a build of llama.cpp, checks that it runs here, and installs it into this Python environment."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from llamasrv._cache import announce, cache_dir
from llamasrv._options import StrictDict
from llamasrv._progress import progress
from llamasrv.errors import LibraryError, RequestError
from llamasrv.install.backends import BACKENDS, suitable_backends, wheel_variants
from llamasrv.install.build import build_wheel
from llamasrv.install.source import unpack_source
from llamasrv.install.wheels import DEFAULT_INDEX, check_wheel, fetch_wheel


class InstallOptions(StrictDict, total=False):
    """The flags of `llamasrv install-backend`."""

    backend: Annotated[
        Literal["auto", "cuda", "rocm", "metal", "vulkan", "cpu"],
        BeforeValidator(lambda name: str(name).lower()),
        Field(default="auto", description="cuda, rocm, metal, vulkan, cpu, or auto for the best one that works here."),
    ]
    from_source: Annotated[
        bool, Field(default=False, description="Compile, even if there is a wheel. CMAKE_ARGS implies it.")
    ]
    wheel_index: Annotated[
        str, Field(default=DEFAULT_INDEX, description="A mirror of the prebuilt wheels, or a folder that has one.")
    ]


def install_backend(options: InstallOptions) -> str:
    """Install llama.cpp, and return what it was built for. What is installed stays until another build has loaded."""
    if not find_spec("pip"):
        raise RequestError(f"This environment has no pip. Add it with: {sys.executable} -m ensurepip")
    names = suitable_backends() if options["backend"] == "auto" else [options["backend"]]
    has_own_flags = bool(os.environ.get("CMAKE_ARGS", "").strip()) and "://" in options["wheel_index"]
    if has_own_flags and options["backend"] == "auto":
        # The flags may name a backend, and then another one must not be added to it.
        named = [name for name, one in BACKENDS.items() if one.option and one.option in os.environ["CMAKE_ARGS"]]
        names = ["cpu"] if named else names
    index = None if options["from_source"] or has_own_flags else options["wheel_index"]
    with _roomy_temporary_folder():
        for name in names:
            try:
                _install(name, index)
                break
            except LibraryError as error:
                if name == names[-1]:
                    raise
                announce(f"Not using {BACKENDS[name].title}. {error}")
    return "the flags in CMAKE_ARGS" if has_own_flags else BACKENDS[name].title


@contextmanager
def _roomy_temporary_folder() -> Iterator[None]:
    """Meanwhile keep temporary files, pip's too, in the cache folder if that has more room. /tmp is often small."""
    usual, chosen, setting = tempfile.gettempdir(), cache_dir(), os.environ.get("TMPDIR")
    with suppress(OSError):
        chosen.mkdir(parents=True, exist_ok=True)
    if not os.access(chosen, os.W_OK) or shutil.disk_usage(chosen).free <= shutil.disk_usage(usual).free:
        yield
        return
    os.environ["TMPDIR"] = tempfile.tempdir = str(chosen)
    try:
        yield
    finally:
        tempfile.tempdir = usual
        del os.environ["TMPDIR"]
        os.environ.update({"TMPDIR": setting} if setting else {})


def _install(name: str, index: str | None) -> None:
    """Install one backend's wheel, from `index` if that has one that works. Its files are then deleted."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            wheel = (index and _prebuilt(name, index, Path(scratch))) or _compiled(name, Path(scratch))
            command = [sys.executable, "-m", "pip", "install", "--quiet", str(wheel)]
            # The second run adds its missing dependencies, which the first would reinstall at their newest versions.
            if subprocess.call([*command, "--force-reinstall", "--no-deps"]) or subprocess.call(command):
                raise LibraryError(f"pip could not install {wheel.name}. Its message is above.")
    except OSError as error:
        raise LibraryError(f"{error}. If {tempfile.gettempdir()} is full, name another folder in TMPDIR.") from None


def _prebuilt(name: str, index: str, folder: Path) -> Path | None:
    """Return a published wheel of the backend that runs here, or say why there is none."""
    announce(f"Looking for a prebuilt llama.cpp for {BACKENDS[name].title}.")
    variants = wheel_variants(name)
    if not variants:
        announce("None runs without the CUDA runtime." if name == "cuda" else "None runs without AVX2.")
    for variant in variants:
        try:
            wheel = fetch_wheel(index, variant, folder)
            check_wheel(wheel, needs_gpu=name != "cpu")
        except LibraryError as error:
            announce(str(error))
        else:
            return wheel
    return None


def _compiled(name: str, folder: Path) -> Path:
    backend = BACKENDS[name]
    if backend.compiler and not shutil.which(backend.compiler):
        raise LibraryError(
            f"Compiling for {backend.title} needs {backend.compiler} on PATH. Install {backend.toolkit}."
        )
    # On Windows, CMake finds Visual Studio by itself.
    if os.name != "nt" and not (os.environ.get("CXX") or shutil.which("c++")):
        advice = "Install one: apt install build-essential, or xcode-select --install."
        raise LibraryError(f"Compiling llama.cpp needs a C++ compiler. {advice}")
    announce(f"Compiling llama.cpp for {backend.title}, once. It takes some minutes.")
    source = unpack_source(folder / "source")
    with progress("Compiling", 1, in_logs=True) as report:
        wheel = build_wheel(source, folder / "compiled", [backend.option] if backend.option else [], report)
    check_wheel(wheel, needs_gpu=name != "cpu")
    return wheel
