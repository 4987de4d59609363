"""Turns the server's options into a spec for each model: its name and settings. Nothing is loaded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamasrv._options import as_text, checked, only, split_commas
from llamasrv.api.input.defaults import with_defaults
from llamasrv.api.input.templates import read_template
from llamasrv.api.options import LLMOptions
from llamasrv.errors import ModelError, RequestError
from llamasrv.loading.options import split_scale
from llamasrv.models import DEFAULT_MODEL, files, resolve
from llamasrv.models.names import is_repository, local_path, split_choice
from llamasrv.native.devices.placement import Placement
from llamasrv.native.header import Header, ModelKind, read_header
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
    is_one_of_several: bool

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
        header = read_header(resolve(self.settings["model"]), self.settings["override_kv"])
        if not self.embeds(header):
            return False, {**only(LLMOptions, self.settings), "lora": self.adapters}
        self.check_as_embedder()
        # A batch size and a context length that are given for every model are meant for those that generate.
        options = {name: self.settings.get(name) for name in (*EMBEDDER_OPTIONS, *self.own & {"n_batch"})}
        if (n_ctx := self.settings["n_ctx"]) and self.is_one_of_several and "n_ctx" not in self.own:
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
    """Return the specs of all the models.

    Those of `model` come first. One that `models` has too takes its other settings from there.
    """
    given = list(_parse_model_flag(options["model"] or ([] if options["models"] else DEFAULT_MODEL)))
    _refuse_duplicates([name for name, _ in given])
    tables: dict[str, Mapping[str, Any]] = {
        name: {**options["models"].get(name, {}), "model": location} for name, location in given
    }
    tables |= {name: table for name, table in options["models"].items() if name not in tables}
    shared: dict[str, Any] = {**only(ModelConfig, options)}
    if shared["idle_timeout"] is None:
        shared["idle_timeout"] = DEFAULT_IDLE_TIMEOUT if len(tables) > 1 else 0
    if len(tables) > 1:
        _refuse_single_model_flags(options)
    models = []
    for name, table in tables.items():
        own = checked_subset(ModelConfig, table, f"models.{name}.")
        defaults = with_defaults(own.get("defaults", {}), shared["defaults"])
        settings = checked(ModelConfig, {**shared, **own, "defaults": defaults})
        models.append(ModelSpec(options["alias"] or name, settings, frozenset(own), len(tables) > 1))
    all_names = [name for model in models for name in (model.name, *model.settings["lora"])]
    _refuse_duplicates(all_names)
    if invalid := [name for name in all_names if not (0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable())]:
        raise RequestError(
            f"{invalid[0][:80]!r} cannot name a model: use 1 to {MAX_NAME_CHARACTERS} visible characters."
        )
    return models


def check_sources(model: ModelSpec) -> Path | None:
    """Raise for what is sure to fail on first use. Returns the GGUF, if that needs no download or conversion."""
    Placement(model.settings)  # Raises for a missing device, or an RPC worker that does not answer.
    read_template(model.settings["chat_template"])
    projector = str(model.settings["mmproj"] or "none")
    projectors = [] if projector.lower() == "none" else [projector]
    for text in [model.settings["model"], *model.adapter_files, *projectors]:
        path = _path(text)
        if path.is_file():
            files.checked(path)
        elif not path.exists() and not is_repository(text.partition(":")[0]):
            advice = "Check the path, or name a Hub repository: org/repo."
            raise ModelError(f"There is no file or folder at {path}, which the model {model.name} needs. {advice}")
    path = _path(model.settings["model"])
    return files.checked(path) if path.is_file() else None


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
            if not equals or item.startswith(("/", "./", "../", "~")) or _exists(item):
                # Name a file without its directories, which clients should not see.
                path, location = local_path(item), item
                name = path.name if item and (_exists(item) or Path(item).is_absolute()) else item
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
