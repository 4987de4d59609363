"""Reports the fields of a request that the server does not act on: in a response header, and once in the log."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from threading import Lock
from urllib.parse import quote

from fastapi import Request

from llamasrv._options import nearest

logger = logging.getLogger("llamasrv.server")

HEADER = "X-Ignored-Fields"
# Proxies refuse a response whose headers pass 4 KiB.
MAX_HEADER_LENGTH = 1024
MAX_NAME_LENGTH = 100
MAX_LOGGED_NAMES = 1000
_CUT = "..."


def _escaped(name: str) -> str:
    """Return a client's name for a field as a short word of ASCII, without commas."""
    escaped = quote(name[: MAX_NAME_LENGTH + 1], safe="[]", errors="replace") or '""'
    return escaped if len(escaped) <= MAX_NAME_LENGTH else escaped[:MAX_NAME_LENGTH] + _CUT


class IgnoredLog:
    """Logs each name once in a server's life. Thread-safe."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._lock = Lock()

    def add(self, name: str, known: Sequence[str]) -> None:
        """Log an escaped `name` if it is new. One of `known` is suggested if it is nearly the same."""
        with self._lock:
            if name in self._logged or len(self._logged) >= MAX_LOGGED_NAMES:
                return
            self._logged.add(name)
            is_full = len(self._logged) == MAX_LOGGED_NAMES
        near = nearest(name.rpartition(".")[2], known)
        logger.warning("Ignoring the field %s.%s", name, f" Did you mean {near}?" if near else "")
        if is_full:
            logger.warning("No more ignored fields will be logged. The header %s still lists them.", HEADER)


class IgnoredFields:
    """The ignored fields of one request, as many as fit in the header."""

    def __init__(self, log: IgnoredLog) -> None:
        self._log = log
        self.names: list[str] = []
        self._length = 0

    def add(self, name: str, known: Sequence[str]) -> None:
        """Report `name`. `known` has the names that its object may have."""
        if self._length > MAX_HEADER_LENGTH or (name := _escaped(name)) in self.names:
            return
        self._length += len(f"{name}, ")
        if self._length > MAX_HEADER_LENGTH - len(_CUT):
            self._length = MAX_HEADER_LENGTH + 1
            self.names.append(_CUT)
        else:
            self.names.append(name)
            self._log.add(name, known)

    def headers(self, others: Sequence[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
        """Return the headers to add to the `others` of a response. A page that may read those may read this too."""
        if not self.names:
            return []
        headers = [(HEADER.lower().encode(), ", ".join(self.names).encode())]
        if any(name == b"access-control-allow-origin" for name, _ in others):
            headers.append((b"access-control-expose-headers", HEADER.encode()))
        return headers


def note_ignored(request: Request, *names: str, known: Sequence[str] = ()) -> None:
    """Report fields that are not acted on. This never fails a request, even with `--strict-fields`.

    Call it before the response begins, or the names reach only the log. The log suggests the nearest of `known`.
    """
    for name in names:
        request.state.ignored_fields.add(name, known)
