"""Fetches the pinned source package. It uses only the standard library, as CI runs it before installing anything."""

from __future__ import annotations

import hashlib
import io
import os
import tarfile
import tempfile
import tomllib
from collections.abc import Sequence
from html.parser import HTMLParser
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urljoin, urlsplit
from urllib.request import urlopen

from llamasrv.errors import LibraryError

PIN: dict[str, str] = tomllib.loads(Path(__file__).with_name("pin.toml").read_text())
LLAMA_CPP = "vendor/llama.cpp"
"""llama.cpp's folder in the source package."""
TIMEOUT_SECONDS = 30
NETWORK_ERRORS = OSError, HTTPException, ValueError


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.found += [value for name, value in attrs if tag == "a" and name == "href" and value]


def package_links(index: str) -> list[str]:
    """Return the URLs of the pinned package's files, of all versions, on a package index (PEP 503)."""
    links = _Links()
    with urlopen(f"{index.rstrip('/')}/{PIN['package']}/", timeout=TIMEOUT_SECONDS) as page:
        links.feed(page.read().decode(errors="replace"))
        return [urljoin(page.url, link) for link in links.found]


def unpack_source(target: Path, parts: Sequence[str] = ("",)) -> Path:
    """Download the source package, and unpack the paths that start with one of `parts` into the new folder `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        with tarfile.open(fileobj=io.BytesIO(_download())) as archive:
            members = (member for member in archive if member.name.partition("/")[2].startswith(tuple(parts)))
            archive.extractall(scratch, members, filter="data")
        return next(Path(scratch).iterdir()).rename(target)


def _download() -> bytes:
    # `pip download` would configure the whole CMake project just to read its metadata.
    index = os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple")
    described = f"the source of {PIN['package']} {PIN['version']}"
    try:
        links = [link for link in package_links(index) if urlsplit(link).path.endswith(f"-{PIN['version']}.tar.gz")]
        if not links:
            raise LibraryError(f"The package index lacks {described}. Name another in PIP_INDEX_URL.")
        with urlopen(links[0], timeout=TIMEOUT_SECONDS) as response:
            archive: bytes = response.read()
    except NETWORK_ERRORS as error:
        advice = "Check the connection, or name your package index in PIP_INDEX_URL."
        raise LibraryError(f"Cannot download {described}: {error}. {advice}") from None
    if hashlib.sha256(archive).hexdigest() != PIN["sha256"]:
        raise LibraryError(f"The download of {described} does not match its pinned checksum. Try again.")
    return archive
