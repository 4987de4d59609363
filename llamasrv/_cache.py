"""The cache folder, and how a file gets there whole or not at all."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path

from llamasrv.errors import ModelError


def cache_dir() -> Path:
    """`LLAMASRV_CACHE_DIR`, or else the platform's cache. The folder may not exist yet."""
    if chosen := os.environ.get("LLAMASRV_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("llamasrv", appauthor=False)


def announce(message: str) -> None:
    """Say that something slow begins. Progress bars show on terminals only, and a log should not look hung."""
    print(message, file=sys.stderr, flush=True)


def build_once(target: Path, build: Callable[[Path], object]) -> Path:
    """Unless `target` exists, have `build` write a scratch file that then becomes it. Racing callers build once."""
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
            if not target.exists():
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
