"""Downloads from the Hugging Face Hub. Its client makes downloads atomic and locked, in its own shared cache."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from llamasrv._cache import announce
from llamasrv.errors import ModelError
from llamasrv.models.paths import CONVERTER_INPUTS, digest, hub_folder, receipt
from llamasrv.models.sources import Folder, Source

_LISTING_TIMEOUT_S = 30
_WEIGHTS = (".gguf", ".safetensors", ".bin")


class Repository:
    """One commit of a repository, so that a push during the download cannot mix two versions."""

    def __init__(self, name: str) -> None:
        info = huggingface_hub.HfApi().model_info(name, timeout=_LISTING_TIMEOUT_S, files_metadata=True)
        self.name = name
        listing = sorted(info.siblings or (), key=lambda file: file.rfilename)
        self.files = [file.rfilename for file in listing]
        self.sizes: Mapping[str, int] = {file.rfilename: file.size for file in listing if file.size}
        # A change to the model card alone makes a new commit, but no new checkpoint.
        inputs = [file for file in listing if file.rfilename.endswith(CONVERTER_INPUTS)]
        self.checkpoint_version = digest([(file.rfilename, file.blob_id or info.sha) for file in inputs])
        # The Hub derives tags such as "base_model:quantized:org/name" from the model card.
        self.base_models = {tag.rpartition(":")[2].lower() for tag in info.tags or () if tag.startswith("base_model:")}
        self.commit = info.sha

    def fetch(self, file: str) -> Path:
        """Return the local path of `file`, downloading it if it is not cached."""
        if file not in self.files:
            raise ModelError(f"{self.name} is incomplete: it lacks {file}. Use another repository of this model.")
        try:
            cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.commit)
            if isinstance(cached, str):
                return Path(cached)
            if file.lower().endswith(_WEIGHTS):
                announce(f"Downloading {self.name}/{file}")
            known = {path.resolve() for path in hub_folder(self.name).glob("snapshots/**/*")}
            path = Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.commit))
        except Exception as error:  # The client's HTTP library and its downloader share no base class.
            raise ModelError(_error_message(self.name, error, f"Cannot download {file} from {self.name}")) from error
        if path.resolve() not in known:
            with suppress(OSError):
                receipt(path).parent.mkdir(parents=True, exist_ok=True)
                receipt(path).touch()
        return path


@contextmanager
def open_repository(name: str) -> Iterator[Source]:
    """Open a repository or, if the Hub is unreachable or refuses, its files in the Hub's local cache."""
    try:
        repository = Repository(name)
    except Exception as error:
        failure = error
    else:
        yield repository
        return
    reason = _error_message(name, failure, f"{name} is not a local path, is not cached, and cannot be fetched")
    if copy := _cached_copy(name):
        try:
            yield copy
        except ModelError as error:
            raise ModelError(f"{reason} The files of it that are cached will not do: {error}") from failure
    elif (path := Path(name).absolute()).parent.is_dir():
        # "models/smol" beside a folder "models" is most likely a mistyped path.
        raise ModelError(
            f"There is no model file or folder at {path}. Check the path. (If you meant the Hub: {reason})"
        ) from failure
    else:
        raise ModelError(reason) from failure


def gguf_repositories(name: str) -> Iterator[Repository]:
    """Yield the repositories of GGUFs that the publisher of the model `name`, or else ggml-org, has made of it."""
    for candidate in dict.fromkeys((f"{name}-GGUF", f"ggml-org/{name.partition('/')[2]}-GGUF")):
        try:
            repository = Repository(candidate)
        except Exception:  # Whatever the reason, the checkpoint can still be converted.
            continue
        # Anyone may publish a fine-tune under the name of a model that ggml-org has.
        if candidate.startswith(name) or name.lower() in repository.base_models:
            yield repository


def _cached_copy(name: str) -> Folder | None:
    """Return the newest cached snapshot of a repository that has weights, if any."""
    snapshots = hub_folder(name).glob("snapshots/*")
    for snapshot in sorted(snapshots, key=lambda path: path.stat().st_mtime, reverse=True):
        folder = Folder(snapshot, name)
        if any(file.lower().endswith(_WEIGHTS) for file in folder.files):
            return folder
    return None


def _error_message(name: str, error: Exception, failure: str) -> str:
    """Explain an error of the Hub's client, and how to fix it. `failure` says what could not be done."""
    # A refused download arrives wrapped in "not found in the cache".
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms at {constants.ENDPOINT}/{name}, then set HF_TOKEN to your token."
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{name} is neither a local path nor a Hub repository that you can see. "
            "Check the spelling; for a private repository, set HF_TOKEN."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{failure}: HF_HUB_OFFLINE is set. Unset it for one run."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        fix = "Check the name, and that HF_TOKEN may read it." if status in (401, 403, 404) else "Try again later."
        return f"{failure}: {constants.ENDPOINT} answered HTTP {status}. {fix}"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return f"{failure}: {error}. Set HF_HOME to a writable folder with enough space."
    return (
        f"{failure}: {str(error) or type(error).__name__}. Check the connection to {constants.ENDPOINT}, and try again."
    )
