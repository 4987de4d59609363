"""Connections to `ggml-rpc-server` workers.

Workers are never added to ggml's device registry, where every later model would pick them up. llama.cpp waits for a
worker without a timeout, and aborts when it loses one. So this module does a handshake of its own with a worker
first, and then polls llama.cpp's socket to detect a disconnection.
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
from llamasrv.native import raw
from llamasrv.native.runtime import logs
from llamasrv.native.runtime.handles import Handle, process

TIMEOUT_SECONDS = 5.0
POLL_SECONDS = 0.5
# A machine that lost its power or its cable does not close its sockets. Keep-alive detects that in about 30 s.
KEEP_ALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPALIVE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
# RPC_CMD_HELLO is the one command that ggml-rpc.cpp keeps in every version. The request is the command's number, a size
# and that many bytes of capabilities. The response starts with a size and the protocol's major and minor version.
HELLO_REQUEST = struct.pack("=BQ24x", 14, 24)
HELLO_RESPONSE = struct.Struct("=QBB26x")
PROTOCOL = (10, 0)

Address = tuple[str, int]


class RemoteModel(Protocol):
    """A model with tensors on a worker."""

    on_worker_loss: Callable[[LlamasrvError], None] | None
    """Fails the calls that are waiting for the model. None if its caller is itself blocked inside llama.cpp."""

    def _handle_worker_loss(self, reason: str) -> None:
        """Close the model, because one of its workers is gone."""


class Worker(Handle):
    """Holds llama.cpp's one connection to a worker open. The models of a process share it."""

    def __init__(self, name: str, address: Address) -> None:
        self.name = name
        self.users = weakref.WeakSet[RemoteModel]()
        self.loss_reason: str | None = None
        _handshake(name, address)
        with logs.captured_errors() as errors:
            registry = _add_server("{}:{}".format(*address).encode())
            count = raw.ggml_backend_reg_dev_count(registry) if registry else 0
            self.devices: list[int] = [raw.ggml_backend_reg_dev_get(registry, index) for index in range(count)]
            backend = raw.ggml_backend_dev_init(self.devices[0], None) if count else None
        if not backend:
            raise ModelError(f"Cannot use the RPC worker {name}: {logs.reason(errors)}.")
        self._socket = duplicate = _duplicate_socket(address)

        def disconnect(backend: int) -> None:
            raw.ggml_backend_free(backend)
            if duplicate:
                duplicate.close()

        super().__init__(backend, disconnect)
        threading.Thread(
            target=_poll_connection, args=[weakref.ref(self)], name="llamasrv-rpc-watch", daemon=True
        ).start()

    def is_disconnected(self) -> bool:
        """Return whether the connection is closed or broken, without blocking or consuming any data."""
        try:
            return bool(self._socket and not self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def check(self) -> None:
        """If the connection is gone, close the models that needed it."""
        with _check_lock:
            if not self.loss_reason and self.is_disconnected():
                self.loss_reason = (
                    f"The RPC worker {self.name} died or was cut off, and its part of the model is lost. "
                    "Start it again, and then restart this process."
                )
                logs.logger.critical("%s", self.loss_reason)
                for user in list(self.users):
                    user._handle_worker_loss(self.loss_reason)


_workers = weakref.WeakValueDictionary[Address, Worker]()
_connect_lock = threading.Lock()
_check_lock = threading.Lock()


def connect(endpoints: Sequence[str]) -> list[Worker]:
    """Return a worker for each HOST:PORT, reusing the connections that this process already has."""
    if endpoints and not raw.ggml_backend_reg_by_name(b"RPC"):
        raise LibraryError(
            f"rpc needs a llama.cpp that was built with -DGGML_RPC=ON, and {raw.library.load()} was not. "
            'Point LLAMASRV_LIB_PATH at such a build, or run: CMAKE_ARGS="-DGGML_RPC=ON" llamasrv install-backend'
        )
    names: dict[Address, str] = {}
    for name in endpoints:
        if (address := _resolve(name)) in names:
            raise RequestError(f"rpc names one worker twice, as {names[address]} and {name}.", "rpc")
        names[address] = name
    return [_get_or_connect(name, address) for address, name in names.items()]


def _resolve(name: str) -> Address:
    host, _, port = name.partition(":")
    try:
        return socket.gethostbyname(host), int(port)
    except (OSError, UnicodeError):
        raise ModelError(f"Cannot reach the RPC worker {name}: {host} has no IPv4 address.") from None


def _get_or_connect(name: str, address: Address) -> Worker:
    with _connect_lock:
        worker = _workers.get(address) or _workers.setdefault(address, Worker(name, address))
    if worker.process != process():
        raise ClosedError(f"The RPC worker {name} is connected to the parent process, and serves only one.")
    worker.check()
    if worker.loss_reason:
        raise ModelError(worker.loss_reason)
    return worker


def _send_and_receive(name: str, address: Address, message: bytes) -> bytes:
    """Send `message` on a new connection, and return the start of the response, or nothing if the connection breaks."""
    try:
        connection = socket.create_connection(address, TIMEOUT_SECONDS)
    except OSError as error:
        raise ModelError(
            f"Cannot reach the RPC worker {name}: {error.strerror or error}. "
            "Start ggml-rpc-server there with that --port, and a --host that this machine can reach."
        ) from None
    with suppress(OSError), connection, connection.makefile("rb") as replies:
        try:
            connection.sendall(message)
            connection.shutdown(socket.SHUT_WR)
            return replies.read(HELLO_RESPONSE.size)
        except TimeoutError:
            raise ModelError(
                f"The RPC worker {name} did not answer within {TIMEOUT_SECONDS:g} s. "
                "A worker serves one process at a time: stop its other client, or restart it if it hangs."
            ) from None
    return b""


def _handshake(name: str, address: Address) -> None:
    """Raise `ModelError` unless the address has an idle ggml-rpc-server with a compatible protocol."""
    # First send nothing, to which an idle worker hangs up. If a busy one were sent HELLO, it would read that after our
    # timeout, write to a closed socket, and die of SIGPIPE.
    _send_and_receive(name, address, b"")
    response = _send_and_receive(name, address, HELLO_REQUEST)
    size, major, minor = HELLO_RESPONSE.unpack(response.ljust(HELLO_RESPONSE.size))
    if size != HELLO_RESPONSE.size - 8 or major != PROTOCOL[0] or minor > PROTOCOL[1]:
        raise ModelError(
            f"{name} is not a ggml-rpc-server of protocol {PROTOCOL[0]}.{PROTOCOL[1]}. "
            f"Check the port, and build the worker from llama.cpp {raw.library.commit}."
        )


def _add_server(endpoint: bytes) -> int | None:
    """Connect llama.cpp to a worker, and return the `ggml_backend_reg_t` that lists the worker's devices."""
    function = raw.ggml_backend_reg_get_proc_address(
        raw.ggml_backend_reg_by_name(b"RPC"), b"ggml_backend_rpc_add_server"
    )
    registry: int | None = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(function)(endpoint)
    return registry


def _duplicate_socket(address: Address) -> socket.socket | None:
    """Duplicate llama.cpp's socket to a worker, and turn on keep-alive. Return None on Windows, which hides it."""
    for connection in psutil.Process().net_connections("tcp4"):
        if connection.raddr == address and connection.fd >= 0:
            duplicate = socket.fromfd(connection.fd, socket.AF_INET, socket.SOCK_STREAM)
            duplicate.setblocking(True)  # A default timeout would make llama.cpp's descriptor non-blocking too.
            duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option in KEEP_ALIVE.keys() & vars(socket).keys():
                duplicate.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), KEEP_ALIVE[option])
            return duplicate
    return None


def _poll_connection(reference: weakref.ref[Worker]) -> None:
    while (worker := reference()) and not worker.loss_reason:
        worker.check()
        del worker  # So that it can be freed during the sleep.
        time.sleep(POLL_SECONDS)


def can_survive_abort(abort_message: str) -> bool:
    """Return whether an abort is due to a lost worker, and every model on that worker has reported the error.

    If so, no caller is waiting for the aborting thread, and it can be blocked instead of ending the process.
    """
    if "Remote RPC server" not in abort_message:
        return False
    workers = list(_workers.values())
    for worker in workers:
        worker.check()
    users = [user for worker in workers if worker.loss_reason for user in worker.users]
    return bool(users) and all(user.on_worker_loss for user in users)
