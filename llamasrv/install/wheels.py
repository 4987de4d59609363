"""Finds, downloads and checks the wheels that llama-cpp-python's makers publish."""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit
from urllib.request import urlopen

from packaging.tags import sys_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from llamasrv._progress import progress
from llamasrv.errors import LibraryError
from llamasrv.install.source import NETWORK_ERRORS, PIN, TIMEOUT_SECONDS, package_links

DEFAULT_INDEX = "https://abetlen.github.io/llama-cpp-python/whl"
_CHECK_SECONDS = 120
_CHUNK_BYTES = 2**20
# It prints how many GPUs it finds, and then tries each.
_TRY_GPUS = """
from llamasrv.native.devices import machine, trials
gpus = machine.preferred(machine.gpus())
print("GPUs:", len(gpus), flush=True)
for gpu in gpus:
    trials.check_results(gpu)
"""


def fetch_wheel(index: str, variant: str, folder: Path) -> Path:
    """Return the pinned wheel for this platform from the index's folder `variant`, downloaded into `folder`.

    `index` may also be a local folder of wheels.
    """
    if "://" not in index:
        local = Path(index).expanduser()
        return local / _best((file.name for file in local.glob("*.whl")), str(local))
    place = f"{index.rstrip('/')}/{variant}"
    try:
        links = {_file_name(link): link for link in package_links(place)}
        name = _best(links, place)
        _download(links[name], folder / name)
    except NETWORK_ERRORS as error:
        is_missing = isinstance(error, HTTPError) and error.code == 404
        raise LibraryError(f"{place} has no such wheel." if is_missing else f"Cannot read {place}: {error}.") from None
    return folder / name


def check_wheel(wheel: Path, needs_gpu: bool) -> None:
    """Load the wheel's libraries in a child process. Raises unless they are the pinned ones, and any GPU works."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch)
            child = subprocess.run(
                [sys.executable, "-c", _TRY_GPUS],
                env={**os.environ, "LLAMASRV_LIB_PATH": str(Path(scratch, "llama_cpp", "lib"))},
                capture_output=True,
                errors="replace",
                timeout=_CHECK_SECONDS,
            )
        except (zipfile.BadZipFile, subprocess.TimeoutExpired) as error:
            raise LibraryError(f"{wheel.name} does not load: {error}.") from None
    if child.returncode and "GPUs:" in child.stdout:
        errors = (line.strip() for line in child.stderr.splitlines() if re.search(r"(?i)error\b", line))
        cause = next(errors, f"exit status {child.returncode}")[:300]
        raise LibraryError(f"{wheel.name} loads, but cannot compute on this GPU, and may have no code for it: {cause}")
    if child.returncode:
        last_line = child.stderr.strip().rpartition("\n")[2].replace(scratch, "")
        cause = last_line.partition("LibraryError: ")[2].partition(". Point ")[0] or f"exit status {child.returncode}"
        raise LibraryError(f"{wheel.name} does not load: {cause}.")
    if needs_gpu and "GPUs: 0" in child.stdout:
        raise LibraryError(f"{wheel.name} loads, but finds no GPU. Check the driver.")


def _file_name(link: str) -> str:
    return Path(unquote(urlsplit(link).path)).name


def _best(names: Iterable[str], place: str) -> str:
    """Return the name of the pinned wheel that pip would prefer on this platform."""
    ranks = {tag: rank for rank, tag in enumerate(sys_tags())}
    usable = []
    for name in names:
        try:
            package, version, _, tags = parse_wheel_filename(name)
        except InvalidWheelFilename:
            continue
        if (package, version.public) == (PIN["package"], PIN["version"]):
            usable += [(ranks[tag], name) for tag in tags if tag in ranks]
    if not usable:
        raise LibraryError(f"{place} has no wheel of {PIN['package']} {PIN['version']} for this platform.")
    return min(usable)[1]


def _download(link: str, target: Path) -> None:
    with urlopen(link, timeout=TIMEOUT_SECONDS) as response, target.open("wb") as file:
        size = int(response.headers.get("Content-Length", 0))
        with progress(f"Downloading {size / 1e6:.0f} MB", size) as report:
            while chunk := response.read(_CHUNK_BYTES):
                file.write(chunk)
                report(file.tell())
    algorithm, _, expected = urlsplit(link).fragment.partition("=")
    if expected:
        with target.open("rb") as downloaded:
            if hashlib.file_digest(downloaded, algorithm).hexdigest() != expected:
                raise LibraryError(f"The download of {target.name} does not match its checksum.")
