"""Starts the server: the port first, so that a busy one fails before a long load."""

from __future__ import annotations

import gc
import socket
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext

import uvicorn

from llamasrv import LLM
from llamasrv.errors import RequestError
from llamasrv.native import machine, raw
from llamasrv.server.app import create_app
from llamasrv.server.served import Served
from llamasrv.server.settings import ServerOptions


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise RequestError(f"Cannot listen on {host} port {port}: {error.strerror}. Set --host or --port.") from None


def banner(served: Served, listener: socket.socket, options: ServerOptions) -> str:
    host, port = listener.getsockname()[:2]
    url = f"{'https' if options['ssl_certfile'] else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    model = served.model
    settings = model.options if isinstance(model, LLM) else options
    gpus = machine.gpus() if settings["n_gpu_layers"] != 0 else []
    backend = ", ".join(f"{gpu.backend} ({gpu.name})" for gpu in gpus) or "CPU"
    sharing = f", shared by up to {settings['n_parallel']} requests" if isinstance(model, LLM) else ""
    return (
        f"llamasrv is serving at {url}/v1 (reference: {url}/docs)\n"
        f"  model    {served.id}\n"
        f"  backend  {backend}, llama.cpp {raw.library.commit}\n"
        f"  threads  {settings['n_threads'] or machine.default_threads()}\n"
        f"  context  {model.n_ctx} tokens{sharing}"
    )


def serve(options: ServerOptions, observe: Callable[[Served], AbstractContextManager[object]] = nullcontext) -> None:
    with listen(options["host"], options["port"]) as listener, closing(Served(options)) as served, observe(served):
        config = uvicorn.Config(
            create_app(served, options),
            log_level="warning",
            access_log=False,
            ssl_certfile=options["ssl_certfile"],
            ssl_keyfile=options["ssl_keyfile"],
        )
        config.load()
        print(banner(served, listener, options), file=sys.stderr, flush=True)
        # What exists by now lives as long as the process, so no collection should stall a token to walk it.
        gc.freeze()
        uvicorn.Server(config).run([listener])
