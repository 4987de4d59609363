"""Which models a server has, under what names and with what settings. Nothing is loaded or downloaded here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamasrv.api.adapters import _split_scale
from llamasrv.api.loading import read_template
from llamasrv.errors import ModelError, RequestError
from llamasrv.models import DEFAULT_MODEL, files
from llamasrv.models.names import is_repository, local_path, split_choice
from llamasrv.native._devices import Placement
from llamasrv.native._options import checked, only, split_commas
from llamasrv.native.model import ModelOptions
from llamasrv.server.settings import ModelEntry, ServerOptions, given_part

MOST_NAME_CHARACTERS = 256
# Seconds that one of several models stays loaded without a request.
USUAL_IDLE_TIMEOUT = 600
EMBEDDER_OPTIONS = ("pooling", "n_ctx", "n_threads", "own_kernels", *ModelOptions.__annotations__)
_FOR_ONE_MODEL = ("alias", "lora", "default_lora", "mmproj", "chat_template", "pooling")


@dataclass(frozen=True)
class Listed:
    """A model, as the operator gave it."""

    name: str
    settings: ModelEntry
    own: frozenset[str]
    """The settings that were given for this model alone."""

    @property
    def adapters(self) -> dict[str, str]:
        """The `lora` option of its `LLM`. The default adapter goes by the model's own name."""
        default = self.settings["default_lora"]
        return self.settings["lora"] | ({self.name: default} if default else {})

    @property
    def adapter_files(self) -> list[str]:
        return [_split_scale(given)[0] for given in self.adapters.values()]

    def check_as_embedder(self) -> None:
        """Shared settings may be meant for the other models, but its own cannot be."""
        unused = self.own - {*EMBEDDER_OPTIONS, "model", "n_batch", "idle_timeout"}
        unused |= {name for name in ("lora", "default_lora") if self.settings.get(name)}
        if unused:
            listed = ", ".join(sorted(unused))
            raise RequestError(f"{self.name} makes embeddings or ranks texts, and has no use for {listed}.")


def lineup(options: ServerOptions) -> list[Listed]:
    """The models of `model` come first. One that `models` has too takes its other settings from there."""
    given = list(_named(options["model"] or ([] if options["models"] else DEFAULT_MODEL)))
    _refuse_repeats([name for name, _ in given])
    tables: dict[str, Mapping[str, Any]] = {
        name: {**options["models"].get(name, {}), "model": location} for name, location in given
    }
    tables |= {name: table for name, table in options["models"].items() if name not in tables}
    shared: dict[str, Any] = {**only(ModelEntry, options)}
    if shared["idle_timeout"] is None:
        shared["idle_timeout"] = USUAL_IDLE_TIMEOUT if len(tables) > 1 else 0
    if len(tables) > 1:
        _refuse_ambiguous(options)
    models = []
    for name, table in tables.items():
        own = given_part(ModelEntry, table, f"models.{name}.")
        settings = checked(ModelEntry, {**shared, **own})
        models.append(Listed(options["alias"] or name, settings, frozenset(own)))
    every_name = [name for model in models for name in (model.name, *model.settings["lora"])]
    _refuse_repeats(every_name)
    if odd := [name for name in every_name if not (0 < len(name) <= MOST_NAME_CHARACTERS and name.isprintable())]:
        raise RequestError(f"{odd[0][:80]!r} cannot name a model: use 1 to {MOST_NAME_CHARACTERS} visible characters.")
    return models


def check_sources(model: Listed) -> Path | None:
    """Refuses what is sure to fail on first use. Returns the GGUF, if that needs no download or conversion."""
    Placement(model.settings)  # A device that is missing, or a worker that does not answer.
    read_template(model.settings["chat_template"])
    projector = str(model.settings["mmproj"] or "none")
    for text in [model.settings["model"], *model.adapter_files, *[projector] * (projector.lower() != "none")]:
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


def _named(given: str | list[str]) -> Iterator[tuple[str, str]]:
    """A path that exists is taken whole, whatever commas and equals signs it holds."""
    for text in [given] if isinstance(given, str) else given:
        is_whole = "," not in text or _exists(text) or _exists(text.partition("=")[2] or text)
        for item in [text] if is_whole else split_commas(text):
            name, equals, location = map(str.strip, item.partition("="))
            if not equals or item.startswith(("/", "./", "../", "~")) or _exists(item):
                # Clients have no business knowing the server's folders.
                path, location = local_path(item), item
                name = path.name if item and (_exists(item) or Path(item).is_absolute()) else item
            if not (name and location):
                raise RequestError(f"--model takes MODEL or NAME=MODEL, not {item!r}.", "model")
            yield name, location


def _refuse_repeats(every_name: list[str]) -> None:
    if repeated := [name for name, count in Counter(every_name).items() if count > 1]:
        advice = "Give each a name of its own, as NAME=MODEL or NAME=FILE."
        raise RequestError(f"Two models or adapters are named {repeated[0]!r}. {advice}", "model")


def _refuse_ambiguous(options: ServerOptions) -> None:
    for name in _FOR_ONE_MODEL:
        value = options.get(name)
        if value and not (name == "mmproj" and str(value).lower() == "none"):
            advice = "Use NAME=MODEL" if name == "alias" else f"Set {name} under [models.NAME] in a --config file"
            raise RequestError(f"--{name.replace('_', '-')} is for one model, and there are several. {advice}.", name)
