"""How results are stored and shown: versioned JSON, CSV, Markdown, and tables and progress on a terminal."""

from __future__ import annotations

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from rich.console import Console
from rich.table import Table
from rich.text import Text

from llamasrv._options import adapter, request_error
from llamasrv.errors import RequestError

Document = dict[str, Any]
Rows = Iterable[Sequence[object]]

VERSION = 1
MAX_BYTES = 2**28
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def new(kind: str, **fields: Any) -> Document:
    """Return a versioned document of this kind."""
    return {"format": f"llamasrv.{kind}", "version": VERSION, **fields}


def dumps(document: Mapping[str, Any]) -> str:
    return json.dumps(document, indent=1, allow_nan=False)


def write(path: Path, document: Mapping[str, Any]) -> Path:
    return write_text(path, dumps(document) + "\n")


def write_text(path: Path, text: str) -> Path:
    """Write the file atomically, creating its folder if needed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        temporary.write_text(text, encoding="utf-8", errors="replace", newline="")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    return path


def read(path: str | os.PathLike[str], kind: str, shape: type | None = None) -> Document:
    """Read a document of this kind. `shape` is a `TypedDict` of the fields that the caller relies on."""
    return parse(read_bytes(Path(path)), os.fspath(path), kind, shape)


def read_bytes(path: Path) -> bytes:
    """Read a file of at most `MAX_BYTES`, or raise a `RequestError`."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise RequestError(f"{path} is larger than {MAX_BYTES >> 20} MiB, so it is no result of llamasrv.")
        return path.read_bytes()
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.") from None


def parse(data: bytes, source: str, kind: str, shape: type | None = None) -> Document:
    """Parse and check a document, as `read` does. `source` names the bytes in errors."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{source} is damaged or is not JSON ({error}). Record it again.") from None
    found = document.get("format") if isinstance(document, dict) else None
    if found != f"llamasrv.{kind}":
        held = f"its format is {found!r:.60}" if found else "it names no format"
        raise RequestError(f"{source} is not a llamasrv.{kind} file: {held}.")
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise RequestError(f"{source} has format version {version}, and this llamasrv reads {VERSION}. Upgrade it.")
    if version != VERSION:
        raise RequestError(f"{source} is damaged: it has no valid version. Record it again.")
    try:
        return {**document, **(adapter(shape).validate_python(document) if shape else {})}
    except ValidationError as error:
        raise RequestError(f"{source} is damaged ({request_error(error.errors())}). Record it again.") from None


def write_csv(path: Path, columns: Sequence[str], rows: Rows) -> Path:
    """Write a CSV file that is safe to open in a spreadsheet."""
    text = io.StringIO()
    csv.writer(text).writerows([columns, *([_escape_formula(cell) for cell in row] for row in rows)])
    return write_text(path, text.getvalue())


def _escape_formula(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    is_risky = isinstance(cell, str) and (cell.lstrip().startswith(tuple("=+-@")) or cell.startswith(tuple("\t\r'")))
    return f"'{cell}" if is_risky else cell


def cell_text(cell: object) -> str:
    """Return a value as one printable line. Floats get two decimals."""
    if cell is None:
        return ""
    text = f"{cell:.2f}" if isinstance(cell, float) else str(cell)
    return CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def markdown_text(cell: object) -> str:
    """Return `cell_text`, with Markdown's special characters escaped."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", cell_text(cell))


def markdown_table(columns: Sequence[str], rows: Rows) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "".join(f"| {' | '.join(map(markdown_text, line))} |\n" for line in lines)


def print_table(columns: Sequence[str], rows: Rows, n_left: int = 1) -> None:
    """Print a table on stdout. The first `n_left` columns are aligned left, and the others right."""
    table = Table(box=None, pad_edge=False)
    for index, column in enumerate(columns):
        table.add_column(Text(column), justify="left" if index < n_left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell_text(cell)) for cell in row))
    console = Console()
    # A pipe or a log has no width to fold at.
    (console if console.is_terminal else Console(width=1000)).print(table)
