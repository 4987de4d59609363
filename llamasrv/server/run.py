"""Starts the server. The port is opened first, so that a busy one fails before a long model load."""

from __future__ import annotations

import gc
import logging
import signal
import socket
import ssl
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from typing import Any

from llamasrv import LLM, Embedder, _disk_store
from llamasrv._options import split_commas
from llamasrv.errors import RequestError
from llamasrv.install.backends import unused_gpu
from llamasrv.native import raw
from llamasrv.native.devices import machine
from llamasrv.server.http.auth import is_loopback
from llamasrv.server.http.executors import SWITCH_INTERVAL_SECONDS
from llamasrv.server.lifecycle import Server
from llamasrv.server.logs import configure_log
from llamasrv.server.registry.model_registry import ModelRegistry
from llamasrv.server.settings import ServerOptions

logger = logging.getLogger("llamasrv.server")


def listen(host: str, port: int) -> socket.socket:
    """Open the listening socket, or raise `RequestError`."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise RequestError(f"Cannot listen on {host} port {port}: {error.strerror}. Set --host or --port.") from None


def banner(registry: ModelRegistry, listener: socket.socket, options: ServerOptions) -> str:
    """Return the startup message: the URL, the models, the backend and the main settings."""
    host, port = listener.getsockname()[:2]
    url = f"{'https' if options['ssl_certfile'] else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    lines = [
        ("model", name) if name == model.name else ("adapter", f"{name}, on {model.name}")
        for name, model in registry.names.items()
    ]
    instance = None if registry.has_several else registry.models[0].instance
    all_settings: list[Any] = [model.spec.settings for model in registry.models] or [options]
    settings = instance.options if isinstance(instance, LLM) else all_settings[0]
    may_offload = any(one["n_gpu_layers"] != 0 for one in all_settings)
    local_gpus = machine.gpus() if may_offload and not instance else []
    gpus = instance.model.gpus if instance else local_gpus
    backend = ", ".join(f"{gpu.backend} ({gpu.name})" for gpu in gpus) or "CPU"
    has_own_kernels = isinstance(instance, LLM) and instance.runtime.engine.has_own_matmul
    kernels = ", with llamasrv's kernels" if has_own_kernels else ""
    lines.append(("backend", f"{backend}, llama.cpp {raw.library.commit}{kernels}"))
    if gpus and isinstance(instance, LLM):
        lines.append(("offload", _describe_offload(instance)))
    if instance:
        lines.append(("threads", str(settings["n_threads"] or machine.default_threads())))
        lines.append(("context", _describe_context(instance)))
        if isinstance(instance, LLM):
            lines.append(("drafts", _describe_drafts(instance, all_settings[0]["draft"])))
            lines.append(("tools", instance.runtime.chat_format.describe_tools()))
    else:
        lines.append(("loading", f"on first use, up to {options['max_loaded']} at once"))
    if most := max(one["cache_disk"] or 0 for one in (options, *all_settings)):
        lines.append(("disk", f"up to {most} MiB of encrypted prompts in {_disk_store.root()} (off: --cache-disk 0)"))
    heading = f"llamasrv is serving at {url}/v1 (chat: {url}/, reference: {url}/docs)"
    return "\n".join([heading, *(f"  {label:<8} {text}" for label, text in lines)])


def _describe_context(llm: LLM | Embedder) -> str:
    if isinstance(llm, Embedder):
        return f"{llm.n_ctx} tokens"
    n_ctx = llm.options["n_ctx"]
    each = f", at most {llm.n_ctx} each" if llm.n_ctx != n_ctx else ""
    return f"{n_ctx} tokens, shared by up to {llm.options['n_parallel']} requests{each}"


def _describe_drafts(llm: LLM, given: str) -> str:
    """Name the drafters in use, and point out a draft model that nobody asked for."""
    names = split_commas(llm.options["draft"])
    is_paired = "/" in names[-1] and names[-1] not in split_commas(given)
    return ", ".join(names) + (" (a smaller model that is already downloaded; see --draft)" if is_paired else "")


def _describe_offload(llm: LLM) -> str:
    # llama.cpp counts the output as a layer.
    total, layout = llm.model.n_layer + 1, llm.runtime.plan.layout
    offloaded, experts = total if layout.n_gpu_layers < 0 else min(layout.n_gpu_layers, total), layout.n_cpu_moe
    moved = f", with the experts of {'all' if experts < 0 else f'the first {experts}'} on the CPU" if experts else ""
    return f"{offloaded} of {total} layers{moved}"


def check_certificate(options: ServerOptions) -> None:
    """Raise `RequestError` unless the TLS certificate and key, if any, can be loaded."""
    certificate, key = options["ssl_certfile"], options["ssl_keyfile"]
    if key and not certificate:
        raise RequestError("--ssl-keyfile needs --ssl-certfile.")
    try:
        if certificate:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        advice = "--ssl-certfile and --ssl-keyfile take a PEM certificate and its unencrypted key"
        raise RequestError(f"Cannot serve HTTPS with {certificate}: {error.strerror}. {advice}.") from None


def serve(
    options: ServerOptions, observe: Callable[[ModelRegistry], AbstractContextManager[object]] = nullcontext
) -> None:
    """Serve until SIGTERM has drained the server. If an engine dies or hangs, exit with status 1.

    `observe(registry)` is entered for as long as the server runs.
    """
    configure_log(options)
    check_certificate(options)
    with (
        listen(options["host"], options["port"]) as listener,
        closing(ModelRegistry(options)) as registry,
        ExitStack() as stack,
    ):
        server = Server(registry, options)
        stack.callback(server.exit_if_stuck)
        stack.enter_context(observe(registry))
        if threading.current_thread() is threading.main_thread():
            # uvicorn raises the signal again when it is done, which by default would kill us before the model closes.
            previous_handler = signal.signal(signal.SIGTERM, server.handle_exit)
            stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        _announce(registry, listener, options)
        # What exists by now lives as long as the process, so spare the garbage collector a pause to scan it.
        gc.freeze()
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
        server.run([listener])
    if server.exit_status:
        raise SystemExit(server.exit_status)


def _announce(registry: ModelRegistry, listener: socket.socket, options: ServerOptions) -> None:
    """Print the banner, and warn of a GPU that is not used, and of a server that is open without a key."""
    if not options["api_key"] and not is_loopback(listener.getsockname()[0]):
        logger.warning("Anyone who can reach %s can use this server. Set --api-key.", options["host"])
    wants_gpu = any(model.spec.settings["n_gpu_layers"] != 0 for model in registry.models)
    if wants_gpu and (message := unused_gpu()):
        logger.warning("%s", message)
    if options["log_format"] == "json":
        logger.info("%s", banner(registry, listener, options))
    else:
        print(banner(registry, listener, options), file=sys.stderr, flush=True)
