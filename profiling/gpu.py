"""Build llama.cpp for this machine's GPU, run llamasrv's tests on it, and race llama-server.

Only the stage `fetch` needs a network. Run it where there is one, and copy the caches that it names.
"""

from __future__ import annotations

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

import random_model
from huggingface_hub import hf_hub_download
from race import DEFAULT_MODEL

from llamasrv.errors import LlamasrvError
from llamasrv.models import resolve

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
        # Tests compare tokens across batch shapes, which half precision can change, and some run without a home.
        variables = {"GGML_VK_DISABLE_F16": "1", "MESA_SHADER_CACHE_DIR": str(self.folder / "shaders")}
        self.python("-m", "pytest", *TESTS, *chosen, **variables)

    def race(self) -> None:
        self.require_gpu()
        arguments, binary = self.arguments, self.folder / "bin" / "llama-server"
        random = self.folder / f"random-{arguments.shape}.gguf"
        if not random.exists():
            vocabulary = self.source / "models" / "ggml-vocab-llama-bpe.gguf"
            random_model.write(partial := random.with_suffix(".part"), random_model.SHAPES[arguments.shape], vocabulary)
            partial.rename(random)
        best = f"{shlex.quote(str(binary))} --model {{model}} --port {{port}} {arguments.best_flags}"
        servers = [f"best flags={best}", f"control={best}", "llama-server", "llamasrv"]
        shared = [f"--llama-server={binary}", f"--rounds={arguments.rounds}", *(f"--server={one}" for one in servers)]
        races = {"load": (random, arguments.loads), "workloads": (arguments.model, arguments.workloads)}
        for name, (model, events) in races.items():
            if events:
                self.python(
                    "profiling/race.py",
                    *shared,
                    f"--model={model}",
                    f"--only={events}",
                    f"--out={arguments.out / name}",
                )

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
    parser.add_argument("--model", default=DEFAULT_MODEL, help="The real model, for the workloads.")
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
