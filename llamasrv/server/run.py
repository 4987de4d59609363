"""Starts the server: the port first, so that a busy one fails before a long load."""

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

from llamasrv import LLM
from llamasrv.errors import RequestError
from llamasrv.native import machine, raw
from llamasrv.server.access import is_loopback
from llamasrv.server.lifecycle import Server
from llamasrv.server.logs import configure_log
from llamasrv.server.served import Served
from llamasrv.server.settings import ServerOptions

logger = logging.getLogger("llamasrv.server")


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise RequestError(f"Cannot listen on {host} port {port}: {error.strerror}. Set --host or --port.") from None


def banner(served: Served, listener: socket.socket, options: ServerOptions) -> str:
    host, port = listener.getsockname()[:2]
    url = f"{'https' if options['ssl_certfile'] else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    lines = [
        ("model", name) if name == model.name else ("adapter", f"{name}, on {model.name}")
        for name, model in served.names.items()
    ]
    runner, every_setting = served.models[0].runner, [model.listed.settings for model in served.models]
    settings = runner.options if isinstance(runner, LLM) else every_setting[0]
    may_offload = any(one["n_gpu_layers"] != 0 for one in every_setting)
    gpus = runner.model._gpus if runner else machine.gpus() if may_offload else []
    backend = ", ".join(f"{gpu.backend} ({gpu.name})" for gpu in gpus) or "CPU"
    has_ours = isinstance(runner, LLM) and runner._engine.stepper._context._has_own_products
    kernels = ", with llamasrv's kernels" if has_ours else ""
    lines.append(("backend", f"{backend}, llama.cpp {raw.library.commit}{kernels}"))
    if runner:
        sharing = f", shared by up to {settings['n_parallel']} requests" if isinstance(runner, LLM) else ""
        lines.append(("threads", str(settings["n_threads"] or machine.default_threads())))
        lines.append(("context", f"{runner.n_ctx} tokens{sharing}"))
    else:
        lines.append(("loading", f"on first use, up to {min(len(served.models), options['max_loaded'])} at once"))
    opening = f"llamasrv is serving at {url}/v1 (chat: {url}/, reference: {url}/docs)"
    return "\n".join([opening, *(f"  {label:<8} {text}" for label, text in lines)])


def check_certificate(options: ServerOptions) -> None:
    certificate, key = options["ssl_certfile"], options["ssl_keyfile"]
    if key and not certificate:
        raise RequestError("--ssl-keyfile needs --ssl-certfile.")
    try:
        if certificate:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        advice = "--ssl-certfile and --ssl-keyfile take a PEM certificate and its unencrypted key"
        raise RequestError(f"Cannot serve HTTPS with {certificate}: {error.strerror}. {advice}.") from None


def serve(options: ServerOptions, observe: Callable[[Served], AbstractContextManager[object]] = nullcontext) -> None:
    """Returns once SIGTERM has drained the server. If an engine dies or hangs, the process exits with status 1."""
    configure_log(options)
    check_certificate(options)
    with listen(options["host"], options["port"]) as listener, closing(Served(options)) as served, ExitStack() as stack:
        server = Server(served, options)
        stack.callback(server.exit_if_stuck)
        stack.enter_context(observe(served))
        if threading.current_thread() is threading.main_thread():
            # uvicorn raises the signal again when it is done, which by default would kill us before the model closes.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, server.handle_exit))
        _announce(served, listener, options)
        # What exists by now lives as long as the process, so no collection should stall a token to walk it.
        gc.freeze()
        server.run([listener])
    if server.exit_status:
        raise SystemExit(server.exit_status)


def _announce(served: Served, listener: socket.socket, options: ServerOptions) -> None:
    if not options["api_key"] and not is_loopback(listener.getsockname()[0]):
        logger.warning("Anyone who can reach %s can use this server. Set --api-key.", options["host"])
    if options["log_format"] == "json":
        logger.info("%s", banner(served, listener, options))
    else:
        print(banner(served, listener, options), file=sys.stderr, flush=True)
