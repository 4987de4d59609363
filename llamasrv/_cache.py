"""Locates the cache folder, and writes files into it atomically."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path

from llamasrv.errors import ModelError


def cache_dir() -> Path:
    """Return `LLAMASRV_CACHE_DIR`, or else the platform's cache folder. It may not exist yet."""
    if chosen := os.environ.get("LLAMASRV_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("llamasrv", appauthor=False)


def announce(message: str) -> None:
    """Print that a slow step is starting. Progress bars show only on terminals, and a log should not look hung."""
    print(message, file=sys.stderr, flush=True)


def build_once(target: Path, build: Callable[[Path], object], is_built: Callable[[Path], bool] = Path.exists) -> Path:
    """Create `target` atomically unless it `is_built`: `build` writes a scratch file, which is then renamed.

    A file lock makes concurrent callers build it only once.
    """
    from filelock import FileLock, Timeout

    # One fixed name, which the lock guards, so the next attempt overwrites what a killed process left.
    scratch = target.with_name(target.name + ".partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(target.with_name(target.name + ".lock"))
        try:
            lock.acquire(timeout=1)
        except Timeout:
            announce(f"Waiting for another process to finish {target.name}")
            lock.acquire()
        try:
            if not is_built(target):
                build(scratch)
                with scratch.open("r+b") as file:
                    os.fsync(file.fileno())
                scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
            lock.release()
    except OSError as error:
        raise ModelError(
            f"Cannot write {target}: {error}. Set LLAMASRV_CACHE_DIR to a writable folder with enough space."
        ) from error
    return target
