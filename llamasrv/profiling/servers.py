"""Starts servers and sends them requests, with a client light enough to take no core from what it measures."""

from __future__ import annotations

import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from llamasrv.api.options import LLMOptions
from llamasrv.errors import LlamasrvError, RequestError
from llamasrv.profiling.documents import cell_text
from llamasrv.profiling.options import flag_text
from llamasrv.server.settings import ServerOptions

Json = dict[str, Any]
TIMEOUT_SECONDS = 600


class MeasurementError(LlamasrvError):
    """What was to be measured did not start, or did not do the work that it was given."""


class Process:
    """A child process with a log. It has its own process group, so that the system ends it if it is left suspended."""

    def __init__(
        self, name: str, command: Sequence[str], variables: Mapping[str, str] | None = None, *, piped: bool = False
    ) -> None:
        self.name = name
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives until close()
        # Whatever the user has set for a server of their own must not reach this one.
        settings = {f"LLAMASRV_{option.upper()}" for option in (*ServerOptions.__annotations__, "config")}
        environment = {key: value for key, value in os.environ.items() if key.upper() not in settings}
        try:
            self.child = psutil.Popen(
                command,
                stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                stdout=subprocess.PIPE if piped else self._log,
                stderr=self._log,
                env={**environment, **(variables or {})},
                process_group=0,
            )
        except OSError as error:
            self._log.close()
            raise MeasurementError(f"Cannot start {command[0]}: {error.strerror}.") from None

    def failure(self) -> MeasurementError:
        """Return an error that quotes the end of the log."""
        self._log.seek(0)
        tail = self._log.read()[-1500:].decode(errors="replace").strip()
        return MeasurementError(f"{self.name} stopped or did not start. Its log ends:\n{tail}")

    def wait_until(self, is_ready: Callable[[], object]) -> None:
        """Poll until `is_ready`. Raise if the process exits, or takes too long."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not is_ready():
            if self.child.poll() is not None or time.monotonic() > deadline:
                raise self.failure()
            time.sleep(0.02)

    def close(self) -> None:
        """Kill the process and its descendants."""
        with suppress(psutil.NoSuchProcess):
            for process in (*self.child.children(recursive=True), self.child):
                process.kill()
        self.child.communicate()
        self._log.close()


class Client:
    """A minimal client of an OpenAI-compatible server. `url` may end in /v1 or not."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        try:
            parts = urlsplit(url)
            self._address = parts.hostname or "", parts.port
        except ValueError as error:
            raise RequestError(f"{url} is not a URL: {error}.") from None
        self._connection_class = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self.name = parts.netloc.rpartition("@")[2] + self._root

    def is_healthy(self) -> bool:
        with suppress(MeasurementError), self._response("/health"):
            return True
        return False

    def call(self, path: str, body: Json | None = None) -> Any:
        """GET `path`, or POST `body` to it, and return the JSON response."""
        with self._response(path, body) as response:
            return json.load(response)

    def stream(self, path: str, body: Json) -> list[tuple[float, Json]]:
        """Return each server-sent event with its seconds since the call. They are parsed only once all have arrived."""
        start, reads = time.perf_counter(), []
        with self._response(path, {**body, "stream": True}) as response:
            while data := response.read1():
                reads.append((time.perf_counter() - start, data))
            events, rest = [], b""
            for seconds, data in reads:
                *lines, rest = (rest + data).split(b"\n")
                payloads = (line[5:].strip() for line in lines if line.startswith(b"data:"))
                events += [(seconds, json.loads(payload)) for payload in payloads if payload.startswith(b"{")]
        for _, event in events:
            if "error" in event:
                raise MeasurementError(f"{self.name} failed in mid-stream: {cell_text(event['error'])[:300]}")
        return events

    @contextmanager
    def _response(self, path: str, body: Json | None = None) -> Iterator[http.client.HTTPResponse]:
        try:
            with closing(self._connection_class(*self._address, timeout=TIMEOUT_SECONDS)) as connection:
                data = json.dumps(body).encode() if body else None
                connection.request("POST" if body else "GET", self._root + path, data, self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    reason = cell_text(response.read(300).decode(errors="replace"))
                    raise MeasurementError(f"{self.name} answered {path} with status {response.status}: {reason}")
                yield response
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise MeasurementError(f"{self.name} gave no usable answer to {path}: {error}") from None


def llama_server_command(binary: str, model: Path, options: LLMOptions) -> list[str]:
    """Return the command that starts llama-server with these settings of `LLM`."""
    attention = {None: "auto", True: "on", False: "off"}[options["flash_attn"]]
    settings = {
        "--model": model,
        "--host": "127.0.0.1",
        "--port": "{port}",
        "--ctx-size": options["n_ctx"],
        "--threads": options["n_threads"],
        "--batch-size": options["n_batch"],
        "--ubatch-size": options["n_batch"],
        "--flash-attn": attention,
        "--cache-type-k": options["type_k"],
        "--cache-type-v": options["type_v"],
        "--cache-ram": options["cache_ram"],
        "--n-gpu-layers": options["n_gpu_layers"],
        "--rope-freq-base": options["rope_freq_base"],
        "--rope-freq-scale": options["rope_freq_scale"],
        "--device": options["device"] or None,
        "--tensor-split": options["tensor_split"] or None,
        "--split-mode": options["split_mode"],
        "--main-gpu": options["main_gpu"],
        "--override-tensor": options["override_tensor"] or None,
        "--n-cpu-moe": max(0, options["n_cpu_moe"]) or None,
    }
    words = [flag_text(word) for pair in settings.items() if pair[1] is not None for word in pair]
    if options["n_cpu_moe"] < 0:
        words.append("--cpu-moe")
    return [binary, *words]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def serving(
    name: str, command: Sequence[str], variables: Mapping[str, str] | None = None
) -> Iterator[tuple[Process, Client]]:
    """Run a server until it is healthy. In `command`, `{port}` stands for a free port of the loopback address."""
    port = free_port()
    with closing(Process(name, [word.replace("{port}", str(port)) for word in command], variables)) as process:
        client = Client(f"http://127.0.0.1:{port}")
        client.name = name
        process.wait_until(client.is_healthy)
        yield process, client
