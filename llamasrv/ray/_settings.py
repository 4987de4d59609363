"""Splits `build`'s arguments between the server and Ray, and gives Ray defaults that suit continuous batching."""

from __future__ import annotations

import inspect
import math
import os
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel
from ray import serve

from llamasrv._options import checked, request_error
from llamasrv.api.input.defaults import RequestDefaults
from llamasrv.cli.flags import given_options
from llamasrv.errors import RequestError
from llamasrv.server import config
from llamasrv.server.registry.specs import model_specs
from llamasrv.server.settings import ServerFlags, ServerOptions

RAY_OPTIONS = set(inspect.signature(serve.deployment).parameters) - {"_func_or_class", "name", "version", "user_config"}
ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"

# Ray's proxy owns the socket, and it starts before any application is built.
_PROXY_OPTIONS = {
    "host": "http_options.host",
    "port": "http_options.port",
    "ssl_certfile": "http_options.ssl_certfile",
    "ssl_keyfile": "http_options.ssl_keyfile",
    "client_timeout": "http_options.keep_alive_timeout_s",
    "root_path": "the application's route_prefix",
}
# A replica knows its number of slots only once it has read the model. Most models get this many.
_DEFAULT_SLOTS = 32
# The replicas' limits are the ones that count, so Ray's default of 5 must not come before them.
_UNLIMITED = 100_000
# The server logs each request itself, with its tokens.
_NO_ACCESS_LOG = {"enable_access_log": False}


def split_options(args: Mapping[str, Any]) -> tuple[ServerOptions, dict[str, Any]]:
    """Return the server's options, and Ray's."""
    known = [*ServerOptions.__annotations__, *RequestDefaults.__annotations__, "config", *RAY_OPTIONS]
    if unknown := [name for name in args if name not in known]:
        raise request_error([{"type": "extra_forbidden", "loc": unknown[:1]}], known)
    given = {name: value for name, value in args.items() if value is not None}
    scaling = {name: _parse_value(name, given.pop(name)) for name in RAY_OPTIONS & given.keys()}
    return _server_options(given), scaling


def _server_options(args: dict[str, Any]) -> ServerOptions:
    """Merge the server's options. As with flags, an argument overrides its variable, and both override the file."""
    path, models = args.pop("config", os.environ.get("LLAMASRV_CONFIG")), _parse_value("models", args.pop("models", {}))
    from_file = _read(Path(path).expanduser().absolute()) if path else {}
    variables = {**given_options(Namespace(), ServerFlags), **given_options(Namespace(), RequestDefaults)}
    for name, instead in _PROXY_OPTIONS.items():
        for source, spelled in ((args, name), (variables, f"LLAMASRV_{name.upper()}"), (from_file, f"{path}: {name}")):
            if name in source:
                raise RequestError(
                    f"{spelled} has no effect behind Ray's proxy. Set {instead} in Serve's config.", name
                )
    options = config.merge_options(from_file, {**variables, **args})
    options["models"] |= checked(ServerOptions, {"models": models})["models"]
    return options


def _read(path: Path) -> dict[str, Any]:
    try:
        return config.file_options(config.read_document(path, "TOML"), path.parent)
    except RequestError as error:
        raise RequestError(f"{path}: {error}", "config") from None


def _parse_value(name: str, value: Any) -> Any:
    """Parse a string as YAML, since `serve run` gives every argument as text."""
    try:
        return yaml.safe_load(value) if isinstance(value, str) else value
    except yaml.YAMLError:
        raise RequestError(f"{name}: write it as YAML or JSON, as in 2 or '{{num_cpus: 4}}'.", name) from None


def replica_deployment(options: ServerOptions, scaling: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `serve.deployment` for the replicas: defaults, overridden by `scaling`."""
    models = [model.settings for model in model_specs(options)]
    slots = max(model["n_parallel"] or _DEFAULT_SLOTS for model in models)
    defaults: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": max(model["n_threads"] or 1 for model in models)},
        "request_router_config": {"request_router_class": ROUTER},
        # With this many, a freed slot is filled at once. Other requests wait in Ray, where any replica can take them.
        "max_ongoing_requests": 2 * slots,
        # Ray counts a request as queued while it picks the replica, however idle that is.
        "max_queued_requests": slots + options["max_queue"],
        # Ray replaces a replica after three failed checks.
        "health_check_period_s": 2,
        "graceful_shutdown_timeout_s": options["drain_timeout"],
        "logging_config": _NO_ACCESS_LOG,
    }
    if scaling.get("num_replicas") == "auto" or "autoscaling_config" in scaling:
        defaults["autoscaling_config"] = {"target_ongoing_requests": math.ceil(slots / 2)}
    return defaults | {name: _merge_setting(defaults.get(name), value) for name, value in scaling.items()}


def _merge_setting(default: Any, value: Any) -> Any:
    """Merge `value` into `default`, so that setting one key of a group, such as `num_gpus`, keeps the others."""
    if isinstance(default, dict) and isinstance(value, BaseModel):
        value = value.model_dump(exclude_unset=True)
    return default | value if isinstance(default, dict) and isinstance(value, dict) else value


def auxiliary_deployment(options: ServerOptions) -> dict[str, Any]:
    """Return the arguments for a deployment without a model. Like Ray's proxy, it reserves no CPU."""
    return {
        "ray_actor_options": {"num_cpus": 0},
        "max_ongoing_requests": _UNLIMITED,
        "graceful_shutdown_timeout_s": options["drain_timeout"],
        "logging_config": _NO_ACCESS_LOG,
    }
