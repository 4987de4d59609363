"""Build llama.cpp for this machine's GPU, run llamasrv's tests on it, and race llama-server.

Only the stage `fetch` needs a network. Run it where there is one, and copy the caches that it names.
"""

from __future__ import annotations

import argparse
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import random_model
from huggingface_hub import hf_hub_download
from race_events import busy_processes

from llamasrv.errors import LlamasrvError
from llamasrv.models import DEFAULT_MODEL, resolve

ROOT = Path(__file__).resolve().parents[1]
BACKENDS = {
    "cuda": ["-DGGML_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=native"],
    "rocm": ["-DGGML_HIP=ON"],
    "metal": ["-DGGML_METAL=ON"],
    "vulkan": ["-DGGML_VULKAN=ON"],
}
STAGES = ("build", "test", "race")
TESTS = ("tests/engine", "tests/api", "tests/server", "tests/gpu")
TEST_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
LOADS = "1x20x512,1x8000x8,8x100x256,64x100x256,32x4000x128"
WORKLOADS = "chat,edit,summary,json,burst,agent"
BEST_FLAGS = "-np 64 -c 327680 -bs"
BUSY_LOADS = "1x20x512,8x100x256"
MIXTURE_LOADS, MIXTURE_FLAGS = "1x20x128,4x100x64,1x4000x8", "-ub 4096 -b 4096 -lm none"
# A process that takes all but some GiB of the first GPU, and holds it until its input is closed.
BALLAST = """
import sys
from llamasrv.native import raw
from llamasrv.native.devices import machine
from llamasrv.native.kernels.graph import Graph
with Graph(device=(address := machine.gpus()[0].address)) as graph:
    for _ in range(int((machine.gpu(address).free_bytes / 2**30 - float(sys.argv[1])) * 4)):
        graph.empty(raw.GGML_TYPE_F32, (2**13, 2**13))
    print("ready", flush=True)
    sys.stdin.read()
"""


class Run:
    """The stages, each a method."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.source = Path(output_of("vendor/source.py"))
        self.folder = self.source.parents[2] / f"build-{arguments.backend}"
        self.environment = {**os.environ, "LLAMASRV_LIB_PATH": str(self.folder / "bin")}

    def fetch(self) -> None:
        models = [resolve(name) for name in (*TEST_MODELS, self.arguments.model)]
        tokenizer = hf_hub_download(TEST_MODELS[0], "tokenizer.json")
        print("The other stages read:", self.source.parents[1], *models, tokenizer, sep="\n")

    def build(self) -> None:
        output_of("vendor/build_baseline.py", f"--folder={self.folder}", *BACKENDS[self.arguments.backend])

    def test(self) -> None:
        self.require_gpu()
        chosen = ["-m", "tiny and not slow"] if self.arguments.tiny else []
        # Some tests run without a home, and would compile every shader again.
        variables = {"MESA_SHADER_CACHE_DIR": str(self.folder / "shaders")}
        self.python("-m", "pytest", *TESTS, *chosen, **variables)

    def race(self) -> None:
        self.require_gpu()
        arguments = self.arguments
        dense = self._random_model(arguments.shape, random_model.SHAPES[arguments.shape])
        self._race("load", dense, arguments.loads, arguments.best_flags)
        with busy_processes():
            self._race("busy", dense, arguments.busy_loads, arguments.best_flags)
        self._race("workloads", arguments.model, arguments.workloads, arguments.best_flags)
        if arguments.mixture_loads:
            shape = random_model.SHAPES["Qwen3-30B-A3B"]._replace(layers=arguments.mixture_layers)
            mixture = self._random_model(f"mixture-{shape.layers}", shape)
            with self._small_card():
                self._race("small-card", mixture, arguments.mixture_loads, MIXTURE_FLAGS)

    def _random_model(self, name: str, shape: random_model.Shape) -> Path:
        if not (path := self.folder / f"random-{name}.gguf").exists():
            vocabulary = self.source / "models" / "ggml-vocab-llama-bpe.gguf"
            random_model.write(partial := path.with_suffix(".part"), shape, vocabulary)
            partial.rename(path)
        return path

    def _race(self, name: str, model: Path | str, events: str, best_flags: str) -> None:
        if events:
            binary = self.folder / "bin" / "llama-server"
            best = f"{shlex.quote(str(binary))} --model {{model}} --port {{port}} {best_flags}"
            servers = [f"best flags={best}", f"control={best}", "llama-server", "llamasrv"]
            flags = [
                f"--llama-server={binary}",
                f"--rounds={self.arguments.rounds}",
                f"--out={self.arguments.out / name}",
            ]
            flags += [f"--model={model}", f"--only={events}", *(f"--server={one}" for one in servers)]
            self.python("profiling/race.py", *flags)

    @contextmanager
    def _small_card(self) -> Iterator[None]:
        command = [sys.executable, "-c", BALLAST, str(self.arguments.small_card)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self.environment) as ballast:
            if not (ballast.stdout and ballast.stdout.readline()):
                raise subprocess.CalledProcessError(ballast.wait(), "taking the GPU's memory")
            yield

    def require_gpu(self) -> None:
        """Stop unless the build sees a GPU. Everything would pass on the CPU too, and prove nothing."""
        check = "from llamasrv.native.devices.machine import gpus; print(gpus() or exit('This build sees no GPU.'))"
        self.python("-c", check)

    def python(self, *words: str, **variables: str) -> None:
        subprocess.run([sys.executable, *words], check=True, cwd=ROOT, env=self.environment | variables)


def output_of(script: str, *words: str) -> str:
    command = [sys.executable, str(ROOT / script), *words]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("stages", nargs="*", default=STAGES, help=f"Any of fetch, {', '.join(STAGES)}.")
    parser.add_argument("--backend", choices=BACKENDS, default="cuda", help="CMAKE_ARGS adds flags to its build.")
    parser.add_argument("--tiny", action="store_true", help="Only the tests on tiny models, for a software driver.")
    parser.add_argument("--shape", choices=random_model.SHAPES, default="Llama-3-8B", help="The model for the loads.")
    parser.add_argument("--loads", default=LOADS, help="Each is clients x prompt tokens x reply tokens.")
    parser.add_argument("--busy-loads", default=BUSY_LOADS, help="Loads to run beside busy processes.")
    parser.add_argument("--mixture-loads", default=MIXTURE_LOADS, help="Loads for a mixture that does not fit.")
    parser.add_argument("--mixture-layers", type=int, default=48, help="Its layers, of 0.35 GiB each.")
    parser.add_argument("--small-card", type=float, default=12, help="The GiB to leave free for it.")
    parser.add_argument("--model", default=f"{DEFAULT_MODEL}:Q4_K_M", help="The real model, for the workloads.")
    parser.add_argument("--workloads", default=WORKLOADS, help="As race.py's --only. Empty to leave them out.")
    parser.add_argument("--best-flags", default=BEST_FLAGS, help="For llama-server. These need 48 GiB with the 8B.")
    parser.add_argument("--rounds", type=int, default=3, help="Times that each server is started and measured.")
    parser.add_argument("--out", type=lambda name: Path(name).absolute(), default="out/gpu", help="For the results.")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - {"fetch", *STAGES}:
        parser.error(f"there is no stage {unknown.pop()}")
    try:
        run = Run(arguments)
        for stage in arguments.stages:
            getattr(run, stage)()
    except (LlamasrvError, OSError, subprocess.CalledProcessError) as error:
        parser.exit(1, f"gpu: {error}\n")


if __name__ == "__main__":
    main()
