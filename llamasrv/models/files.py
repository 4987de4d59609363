"""Inspects GGUF files by name and header: lists shards, chooses a quantization, and diagnoses invalid files."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from llamasrv.errors import ModelError

# When no quantization is named, the first of these that the folder or repository has is used.
PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "F16", "BF16", "F32")

_SHARD = re.compile(r"(?P<stem>.*)-(?P<index>\d{5})-of-(?P<count>(?!0{5})\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_QUANTIZATION = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:\d|[KSML]|X{1,2}[SL]|NL))*|BF16|FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![A-Z0-9])"
)
_DRAFTS = ("mtp-", "dflash-", "eagle3-", "dspark-")
_HEADER_BYTES = 24
_OLD_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")


def shard_names(name: str) -> list[str]:
    """Return every shard of the model that the file `name` belongs to, in order; just `name` if it is not split."""
    if not (shard := _SHARD.fullmatch(name)):
        return [name]
    count = shard["count"]
    return [f"{shard['stem']}-{index:05}-of-{count}{shard['suffix']}" for index in range(1, int(count) + 1)]


def checked(path: Path) -> Path:
    """Check that every shard of the model at `path` exists and is GGUF. Return the first, which llama.cpp loads."""
    shards = [path.with_name(name) for name in shard_names(path.name)]
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise ModelError(
            f"{path} is part of a model split into {len(shards)} files. "
            f"Put the missing ones in the same folder: {', '.join(missing[:20])}"
        )
    for shard in shards:
        with shard.open("rb") as file:
            if fault := _header_problem(file.read(256)):
                raise ModelError(f"{shard} {fault}")
    return shards[0]


def _header_problem(head: bytes) -> str | None:
    """Describe what is wrong with a file that starts with `head`, or return None if it looks like GGUF."""
    if not head:
        return "is empty. Download it again."
    if head.startswith(b"GGUF"):
        if len(head) < _HEADER_BYTES:
            return "is truncated. Download it again."
        if int.from_bytes(head[4:8], "little") == 1:
            return "is GGUF version 1, which llama.cpp no longer reads. Get a newer GGUF of this model."
        return None
    if b"git-lfs" in head:
        return "is a Git LFS pointer, not the model. Run `git lfs pull` in its repository."
    if b"<!doctype html" in head.lower() or b"<html" in head.lower():
        return "is a web page, not a GGUF file. Download the file itself (on the Hub, /resolve/ in place of /blob/)."
    if head.startswith(_OLD_MAGICS):
        return "is in the old GGML format, which llama.cpp no longer reads. Get a GGUF of this model."
    if head[4:9] == b"\0\0\0\0{":
        return "is a safetensors file, not a GGUF. To convert it, give its folder, with config.json and tokenizer.json."
    return f"is not a GGUF file: it starts with {head[:8]!r}. Give a .gguf file, a folder or a Hub repository."


def quantization(name: str) -> str | None:
    """Return the quantization in a file's path, such as Q4_K_M; the last one if there are several."""
    found = _QUANTIZATION.findall(name.upper())
    return re.sub("^FP", "F", found[-1]) if found else None


def models_among(names: Iterable[str]) -> list[str]:
    """Return the first shard of each GGUF model among the relative paths `names`, skipping companion files."""
    return sorted({shard_names(name)[0] for name in names if name.lower().endswith(".gguf") and _is_model(name)})


def _is_model(name: str) -> bool:
    path = PurePosixPath(name.lower())
    if any(part.startswith(".") for part in path.parts) or "mmproj" in name.lower() or path.name.startswith(_DRAFTS):
        return False
    # "imatrix.gguf" is calibration data, but "model-Q4_K_M-imatrix.gguf" is a model made with it.
    return "imatrix" not in path.name or quantization(name) is not None


def matching(models: list[str], choice: str | None) -> list[str]:
    """Return the models that match `choice`: a quantization, a file name or a pattern, in any letter case."""
    if choice is None:
        for preferred in PREFERRED:
            if found := matching(models, preferred):
                return found
        return models
    wanted = re.sub("^FP(?=16$|32$)", "F", choice.upper())
    pattern = shard_names(choice)[0].lower()
    found = (
        [name for name in models if quantization(name) == wanted]
        or [name for name in models if quantization(name) == f"UD-{wanted}"]
        or [name for name in models if name.lower() == pattern or fnmatchcase(name.lower(), pattern)]
        or [name for name in models if fnmatchcase(name.lower(), f"*/{pattern}")]
    )
    # Some publishers offer one model both whole and split.
    return [name for name in found if not (shard := _SHARD.fullmatch(name)) or shard["stem"] + ".gguf" not in found]


def choose(models: list[str], choice: str | None, source: str) -> str:
    """Return the one model that matches `choice`, or raise an error that lists what `source` has."""
    found = matching(models, choice)
    if len(found) == 1:
        return found[0]
    if found:
        raise ModelError(f"{source} has several models: {', '.join(found)}. Name one, as in {source}:{found[0]}")
    offered = sorted({quantization(name) or name for name in models})
    raise ModelError(f"{source} has no {choice}. It has {', '.join(offered)}. Name one, as in {source}:{offered[0]}")
