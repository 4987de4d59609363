"""Compiles our C files against the pinned headers, once for each cache folder."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llamasrv._cache import build_once, cache_dir
from llamasrv.errors import LibraryError
from llamasrv.native import raw

FIX = "Install one (apt install gcc, or xcode-select --install), or name yours in the variable CC."


@dataclass(frozen=True)
class Program:
    source: Path
    included: Sequence[Path] = ()
    flags: Sequence[str] = ()

    def compiled(self) -> Path:
        """From beside the source, where an image may have put it, or else from the cache folder."""
        name = self._file_name()
        places = self.source.with_name(name), cache_dir() / "native" / name
        return next(filter(Path.exists, places), None) or build_once(places[-1], self._compile_to)

    def compile_into(self, folder: Path) -> Path:
        self._compile_to(target := folder / self._file_name())
        return target

    def _file_name(self) -> str:
        """Differs whenever the compiled file would."""
        sources = [file.read_bytes() for file in (self.source, *self.included)]
        key = repr((sources, self.flags, raw.library.commit, platform.system(), platform.machine()))
        return f"{self.source.stem}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"

    def _compile_to(self, target: Path) -> None:
        compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
        flags = ["-O2", "-w", "-shared", "-fPIC", *self.flags, "-I", str(raw.library.include_folder())]
        command = [*compiler, *flags, str(self.source), "-o", str(target)]
        try:
            subprocess.run(command, check=True, capture_output=True, errors="replace")
        except OSError as error:
            reason = f"{compiler[0]}: {error.strerror}"
        except subprocess.CalledProcessError as error:
            reason = f"{compiler[0]} failed: {error.stderr.strip()[-1000:]}"
        else:
            return
        raise LibraryError(f"llamasrv's {self.source.name} needs a working C compiler ({reason}). {FIX}")
