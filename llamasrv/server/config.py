"""Reads the `--config` file: the server's options at the top, and a table for each model."""

from __future__ import annotations

import json
import logging
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llamasrv._options import checked, split_commas
from llamasrv.api.input.defaults import RequestDefaults, with_defaults
from llamasrv.api.options import gather_defaults
from llamasrv.errors import RequestError
from llamasrv.loading.files import DRAFT_KEYWORDS
from llamasrv.models.names import is_hub_name
from llamasrv.models.stores import stored_model
from llamasrv.server.settings import ModelConfig, ServerFlags, ServerOptions, checked_subset

Table = dict[str, Any]

VERSION = 1
MAX_FILE_BYTES = 2**20


def read_document(path: Path, syntax: str) -> Table:
    """Parse a settings file. `syntax` is TOML, JSON or YAML."""
    import yaml  # A server that has no file starts sooner without it.

    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise RequestError(f"It cannot be read: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise RequestError(f"It is larger than {MAX_FILE_BYTES // 2**20} MiB, so it is no file of settings.")
    parse: Any = {"TOML": tomllib.loads, "JSON": json.loads, "YAML": yaml.safe_load}[syntax]
    try:
        document = parse(text := data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise RequestError("It is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise RequestError("It is nested too deeply.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise RequestError(f"It is not valid {syntax}: {' '.join(str(error).split())}") from None
    if not (isinstance(document, dict) and document):
        raise RequestError("It must hold settings by name, and has none.")
    # YAML reads a blank value as null, which is how llama-cpp-python's files say that there is no key.
    spelled = yaml.load(text, yaml.BaseLoader) if syntax == "YAML" else document
    for name, value in spelled.items():
        if name.lower().replace("-", "_") == "api_key" and value in ("", []):
            raise RequestError(f"{name} is empty, which would let anyone in. Give a key, or remove the line.")
    return document


def file_options(document: Table, folder: Path) -> Table:
    """Return the options that a document in llamasrv's format sets. Its relative paths start at `folder`."""
    top = _normalize_keys(document, "")
    version, models = top.pop("version", VERSION), top.pop("models", {})
    if type(version) is not int or version < 1:
        raise RequestError(f"version must be a whole number from 1, not {version!r}.")
    if version > VERSION:
        raise RequestError(f"It has version {version}, and this llamasrv reads up to {VERSION}. Upgrade llamasrv.")
    if not isinstance(models, dict):
        raise RequestError("models must have a table for each model, headed [models.NAME].")
    if top.get("host") == "":
        raise RequestError("host is empty. Leave it out, or write 0.0.0.0 to listen on every address.")
    if "model" in top:
        raise RequestError("model belongs in a model's table: put [models.NAME] above it.")
    options = _resolve_paths(checked_subset(ServerOptions, top), folder)
    return options | {
        "models": {name: _resolve_paths(_model_table(name, table), folder) for name, table in models.items()}
    }


def merge_options(from_file: Table, given: Mapping[str, Any]) -> ServerOptions:
    """Merge the file's options with `given`, from flags and variables, which override even a model's own table.

    Request defaults are the exception: a model's own are more specific than the server's, wherever those are set.
    """
    given = gather_defaults(given)
    defaults = with_defaults(given.get("defaults", {}), from_file.get("defaults", {}))
    overridden = given.keys() - {"model", "defaults"}
    models = {
        name: {key: value for key, value in table.items() if key not in overridden}
        for name, table in from_file.get("models", {}).items()
    }
    return checked(ServerOptions, {**from_file, **given, "models": models, "defaults": defaults})


def _model_table(name: str, table: Any) -> Table:
    """Check the table `[models.<name>]`, and return the options that it sets."""
    prefix = f"models.{name}."
    if not isinstance(table, dict):
        raise RequestError(f'models.{name} must be a table: write [models.{name}], and under it model = "...".')
    table = _normalize_keys(table, prefix)
    for key, value in table.items():
        is_option = key in ModelConfig.__annotations__ or key in RequestDefaults.__annotations__
        if not is_option and isinstance(value, dict) and "model" not in table:
            raise RequestError(f'A name with a dot in it needs quotes, as in [models."{name}.{key}"].')
        if key == "alias":
            raise RequestError(f"{prefix}alias is not supported: the table's own name is the model's id.")
        if key in ServerFlags.__annotations__.keys() - ModelConfig.__annotations__.keys():
            raise RequestError(f"{prefix}{key} is an option of the whole server: move it above the first table.")
    return checked_subset(ModelConfig, table, prefix)


def _normalize_keys(table: Table, prefix: str) -> Table:
    """Return `table` with its keys as option names: n_ctx may also be written n-ctx or N_CTX."""
    normalized: Table = {}
    for key, value in table.items():
        if (name := key.lower().replace("-", "_")) in normalized:
            raise RequestError(f"{prefix}{name} is given twice. Keep one.")
        normalized[name] = value
    # Files of version 1 may have this key, which never changed an answer.
    if normalized.pop("fill_table", None) is not None:
        logging.getLogger("llamasrv.server").warning("%sfill_table no longer has any effect. Remove it.", prefix)
    return normalized


def _file_name(text: str) -> str:
    """Return `text` as the system takes it. A name that the locale cannot spell is taken to be UTF-8 on disk."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode(errors="replace"))
    return text


def _resolve_paths(table: Table, folder: Path) -> Table:
    """Return `table` with its relative paths joined to `folder`. Names of models and URLs stay as they are."""

    def file(text: str) -> str:
        return str(folder / os.path.expanduser(_file_name(text)))  # noqa: PTH111 - Path.expanduser raises for an unknown user

    def weights(text: str) -> str:
        location = text.partition(":")[0]
        is_remote = "://" in text or ((is_hub_name(text) or stored_model(text)) and not (folder / location).exists())
        return text if is_remote else file(text)

    def draft(text: str) -> str:
        return text if text.lower().partition(":")[0] in ("", *DRAFT_KEYWORDS) else weights(text)

    resolvers: dict[str, Any] = {
        "model": weights,
        "models_dir": lambda given: file(given) if isinstance(given, str) else list(map(file, given)),
        "mmproj": lambda given: given if str(given).lower() == "none" else weights(str(given)),
        "draft": lambda spec: ",".join(map(draft, split_commas(spec))),
        "lora": lambda adapters: {name: weights(text) for name, text in adapters.items()},
        "chat_template": lambda text: text if "{" in text else file(text),
        "default_lora": weights,
        "ssl_certfile": file,
        "ssl_keyfile": file,
    }
    return {key: resolvers[key](value) if value and key in resolvers else value for key, value in table.items()}
