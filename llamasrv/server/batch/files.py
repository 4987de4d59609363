"""Reads a batch's input file, and appends to its output file so that a killed run can go on."""

from __future__ import annotations

import hashlib
import io
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple

from filelock import FileLock, Timeout

from llamasrv.errors import RequestError
from llamasrv.server.protocol.bodies import MAX_BODY_BYTES

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/rerank", "/v1/messages")
# Version 1 had no `llamasrv` field in its lines.
VERSION = 2
_ID_PREFIX = "batch_req_"
_LINE_START = f'{{"id": "{_ID_PREFIX}'.encode()


class BatchRequest(NamedTuple):
    """One line of the input."""

    custom_id: str
    url: str
    body: dict[str, Any]

    @property
    def id(self) -> str:
        """The id of its line in the output. It is a digest, by which a later run tells that the request is the same."""
        return _ID_PREFIX + hashlib.sha256(json.dumps(self, sort_keys=True).encode()).hexdigest()[:24]


@contextmanager
def open_input(path: Path) -> Iterator[Callable[[], Iterator[BatchRequest]]]:
    """Yield a function that reads the requests of a file from its start. A pipe is copied first, to be read twice."""
    with ExitStack() as stack:
        with _naming(path):
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if not file.seekable():
                shutil.copyfileobj(file, file := stack.enter_context(tempfile.TemporaryFile()))
        yield partial(_read_requests, stack.enter_context(io.TextIOWrapper(file, encoding="utf-8-sig")), path)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Turn an error of the system, many of which name no file, into one that does."""
    try:
        yield
    except OSError as error:
        raise RequestError(f"{path}: {error.strerror or error}.") from None


def _read_requests(file: IO[str], path: Path) -> Iterator[BatchRequest]:
    """Yield the requests of a file. Raises, with its number, for a line that is not a request."""
    lines: dict[str, int] = {}
    with _naming(path):
        file.seek(0)
        try:
            for number, line in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES + 1), ""), 1):
                if not line.strip():
                    continue
                try:
                    request = _parse(line)
                    if lines.setdefault(request.custom_id, number) != number:
                        raise ValueError(f"has the same custom_id as line {lines[request.custom_id]}")
                except ValueError as error:
                    raise RequestError(f"{path}: line {number} {error}.") from None
                yield request
        except UnicodeDecodeError:
            raise RequestError(f"{path} is not UTF-8 text. Save it as that.") from None


def _parse(line: str) -> BatchRequest:
    if len(line) > MAX_BODY_BYTES:
        raise ValueError(f"is longer than {MAX_BODY_BYTES >> 20} MiB")
    try:
        # Joining files leaves their byte order marks at the start of lines.
        given = json.loads(line.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        # The error's own text has a line number too, which would not be the file's.
        raise ValueError(f"is not JSON ({getattr(error, 'msg', error)}). Each request takes one line") from None
    match given:
        case {"custom_id": str(custom_id), "url": str(url), "body": dict(body)}:
            if url.strip().lower() not in URLS:
                raise ValueError(f"has the url {url!r:.80}. Choose from {', '.join(URLS)}")
            if str(given.get("method", "POST")).strip().upper() != "POST":
                raise ValueError("has a method other than POST")
            if body.get("stream"):
                raise ValueError("asks for a stream, which a file cannot hold")
            return BatchRequest(custom_id, url.strip().lower(), body)
    raise ValueError('must be an object with a string "custom_id", a string "url" and an object "body"')


class Origin(NamedTuple):
    """What an earlier run answered with."""

    settings: dict[str, str] | None
    """None for a line of version 1, which recorded no settings."""
    model: str | None


class Output:
    """An output file that is open for appending. Each line is written whole, at once."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file = file
        self._path = path
        self.answered: dict[str, str] = {}
        """For each custom_id that the file had when it was opened, the id of its line."""
        self.origins: list[Origin] = []
        """What made those lines, each once."""
        self.n_written = 0
        self.n_failed = 0
        """The lines, old and new, that hold an error."""
        if not path.is_file():  # A pipe or a terminal has no earlier lines.
            return
        file.seek(0)
        line = b"\n"
        for number, line in enumerate(file, 1):
            if not line.strip() or self._note(line):
                continue
            if line.endswith(b"\n") or not (line.startswith(_LINE_START) or _LINE_START.startswith(line)):
                raise RequestError(f"{path}: line {number} is no result of a batch. Choose another output file.")
            file.truncate(file.tell() - len(line))  # A run was killed while it wrote this.
            return
        if not line.endswith(b"\n"):
            file.write(b"\n")

    def write(self, request: BatchRequest, response: Mapping[str, Any], settings: Mapping[str, str]) -> None:
        """Append a result. `settings` has a digest of each setting that decided the answer."""
        line = {"id": request.id, "custom_id": request.custom_id, "response": response, "error": None}
        with _naming(self._path):
            self._file.write(
                json.dumps(line | {"llamasrv": {"version": VERSION, "settings": settings}}).encode() + b"\n"
            )
            self._file.flush()
        self.n_written += 1
        self.n_failed += response["status_code"] != 200

    def _note(self, line: bytes) -> bool:
        """Count a line of an earlier run. Returns False if it is not a whole result."""
        try:
            result = json.loads(line)
            self.answered[result["custom_id"]], status = result["id"], result["response"]["status_code"]
            ours, body = result.get("llamasrv", {"version": 1}), result["response"].get("body", {})
            is_newer, origin = ours["version"] > VERSION, Origin(ours.get("settings"), body.get("model"))
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
            return False
        if is_newer:
            raise RequestError(f"{self._path} was written by a newer llamasrv. Upgrade, or choose another output file.")
        if origin not in self.origins:
            self.origins.append(origin)
        self.n_failed += status != 200
        return True


@contextmanager
def open_output(path: Path) -> Iterator[Output]:
    """Open an output file, new or of an earlier run, for this process alone."""
    # The lock is a temporary file. Beside the output, it would be left behind among the user's own files.
    key = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
    try:
        with FileLock(Path(tempfile.gettempdir(), f"llamasrv-batch-{key}.lock"), timeout=0), ExitStack() as stack:
            with _naming(path):
                file = path.open("wb") if path.exists() and not path.is_file() else path.open("a+b")
                stack.callback(_close, file, path)
                output = Output(file, path)
            yield output
    except Timeout:
        raise RequestError(f"Another batch is writing {path}. Wait for it, or choose another output file.") from None


def _close(file: BinaryIO, path: Path) -> None:
    with _naming(path), file:
        file.flush()
        if path.is_file():
            os.fsync(file.fileno())
