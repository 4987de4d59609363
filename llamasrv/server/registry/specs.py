"""Turns the server's options into a spec for each model: its name and settings. Nothing is loaded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamasrv._options import as_text, checked, only, split_commas
from llamasrv.api.input.defaults import with_defaults
from llamasrv.api.input.manifests import with_manifest
from llamasrv.api.input.templates import read_template
from llamasrv.api.options import LLMOptions
from llamasrv.errors import ModelError, RequestError
from llamasrv.loading.files import model_header
from llamasrv.loading.options import split_scale
from llamasrv.models import DEFAULT_MODEL
from llamasrv.models.names import is_hub_name, local_path, split_choice
from llamasrv.models.resolution import local_file
from llamasrv.models.stores import models_in
from llamasrv.native.devices.placement import Placement
from llamasrv.native.header import Header, ModelKind
from llamasrv.native.weights import ModelOptions
from llamasrv.server.settings import ModelConfig, ServerOptions, checked_subset

MAX_NAME_CHARACTERS = 256
# Seconds that one of several models stays loaded without a request.
DEFAULT_IDLE_TIMEOUT = 600
EMBEDDER_OPTIONS = ("pooling", "n_ctx", "n_threads", "own_kernels", *ModelOptions.__annotations__)
_SINGLE_MODEL_OPTIONS = ("alias", "lora", "default_lora", "mmproj", "chat_template", "tool_format", "pooling")


@dataclass(frozen=True)
class ModelSpec:
    """A model's name and settings, as the operator configured them."""

    name: str
    settings: ModelConfig
    own: frozenset[str]
    """The settings that were given for this model alone."""

    @property
    def adapters(self) -> dict[str, str]:
        """The `lora` option of its `LLM`. The default adapter goes by the model's own name."""
        default = self.settings["default_lora"]
        return self.settings["lora"] | ({self.name: default} if default else {})

    @property
    def adapter_files(self) -> list[str]:
        return [split_scale(given)[0] for given in self.adapters.values()]

    def embeds(self, header: Header) -> bool:
        """Return whether the model with this header is served as an `Embedder`."""
        return header.kind is ModelKind.EMBEDDER or bool(self.settings["pooling"])

    def keywords(self) -> tuple[bool, dict[str, Any]]:
        """Return whether it embeds, and the keywords of its `Embedder` or `LLM`. This may download the model."""
        header = model_header(self.settings["model"], self.settings["override_kv"])
        if not self.embeds(header):
            return False, dict(
                with_manifest(self.settings["model"], {**only(LLMOptions, self.settings), "lora": self.adapters})
            )
        self.check_as_embedder()
        # A batch size that is given for every model is meant for those that generate.
        options = {name: self.settings.get(name) for name in (*EMBEDDER_OPTIONS, *self.own & {"n_batch"})}
        # llama-server and Ollama also cap it, and so their users' settings are often above the trained length.
        if n_ctx := self.settings["n_ctx"]:
            options["n_ctx"] = min(n_ctx, header.n_ctx_train)
        return True, options

    def check_as_embedder(self) -> None:
        """Raise if the model has a setting that an embedder cannot use. Shared ones may be meant for other models."""
        unused = self.own - {*EMBEDDER_OPTIONS, "model", "n_batch", "idle_timeout"}
        unused |= {name for name in ("lora", "default_lora") if self.settings.get(name)}
        if unused:
            names = ", ".join(sorted(unused))
            raise RequestError(f"{self.name} makes embeddings or ranks texts, and has no use for {names}.")


def model_specs(options: ServerOptions) -> list[ModelSpec]:
    """Return the specs of the models that are named, as against those in `models_dir`.

    Those of `model` come first. One that `models` has too takes its other settings from there.
    """
    given = list(
        _parse_model_flag(options["model"] or ([] if options["models"] or options["models_dir"] else DEFAULT_MODEL))
    )
    _refuse_duplicates([name for name, _ in given])
    tables: dict[str, Mapping[str, Any]] = {
        name: {**options["models"].get(name, {}), "model": location} for name, location in given
    }
    tables |= {name: table for name, table in options["models"].items() if name not in tables}
    if is_one_of_several := len(tables) > 1 or bool(options["models_dir"]):
        _refuse_single_model_flags(options)
    models = [_spec(name, table, options, is_one_of_several=is_one_of_several) for name, table in tables.items()]
    all_names = [name for model in models for name in (model.name, *model.settings["lora"])]
    _refuse_duplicates(all_names)
    if invalid := [name for name in all_names if not _is_valid(name)]:
        raise RequestError(
            f"{invalid[0][:80]!r} cannot name a model: use 1 to {MAX_NAME_CHARACTERS} visible characters."
        )
    return models


