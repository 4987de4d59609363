"""Encrypted entries in the cache folder, within limits of size and age. Any number of processes may share them.

An entry is found and opened by a secret, from which its file's name and its key are both derived. So the files show
nothing but their sizes and times to anyone who lacks the secret.
"""

from __future__ import annotations

import hashlib
import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from llamasrv._cache import cache_dir

logger = logging.getLogger("llamasrv.engine")

VERSION = 1
DEFAULT_MIB = 16384
MAX_AGE_SECONDS = 14 * 24 * 3600
# The disk keeps this much free, or this share of it if that is less.
RESERVE_BYTES, RESERVE_SHARE = 10 * 2**30, 0.05
# Listing the entries takes time, so pruning frees this share of the limit more than it must.
PRUNE_SHARE = 0.1
# The entries are listed at least this often while writing, since other processes add to them too.
RECOUNT_SECONDS = 60
_NONCE_BYTES, _TAG_BYTES = 12, 16
RESPONSES = "responses"


class Entry(NamedTuple):
    used: float
    size: int
    path: str


def root() -> Path:
    """Return the folder of all entries. It has a folder for each model, and one for stored responses."""
    return cache_dir() / "prompts" / f"v{VERSION}"


def model_folder(model: Path) -> Path:
    """Return the folder of a model's entries."""
    return root() / hashlib.sha256(os.fsencode(model.resolve())).hexdigest()[:16]


def entries(folder: Path) -> Iterator[Entry]:
    """Yield a folder's entries. Another process may delete any of them meanwhile."""
    with suppress(OSError), os.scandir(folder) as files:
        for file in files:
            with suppress(OSError):
                yield Entry(file.stat().st_mtime, file.stat().st_size, file.path)


def folders() -> list[Path]:
    return sorted(root().glob("*/"))


class DiskStore:
    """The entries of one folder under `root()`. `max_bytes` bounds those of all folders together.

    A failure of the disk loses only the entry, and is logged once.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self._max_bytes = max_bytes
        self._total, self._counted_at = 0, -float("inf")
        self._lock = threading.Lock()
        self._has_warned = False

    def size_of(self, secret: bytes) -> int:
        """Return the bytes of an entry, or 0 if there is none."""
        try:
            return self._path(secret).stat().st_size
        except OSError:
            return 0

    def read(self, secret: bytes) -> bytes | None:
        """Return an entry, or None if it is missing. One that is damaged is deleted."""
        from cryptography.exceptions import InvalidTag

        try:
            data = memoryview(self._path(secret).read_bytes())
            return bytes(_cipher(secret).decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], None))
        except (InvalidTag, ValueError):
            self.delete(secret)
        except OSError:
            pass
        return None

    def write(self, secret: bytes, data: bytes | memoryview) -> bool:
        """Add an entry, evicting the least recently used. Returns whether it was written."""
        try:
            self.folder.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            if not self.make_room(len(data) + _NONCE_BYTES + _TAG_BYTES):
                return False
            # The file appears whole or not at all. One that a crash of the system cuts short fails to decrypt.
            descriptor, scratch = tempfile.mkstemp(dir=self.folder)
            try:
                with open(descriptor, "wb") as file:  # noqa: PTH123 - Path cannot open a descriptor
                    file.write(nonce := os.urandom(_NONCE_BYTES))
                    file.write(_cipher(secret).encrypt(nonce, data, None))
                Path(scratch).replace(self._path(secret))
            finally:
                Path(scratch).unlink(missing_ok=True)
        except (OSError, OverflowError) as error:
            self._warn(str(error))
            return False
        return True

    def touch(self, secrets: Iterable[bytes]) -> None:
        """Mark entries as just used, each a little less recently than the one before, so that the last goes first."""
        now = time.time_ns()
        for index, secret in enumerate(secrets):
            with suppress(OSError):
                os.utime(self._path(secret), ns=(now - 1000 * index,) * 2)

    def delete(self, secret: bytes) -> bool:
        """Delete an entry, and return whether there was one."""
        try:
            self._path(secret).unlink()
        except OSError:
            return False
        return True

    def make_room(self, size: int) -> bool:
        """Delete what is too old, and enough of the rest for `size` more bytes. Returns whether they then fit."""
        with self._lock:
            disk = shutil.disk_usage(root())
            spare = disk.free - min(RESERVE_BYTES, RESERVE_SHARE * disk.total)
            is_counted = time.monotonic() - self._counted_at < RECOUNT_SECONDS
            if not (is_counted and size <= min(self._max_bytes - self._total, spare)):
                found = sorted(entry for folder in folders() for entry in entries(folder))
                self._total, self._counted_at = sum(entry.size for entry in found), time.monotonic()
                limit = min(self._max_bytes, self._total + spare)
                if size > limit:
                    self._warn("the disk is nearly full" if size <= self._max_bytes else "cache_disk is too small")
                    self._prune(found, limit)
                    return False
                is_full = self._total + size > limit
                self._prune(found, (1 - PRUNE_SHARE * is_full) * limit - size)
            self._total += size
            return True

    def expire(self) -> None:
        """Apply the limits, which otherwise only a write does."""
        if root().exists():
            with suppress(OSError):
                self.make_room(0)

    def _prune(self, oldest_first: list[Entry], max_bytes: float) -> None:
        expired = time.time() - MAX_AGE_SECONDS
        for entry in oldest_first:
            if entry.used > expired and self._total <= max_bytes:
                break
            Path(entry.path).unlink(missing_ok=True)
            self._total -= entry.size

    def _path(self, secret: bytes) -> Path:
        return self.folder / hashlib.blake2b(secret, digest_size=20, person=b"name").hexdigest()

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("Cannot write to %s, so less survives a restart: %s.", root(), reason)


def _cipher(secret: bytes) -> Any:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM  # A start without entries does not wait for it.

    return AESGCM(hashlib.blake2b(secret, digest_size=32, person=b"key").digest())
