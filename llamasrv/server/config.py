"""The file of `--config`: the server's options at the top, and a table for each model."""

from __future__ import annotations

import json
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llamasrv.errors import RequestError
from llamasrv.models.names import is_repository
from llamasrv.native._options import checked, split_commas
from llamasrv.server.settings import ModelEntry, ServerFlags, ServerOptions, given_part

Table = dict[str, Any]

VERSION = 1
MOST_FILE_BYTES = 2**20


def read_document(path: Path, syntax: str) -> Table:
    """`syntax` is TOML, JSON or YAML."""
    import yaml  # A server that has no file starts sooner without it.

    try:
        with path.open("rb") as file:
            data = file.read(MOST_FILE_BYTES + 1)
    except OSError as error:
        raise RequestError(f"It cannot be read: {error.strerror}.") from None
    if len(data) > MOST_FILE_BYTES:
        raise RequestError(f"It is larger than {MOST_FILE_BYTES // 2**20} MiB, so it is no file of settings.")
    parse: Any = {"TOML": tomllib.loads, "JSON": json.loads, "YAML": yaml.safe_load}[syntax]
    try:
        document = parse(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise RequestError("It is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise RequestError("It is nested too deeply.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise RequestError(f"It is not valid {syntax}: {' '.join(str(error).split())}") from None
    if not (isinstance(document, dict) and document):
        raise RequestError("It must hold settings by name, and has none.")
    return document


def file_options(document: Table, folder: Path) -> Table:
    """The options that a document of our own format sets. Its relative paths start at `folder`."""
    top = _spelled(document, "")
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
    options = _anchored(given_part(ServerOptions, top), folder)
    return options | {"models": {name: _anchored(_entry(name, table), folder) for name, table in models.items()}}


def combined(from_file: Table, given: Mapping[str, Any]) -> ServerOptions:
    """`given` is what flags and variables set. It beats the file, a model's own table included."""
    beaten = given.keys() - {"model"}
    models = {
        name: {key: value for key, value in table.items() if key not in beaten}
        for name, table in from_file.get("models", {}).items()
    }
    return checked(ServerOptions, {**from_file, **given, "models": models})


def _entry(name: str, table: Any) -> Table:
    place = f"models.{name}."
    if not isinstance(table, dict):
        raise RequestError(f'models.{name} must be a table: write [models.{name}], and under it model = "...".')
    table = _spelled(table, place)
    for key, value in table.items():
        if key not in ModelEntry.__annotations__ and isinstance(value, dict) and "model" not in table:
            raise RequestError(f'A name with a dot in it needs quotes, as in [models."{name}.{key}"].')
        if key == "alias":
            raise RequestError(f"{place}alias is not supported: the table's own name is the model's id.")
        if key in ServerFlags.__annotations__.keys() - ModelEntry.__annotations__.keys():
            raise RequestError(f"{place}{key} is an option of the whole server: move it above the first table.")
    return given_part(ModelEntry, table, place)


def _spelled(table: Table, place: str) -> Table:
    """A key may be written as its flag or its variable is: n_ctx, n-ctx or N_CTX."""
    spelled: Table = {}
    for key, value in table.items():
        if (name := key.lower().replace("-", "_")) in spelled:
            raise RequestError(f"{place}{name} is given twice. Keep one.")
        spelled[name] = value
    return spelled


def _anchored(table: Table, folder: Path) -> Table:
    def file(text: str) -> str:
        return str(folder / os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises for an unknown user

    def weights(text: str) -> str:
        location = text.partition(":")[0]
        is_remote = "://" in text or (is_repository(location) and not (folder / location).exists())
        return text if is_remote else file(text)

    def draft(text: str) -> str:
        return text if text.lower().partition(":")[0] in ("", "ngram", "layers", "none") else weights(text)

    changes: dict[str, Any] = {
        "model": weights,
        "mmproj": lambda given: given if str(given).lower() == "none" else weights(str(given)),
        "draft": lambda listed: ",".join(map(draft, split_commas(listed))),
        "lora": lambda adapters: {name: weights(text) for name, text in adapters.items()},
        "chat_template": lambda text: text if "{" in text else file(text),
        "default_lora": weights,
        "ssl_certfile": file,
        "ssl_keyfile": file,
    }
    return {key: changes[key](value) if value and key in changes else value for key, value in table.items()}
