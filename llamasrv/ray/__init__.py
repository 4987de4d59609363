"""Replicas on Ray Serve: `serve run llamasrv.ray:build model=MODEL num_replicas=2`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

try:
    from ray import serve
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Replicas need llamasrv[ray]. In a clone: pip install '.[ray]'", name=error.name
    ) from error

from llamasrv.errors import RequestError
from llamasrv.ray._ingress import Ingress
from llamasrv.ray._replica import Replica
from llamasrv.ray._response_store import SharedStore
from llamasrv.ray._settings import auxiliary_deployment, replica_deployment, split_options

__all__ = ["build"]


def build(args: Mapping[str, Any]) -> serve.Application:
    """Return the application for `serve.run`. `args` holds the server's options, and Ray's for the replicas."""
    options, scaling = split_options(args)
    settings = replica_deployment(options, scaling)
    try:
        replicas = serve.deployment(Replica, name="replica", **settings)
    except (TypeError, ValueError) as error:
        raise RequestError(f"Ray Serve refuses these options: {error}") from None
    store = serve.deployment(SharedStore, name="responses", **auxiliary_deployment(options))
    ingress = serve.deployment(serve.ingress()(Ingress), name="front", **auxiliary_deployment(options))
    application: serve.Application = ingress.bind(options, replicas.bind(options), store.bind())
    return application
