"""Compiles our C files into shared libraries, against the pinned llama.cpp's headers, and caches them."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from llamasrv._cache import build_once, cache_dir
from llamasrv.errors import LibraryError, ModelError
from llamasrv.native import raw

INSTALL_ADVICE = "Install one (apt install gcc, or xcode-select --install), or name yours in the variable CC."


def _checksum_file(library: Path) -> Path:
    return library.with_suffix(".sha256")


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _is_intact(library: Path) -> bool:
    """Return whether a library is as it was compiled. Loading a truncated one ends the process with SIGBUS."""
    try:
        return _checksum(library) == _checksum_file(library).read_bytes()
    except OSError:
        return False


@dataclass(frozen=True)
class Program:
    """A C file that is compiled into a shared library on first use."""

    source: Path
    included: Sequence[Path] = ()
    """Our headers that it includes. A change in one causes a new build."""
    flags: Sequence[str] = ()

    def compiled(self) -> Path:
        """Return the library's path, compiling it into the cache folder if it is missing or damaged.

        A copy beside the source is preferred. A platform wheel and the Docker image have one there.
        """
        name = self.file_name()
        preinstalled, cached = self.source.with_name(name), cache_dir() / "native" / name
        for path in (preinstalled, cached):
            if _is_intact(path):
                return path
        return build_once(cached, partial(self._build, cached), _is_intact)

    @contextmanager
    def built(self) -> Iterator[Path]:
        """Give the library's path for long enough to load it, even where the cache folder cannot be written."""
        with ExitStack() as stack:
            try:
                path = self.compiled()
            except ModelError:
                path = self.compile_into(Path(stack.enter_context(TemporaryDirectory())))
            yield path

    def compile_into(self, folder: Path) -> Path:
        """Compile into `folder` instead of the cache, and return the library's path."""
        target = folder / self.file_name()
        self._build(target, target)
        return target

    def _build(self, target: Path, output: Path) -> None:
        """Compile to `output`, which is or will become `target`, and record its checksum beside that."""
        self._compile_to(output)
        _checksum_file(target).write_bytes(_checksum(output))

    def file_name(self) -> str:
        """Return a name with a hash of the sources, the flags, the llama.cpp commit and the platform."""
        sources = [file.read_bytes() for file in (self.source, *self.included)]
        key = repr((sources, self.flags, raw.library.commit, platform.system(), platform.machine()))
        return f"{self.source.stem}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"

    def _compile_to(self, target: Path) -> None:
        compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
        flags = ["-O2", "-Wall", "-shared", "-fPIC", *self.flags, "-I", str(raw.library.include_folder())]
        command = [*compiler, *flags, str(self.source), "-lm", "-o", str(target)]
        try:
            subprocess.run(command, check=True, capture_output=True, errors="replace")
        except OSError as error:
            reason = f"{compiler[0]}: {error.strerror}"
        except subprocess.CalledProcessError as error:
            reason = f"{compiler[0]} failed: {error.stderr.strip()[-1000:]}"
        else:
            return
        raise LibraryError(f"llamasrv's {self.source.name} needs a working C compiler ({reason}). {INSTALL_ADVICE}")
