"""Starts the servers and other processes that are measured."""

from __future__ import annotations

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from llamasrv.api.options import LLMOptions
from llamasrv.profiling.client import TIMEOUT_SECONDS, Client, MeasurementError
from llamasrv.profiling.options import flag_text
from llamasrv.server.settings import ServerOptions


class Process:
    """A child process with a log. It has its own process group, so that the system ends it if it is left suspended."""

    def __init__(
        self, name: str, command: Sequence[str], variables: Mapping[str, str] | None = None, *, piped: bool = False
    ) -> None:
        self.name = name
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives until close()
        # Whatever the user has set for a server of their own must not reach this one.
        # Nor may it use their prompts on disk, so it has none unless the caller sets its variables.
        settings = {f"LLAMASRV_{option.upper()}" for option in (*ServerOptions.__annotations__, "config")}
        environment = {key: value for key, value in os.environ.items() if key.upper() not in settings}
        try:
            self.child = psutil.Popen(
                command,
                stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                stdout=subprocess.PIPE if piped else self._log,
                stderr=self._log,
                env={**environment, **(variables or {"LLAMASRV_CACHE_DISK": "0"})},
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
        "--n-cpu-moe": max(0, options["n_cpu_moe"] or 0) or None,
    }
    words = [flag_text(word) for pair in settings.items() if pair[1] is not None for word in pair]
    if options["n_cpu_moe"] == -1:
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