def folder_specs(options: ServerOptions) -> list[ModelSpec]:
    """Return the specs of the models that `models_dir` has now. Raises `OSError` if a folder cannot be read."""
    given, specs = options["models_dir"] or [], []
    for folder in [given] if isinstance(given, str) else given:
        for name, location, projector in models_in(local_path(folder)):
            table = {"model": str(location), "mmproj": None if options["mmproj"] else projector}
            if _is_valid(name):
                specs.append(_spec(name, table, options, is_one_of_several=True))
    return specs


def _spec(name: str, table: Mapping[str, Any], options: ServerOptions, *, is_one_of_several: bool) -> ModelSpec:
    shared: dict[str, Any] = {**only(ModelConfig, options)}
    if shared["idle_timeout"] is None:
        shared["idle_timeout"] = DEFAULT_IDLE_TIMEOUT * is_one_of_several
    own = checked_subset(ModelConfig, table, f"models.{name}.")
    defaults = with_defaults(own.get("defaults", {}), shared["defaults"])
    settings = checked(ModelConfig, {**shared, **own, "defaults": defaults})
    return ModelSpec(options["alias"] or name, settings, frozenset(own))


def _is_valid(name: str) -> bool:
    return 0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable()


def check_sources(model: ModelSpec) -> Path | None:
    """Raise for what is sure to fail on first use. Returns the GGUF, if that needs no download or conversion."""
    Placement(model.settings)  # Raises for a missing device, or an RPC worker that does not answer.
    read_template(model.settings["chat_template"])
    projector = str(model.settings["mmproj"] or "none")
    projectors = [] if projector.lower() == "none" else [projector]
    for text in [model.settings["model"], *model.adapter_files, *projectors]:
        if not (local_file(text) or (path := _path(text)).exists() or is_hub_name(text)):
            advice = "Check the path, or name a Hub repository: org/repo."
            raise ModelError(f"There is no file or folder at {path}, which the model {model.name} needs. {advice}")
    return local_file(model.settings["model"])


def _path(text: str) -> Path:
    return local_path(split_choice(text)[0])


def _exists(text: str) -> bool:
    try:
        return _path(text).exists()
    except OSError:  # Several paths together may be too long for one.
        return False


def _parse_model_flag(given: str | list[str]) -> Iterator[tuple[str, str]]:
    """Yield the name and location of each model in `--model`. A path that exists is never split at "," or "="."""
    for text in [given] if isinstance(given, str) else given:
        is_whole = "," not in text or _exists(text) or _exists(text.partition("=")[2] or text)
        for item in [text] if is_whole else split_commas(text):
            name, equals, location = map(str.strip, item.partition("="))
            if not equals or item.startswith(("/", "./", "../", "~")) or "://" in name or _exists(item):
                # Name a file without its directories, which clients should not see.
                path, location = local_path(item), item
                name = path.name if item and (_exists(item) or Path(item).is_absolute()) else item
                name = ":".join(filter(None, split_choice(item))) if "://" in item else name
            if not (name and location):
                raise RequestError(f"--model takes MODEL or NAME=MODEL, not {item!r}.", "model")
            yield as_text(name), location


def _refuse_duplicates(all_names: list[str]) -> None:
    if repeated := [name for name, count in Counter(all_names).items() if count > 1]:
        advice = "Give each a name of its own, as NAME=MODEL or NAME=FILE."
        raise RequestError(f"Two models or adapters are named {repeated[0]!r}. {advice}", "model")


def _refuse_single_model_flags(options: ServerOptions) -> None:
    for name in _SINGLE_MODEL_OPTIONS:
        value = options.get(name)
        if value and not (name == "mmproj" and str(value).lower() == "none"):
            advice = "Use NAME=MODEL" if name == "alias" else f"Set {name} under [models.NAME] in a --config file"
            raise RequestError(f"--{name.replace('_', '-')} is for one model, and there are several. {advice}.", name)
