"""The ways to write a model's name: a path, or a Hub repository as it is typed, listed by Ollama or pasted as a URL."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import parse_qs, unquote

from llamasrv.errors import ModelError

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
DEFAULT_TAG = ":latest"

_REPOSITORY = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_HUB_ADDRESS = re.compile(
    rf"(?:hf://|(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/)(?P<repository>{_REPOSITORY.pattern})"
    r"(?::(?P<tag>.*)|/(?:(?:tree|blob|resolve)/(?P<revision>[^/?#]+)/?)?(?P<file>[^?#]*))?(?:\?(?P<query>[^#]*))?(?:#.*)?",
    re.ASCII | re.IGNORECASE,
)
_WEIGHT_SUFFIXES = (".gguf", ".ggml", ".bin", ".safetensors")


def is_repository(location: str) -> bool:
    """Whether `location` has the form `org/repo` and does not look like a weights file."""
    return bool(_REPOSITORY.fullmatch(location)) and not location.lower().endswith(_WEIGHT_SUFFIXES)


def is_hub_name(text: str) -> bool:
    """Whether `text` would name something on the Hub, if it were no path."""
    return is_repository(text.partition(":")[0]) or bool(_HUB_ADDRESS.fullmatch(text))


def local_path(location: str) -> Path:
    """Return `location` as an absolute path, with `~` expanded."""
    # Symlinks are not resolved: in the Hub's cache, only the links have the file names by which shards are found.
    return Path(os.path.expanduser(location)).absolute()  # noqa: PTH111 - Path.expanduser raises for an unknown user


def split_choice(text: str) -> tuple[str, str | None]:
    """Return the path or repository in a name, and what chooses a file there. An existing path is not split."""
    if local_path(text).exists():
        return text, None
    if address := _HUB_ADDRESS.fullmatch(text):
        location, choice = address["repository"], address["tag"] or _choice_in(address)
    else:
        location, _, choice = text.rpartition(":")
        if not (location and (_REPOSITORY.fullmatch(location) or local_path(location).exists())):
            return text, None
    return location, None if f":{choice.lower()}" in (":", DEFAULT_TAG) else choice


def _choice_in(address: re.Match[str]) -> str:
    """Return the choice that stands for the file or folder which a URL of the Hub shows."""
    if address["revision"] not in (None, "main"):
        advice = "Download the file, and give its path."
        raise ModelError(f"{address[0]} is at the revision {address['revision']}, and only main is read. {advice}")
    file = parse_qs(address["query"] or "").get("show_file_info", [unquote(address["file"] or "")])[0].strip("/")
    return file if not file or file.lower().endswith(".gguf") else f"{file}/*"


def plain(name: str) -> str:
    """Return a name without what Ollama's users leave out or vary: the default namespace and tag, and letter case."""
    return name.lower().removeprefix("library/").removesuffix(DEFAULT_TAG)
