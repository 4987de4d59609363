"""Inspects GGUF files by name and header: lists shards, chooses a quantization, and diagnoses invalid files."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from llamasrv.errors import ModelError

# When no quantization is named, these come first. The others follow by nearness to 4 bits, and then floats.
PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0")
_FLOATS = ("F16", "BF16", "F32")
# Projectors are small compared with their models, and lose more from quantization.
_PROJECTOR_TYPES = (*_FLOATS, "Q8_0")

_SHARD = re.compile(r"(?P<stem>.*)-(?P<index>\d{5})-of-(?P<count>(?!0{5})\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_QUANTIZATION = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:\d|[KSML]|X{1,2}[SL]|NL))*|BF16|FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![A-Z0-9])"
)
HEAD_KINDS = ("mtp", "eagle3", "dflash", "dspark")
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


def rank(name: str) -> tuple[int, int]:
    """Return a key that sorts files by how good a default their quantization is."""
    kind = (quantization(name) or "").removeprefix("UD-")
    if kind in PREFERRED:
        return 0, PREFERRED.index(kind)
    if kind in _FLOATS:
        return 2, _FLOATS.index(kind)
    return (1, abs(2 * int(bits[0]) - 9)) if (bits := re.search(r"\d", kind)) else (3, 0)


def stem(name: str) -> str:
    """Return a file's name without its folders, its shard's number and its suffix."""
    file = PurePosixPath(name).name
    return shard["stem"] if (shard := _SHARD.fullmatch(file)) else PurePosixPath(file).stem


def home(name: str) -> PurePosixPath:
    """Return the folder of a file's model. One that is named after a quantization alone is only a part of that."""
    folder = PurePosixPath(name).parent
    return folder.parent if quantization(folder.name) == folder.name.upper() else folder


def _family(name: str) -> str:
    """Return the letters and digits of a file's name that say which model it is. A name may have none."""
    return re.sub(r"MMPROJ|GGML|MODEL|[\W_]", "", _QUANTIZATION.sub("", stem(name).upper()))


def are_one_model(names: Iterable[str]) -> bool:
    """Return whether files look like variants of one model: each name is the shortest of them, or adds to it."""
    families = sorted(filter(None, map(_family, names)), key=len)
    return all(families[0] in family for family in families)


def models_among(names: Iterable[str]) -> list[str]:
    """Return the first shard of each GGUF model among the relative paths `names`, skipping companion files."""
    return [name for name in _ggufs(names) if not (_is_projector(name) or head_kind(name) or _is_calibration(name))]


def heads_among(names: Iterable[str]) -> list[str]:
    """Return the draft heads among `names`."""
    return list(filter(head_kind, _ggufs(names)))


def head_kind(name: str) -> str | None:
    """Return the kind of draft head that a file or a choice names, as in `mtp-model-Q8_0.gguf`."""
    kind = PurePosixPath(name.lower()).name.partition("-")[0]
    return kind if kind in HEAD_KINDS else None


def _ggufs(names: Iterable[str]) -> list[str]:
    shown = (name for name in names if name.lower().endswith(".gguf") and not re.search(r"(^|/)\.", name))
    return sorted({shard_names(name)[0] for name in shown})


def _is_projector(name: str) -> bool:
    return "mmproj" in name.lower()


def _is_calibration(name: str) -> bool:
    # "imatrix.gguf" is calibration data, but "model-Q4_K_M-imatrix.gguf" is a model made with it.
    return "imatrix" in PurePosixPath(name.lower()).name and quantization(name) is None


def projectors_among(names: Iterable[str]) -> list[str]:
    """Return the projectors among `names`, with the best type first."""
    order = {kind: index for index, kind in enumerate(_PROJECTOR_TYPES)}
    found = filter(_is_projector, _ggufs(names))
    return sorted(found, key=lambda name: order.get(quantization(name) or "", len(order)))


def projector_of(model: str, names: Collection[str]) -> str | None:
    """Return the projector among `names` that belongs to `model`: one that is named after it, or has no other near."""
    for folder in PurePosixPath(model).parents if any(map(_is_projector, names)) else ():
        below = [name for name in names if not folder.parts or name.startswith(f"{folder}/")]
        models = models_among(below)
        other_homes = set(map(home, models)) - {folder, home(model)}
        if not (projectors := [name for name in projectors_among(below) if home(name) not in other_homes]):
            continue
        own, others = _family(model), set(map(_family, models))
        exact = [name for name in projectors if _family(name) == own]
        unclaimed = [name for name in projectors if _family(name) not in others]
        alike = [name for name in unclaimed if own and _family(name) and are_one_model([model, name])]
        return next(iter(exact or alike or (unclaimed if are_one_model(models) else ())), None)
    return None


def matching(models: list[str], choice: str | None) -> list[str]:
    """Return the models that match `choice`: a quantization, a file name or a pattern, in any letter case.

    With no choice, they are those of the best quantization.
    """
    if choice is None:
        best = min(models, key=rank, default="")
        return matching(models, kind) if (kind := quantization(best)) else models
    wanted = re.sub("^FP(?=16$|32$)", "F", choice.upper())
    pattern = shard_names(choice)[0].lower()
    found = (
        [name for name in models if quantization(name) == wanted]
        or [name for name in models if quantization(name) == f"UD-{wanted}"]
        or [name for name in models if name.lower() == pattern or fnmatchcase(name.lower(), pattern)]
        or [name for name in models if fnmatchcase(name.lower(), f"*/{pattern}")]
    )
    if not found:  # llama-server takes any part of a name that stands between separators.
        tagged = [name for name in models if re.search(rf"(^|[-./]){re.escape(choice)}[.-]", name, re.IGNORECASE)]
        found = matching(tagged, None)
    # Some publishers offer one model both whole and split.
    return [name for name in found if not (shard := _SHARD.fullmatch(name)) or shard["stem"] + ".gguf" not in found]


def total_size(model: str, sizes: Mapping[str, int]) -> int:
    """Return the bytes of all of a model's shards."""
    return sum(sizes.get(shard, 0) for shard in shard_names(model))


def fitting(models: list[str], sizes: Mapping[str, int], limit: float) -> list[str]:
    """Return the models of at most `limit` bytes, or else the smallest."""
    size = {model: total_size(model, sizes) for model in models}
    return [model for model in models if size[model] <= max(limit, min(size.values()))]


def choose(models: list[str], choice: str | None, source: str) -> str:
    """Return the one model that matches `choice`, or raise an error that lists what `source` has."""
    found = matching(models, choice)
    if len(found) == 1 or (found and are_one_model(found) and len(set(map(home, found))) == 1):
        return min(found, key=len)
    if found:
        raise ModelError(f"{source} has several models: {', '.join(found)}. Name one, as in {source}:{found[0]}")
    offered = sorted({quantization(name) or name for name in models})
    raise ModelError(f"{source} has no {choice}. It has {', '.join(offered)}. Name one, as in {source}:{offered[0]}")
