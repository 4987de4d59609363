"""Connections to `ggml-rpc-server` workers.

They are never added to ggml's registry, from where they would join every later model. llama.cpp waits for a worker
without a deadline, and aborts when it loses one. So a worker is greeted from here first, and its socket is watched.
"""

from __future__ import annotations

import ctypes
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

import psutil

from llamasrv.errors import ClosedError, LibraryError, LlamasrvError, ModelError, RequestError
from llamasrv.native import _log, raw
from llamasrv.native._owner import Handle, process

PATIENCE = 5.0
WATCH_SECONDS = 0.5
# A machine that lost its power or its cable closes nothing. These probes find that out in about half a minute.
KEEP_ALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPALIVE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
# The one command that ggml-rpc.cpp keeps in every version: its number, and a size and that many bytes of capabilities.
HELLO = struct.pack("=BQ24x", 14, 24)
WELCOME = struct.Struct("=QBB26x")
PROTOCOL = (10, 0)

Address = tuple[str, int]


class User(Protocol):
    """A model with tensors on a worker."""

    _on_loss: Callable[[LlamasrvError], None] | None

    def _lose(self, reason: str) -> None: ...


class Worker(Handle):
    """Holds llama.cpp's one connection to a worker open. The models of a process share it."""

    def __init__(self, name: str, address: Address) -> None:
        self.name = name
        self.users = weakref.WeakSet[User]()
        self.loss: str | None = None
        _greet(name, address)
        with _log.captured_errors() as errors:
            registry = _add_server("{}:{}".format(*address).encode())
            count = raw.ggml_backend_reg_dev_count(registry) if registry else 0
            self.devices: list[int] = [raw.ggml_backend_reg_dev_get(registry, index) for index in range(count)]
            backend = raw.ggml_backend_dev_init(self.devices[0], None) if count else None
        if not backend:
            raise ModelError(f"Cannot use the RPC worker {name}: {_log.reason(errors)}.")
        self._socket = twin = _twin_socket(address)

        def hang_up(backend: int) -> None:
            raw.ggml_backend_free(backend)
            if twin:
                twin.close()

        super().__init__(backend, hang_up)
        threading.Thread(target=_watch, args=[weakref.ref(self)], name="llamasrv-rpc-watch", daemon=True).start()

    def is_stranded(self) -> bool:
        try:
            return bool(self._socket and not self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def check(self) -> None:
        """If the connection is gone, close the models that needed it."""
        with _noticing:
            if not self.loss and self.is_stranded():
                self.loss = (
                    f"The RPC worker {self.name} died or was cut off, and its part of the model is lost. "
                    "Start it again, and then restart this process."
                )
                _log.logger.critical("%s", self.loss)
                for user in list(self.users):
                    user._lose(self.loss)


_workers = weakref.WeakValueDictionary[Address, Worker]()
_connecting = threading.Lock()
_noticing = threading.Lock()


def connect(endpoints: Sequence[str]) -> list[Worker]:
    """`endpoints` are HOST:PORT."""
    if endpoints and not raw.ggml_backend_reg_by_name(b"RPC"):
        raise LibraryError(
            f"rpc needs a llama.cpp that was built with -DGGML_RPC=ON, and {raw.library.load()} was not. "
            "Point LLAMASRV_LIB_PATH at such a build, or reinstall with "
            f'CMAKE_ARGS="-DGGML_RPC=ON" pip install --force-reinstall --no-cache-dir --no-deps '
            f"--no-binary llama-cpp-python llama-cpp-python=={raw.library.package_version}"
        )
    names: dict[Address, str] = {}
    for name in endpoints:
        if (address := _resolve(name)) in names:
            raise RequestError(f"rpc names one worker twice, as {names[address]} and {name}.", "rpc")
        names[address] = name
    return [_worker(name, address) for address, name in names.items()]


def _resolve(name: str) -> Address:
    host, _, port = name.partition(":")
    try:
        return socket.gethostbyname(host), int(port)
    except (OSError, UnicodeError):
        raise ModelError(f"Cannot reach the RPC worker {name}: {host} has no IPv4 address.") from None


def _worker(name: str, address: Address) -> Worker:
    with _connecting:
        worker = _workers.get(address) or _workers.setdefault(address, Worker(name, address))
    if worker.process != process():
        raise ClosedError(f"The RPC worker {name} is connected to the parent process, and serves only one.")
    worker.check()
    if worker.loss:
        raise ModelError(worker.loss)
    return worker


def _exchange(name: str, address: Address, message: bytes) -> bytes:
    """The start of what the worker says to `message`, on a connection of its own."""
    try:
        connection = socket.create_connection(address, PATIENCE)
    except OSError as error:
        raise ModelError(
            f"Cannot reach the RPC worker {name}: {error.strerror or error}. "
            "Start ggml-rpc-server there with that --port, and a --host that this machine can reach."
        ) from None
    with suppress(OSError), connection, connection.makefile("rb") as replies:
        try:
            connection.sendall(message)
            connection.shutdown(socket.SHUT_WR)
            return replies.read(WELCOME.size)
        except TimeoutError:
            raise ModelError(
                f"The RPC worker {name} did not answer within {PATIENCE:g} s. A worker serves one process at a time: "
                "stop its other client, or restart it if it hangs."
            ) from None
    return b""


def _greet(name: str, address: Address) -> None:
    # A busy worker would find a greeting later, answer a closed socket, and die of SIGPIPE. To nothing, it hangs up.
    _exchange(name, address, b"")
    size, major, minor = WELCOME.unpack(_exchange(name, address, HELLO).ljust(WELCOME.size))
    if size != WELCOME.size - 8 or major != PROTOCOL[0] or minor > PROTOCOL[1]:
        raise ModelError(
            f"{name} is not a ggml-rpc-server of protocol {PROTOCOL[0]}.{PROTOCOL[1]}. "
            f"Check the port, and build the worker from llama.cpp {raw.library.commit}."
        )


def _add_server(endpoint: bytes) -> int | None:
    function = raw.ggml_backend_reg_get_proc_address(
        raw.ggml_backend_reg_by_name(b"RPC"), b"ggml_backend_rpc_add_server"
    )
    registry: int | None = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(function)(endpoint)
    return registry


def _twin_socket(address: Address) -> socket.socket | None:
    """A second descriptor of llama.cpp's connection. Windows does not tell which one that is."""
    for connection in psutil.Process().net_connections("tcp4"):
        if connection.raddr == address and connection.fd >= 0:
            twin = socket.fromfd(connection.fd, socket.AF_INET, socket.SOCK_STREAM)
            twin.setblocking(True)  # A default timeout would make llama.cpp's descriptor non-blocking too.
            twin.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option in KEEP_ALIVE.keys() & vars(socket).keys():
                twin.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), KEEP_ALIVE[option])
            return twin
    return None


def _watch(reference: weakref.ref[Worker]) -> None:
    while (worker := reference()) and not worker.loss:
        worker.check()
        del worker
        time.sleep(WATCH_SECONDS)


def can_outlive(abort: str) -> bool:
    """Whether llama.cpp aborts for a lost worker, and all who wait for that worker have been told instead."""
    if "Remote RPC server" not in abort:
        return False
    workers = list(_workers.values())
    for worker in workers:
        worker.check()
    users = [user for worker in workers if worker.loss for user in worker.users]
    return bool(users) and all(user._on_loss for user in users)
