"""What `llamasrv pull` also asks the Hub: whether a model has changed, and what could draft for it."""

from __future__ import annotations

import re
import tempfile
from contextlib import suppress
from pathlib import Path

from llamasrv._cache import announce
from llamasrv.models import files, paths, removal
from llamasrv.models.hub import Repository
from llamasrv.models.names import is_repository, local_path, split_choice
from llamasrv.models.resolution import already_here, cached, resolve
from llamasrv.models.stores import stored_model

# The smallest member of each family whose members share one vocabulary, by the start of their names.
_SMALLEST = {
    "smollm2": "135M",
    "qwen2.5": "0.5B",
    "qwen2.5-coder": "0.5B",
    "qwen3": "0.6B",
    "gemma-3": "270m",
    "granite-4.0": "350m",
}
_SIZED = re.compile(r"(?P<start>.*[/_](?P<family>[^/_]+?))-(?:[\d.]+B(?:-A[\d.]+B)?)(?P<end>(?:-.*)?)", re.IGNORECASE)


def latest(name: str) -> Path:
    """Return the GGUF of `name`, as `resolve` does. If it is from a repository that has changed, it is replaced."""
    location, choice = split_choice(name)
    if not _is_from_hub(name) or not (old := cached(location, choice) or (None if choice else already_here(location))):
        return resolve(name)
    try:
        repository = Repository(paths.hub_repository(old) or location)
    except Exception as error:  # The client's HTTP library and its downloader share no base class.
        announce(f"Cannot check {location} for changes, so it stays as it is: {type(error).__name__}.")
        return old
    if old.is_relative_to(paths.models_dir()):
        return _convert_again(repository, old)
    for pointer in paths.repository_dir(repository.name).glob("projector-*.path"):
        pointer.unlink()
    return _download_again(repository, old)


def drafter_for(name: str, model: Path) -> str | None:
    """Return the name of a draft head in the model's repository, or else of a much smaller model of its family."""
    if not _is_from_hub(name):
        return None
    location = paths.hub_repository(model) or split_choice(name)[0]
    with suppress(Exception):  # Advice is not worth an error.
        if heads := files.heads_among(Repository(location).files):
            return f"{location}:{min(heads, key=files.rank)}"
        if (sized := _SIZED.fullmatch(location)) and (size := _SMALLEST.get(sized["family"].lower())):
            sibling = Repository(f"{sized['start']}-{size}{sized['end']}")
            if sibling.name.lower() != location.lower():
                return sibling.name if files.models_among(sibling.files) else f"{sibling.name}:Q4_K_M"
    return None


def _is_from_hub(name: str) -> bool:
    location, _ = split_choice(name)
    return is_repository(location) and not (local_path(location).exists() or stored_model(name))


def _download_again(repository: Repository, old: Path) -> Path:
    """Fetch the present version of the download `old`, and make every name that led to that lead to this."""
    if (file := paths.hub_file(old)) not in repository.files:
        listing = files.heads_among(repository.files) if files.head_kind(file) else files.models_among(repository.files)
        if not listing:
            return old
        file = files.choose(listing, files.quantization(file), repository.name)
    shards = [repository.fetch(shard) for shard in files.shard_names(file)]
    new = files.checked(shards[0])
    previous = [old.with_name(shard) for shard in files.shard_names(old.name)]
    if [path.resolve() for path in previous] != [path.resolve() for path in shards]:
        for pointer in paths.models_dir().glob("hub/*/*/*.path"):
            if paths.read_pointer(pointer) == old:
                paths.write_pointer(pointer, new)
        if not removal.from_other_programs(previous):
            removal.delete(previous)
        announce(f"Updated {repository.name}/{file}")
    return new


def _convert_again(repository: Repository, old: Path) -> Path:
    """Convert the checkpoint again if it has changed. The old file stays until the new one is whole."""
    from llamasrv.models.convert import convert

    record = paths.version_file(old)
    if record.is_file():
        is_current = record.read_text() == repository.checkpoint_version
    else:
        is_current = (paths.hub_folder(repository.name) / "snapshots" / str(repository.commit)).is_dir()
    if not is_current:
        with tempfile.TemporaryDirectory(prefix=".", dir=old.parent) as scratch:
            convert(repository, old.stem.rpartition("-")[2], Path(scratch, old.name))
            for made in Path(scratch).glob("*.gguf"):
                made.replace(old.with_name(made.name))
        announce(f"Updated {repository.name}")
    with suppress(OSError):
        record.write_text(repository.checkpoint_version)
    return old
