"""`llamasrv install-backend` against a wheel index on the loopback interface."""

import errno
import hashlib
import io
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.tags import platform_tags

from llamasrv.cli import main
from llamasrv.errors import LibraryError
from llamasrv.install import build, installer, source, wheels
from llamasrv.install.source import PIN
from llamasrv.native import raw
from llamasrv.native.devices import hardware, machine

NAME = f"llama_cpp_python-{PIN['version']}"
WHEEL = f"{NAME}-py3-none-{next(iter(platform_tags()))}.whl"
ROOT = Path(__file__).parents[2]


def write_wheel(path, libraries):
    with zipfile.ZipFile(path, "w") as wheel:
        for file in libraries:
            wheel.write(file, f"llama_cpp/lib/{file.name}")
        info = f"{NAME}.dist-info"
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: llama_cpp_python\nVersion: {PIN['version']}\n"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


@pytest.fixture(scope="module")
def working_wheel(tmp_path_factory):
    """A wheel of the libraries that are installed."""
    if machine.gpus():
        pytest.skip("needs a build for the CPU")
    libraries = [file for file in raw.library.load().parent.iterdir() if file.is_file() and "common" not in file.name]
    return write_wheel(tmp_path_factory.mktemp("wheel") / WHEEL, libraries)


class Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        self.server.requests.append(self.path)


@pytest.fixture
def index(tmp_path, monkeypatch):
    def publish(variant, files, checksum=None):
        (folder := tmp_path / "index" / variant / PIN["package"]).mkdir(parents=True)
        links = ""
        for name, data in files.items():
            (folder.parent / name).write_bytes(data)
            links += f'<a href="../{name}#sha256={checksum or hashlib.sha256(data).hexdigest()}">{name}</a>'
        (folder / "index.html").write_text(links)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "index")) as server:
        server.requests, server.publish, server.url = [], publish, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("LLAMASRV_WHEEL_INDEX", server.url)
        for name in ("CMAKE_ARGS", "LLAMASRV_BACKEND"):
            monkeypatch.delenv(name, raising=False)
        yield server
        server.shutdown()


@pytest.fixture
def steps(monkeypatch, working_wheel):
    """Records what would be compiled and installed, on a machine without a GPU or its toolkit."""
    seen = SimpleNamespace(compiled=[], installed=[], cards=[], tools={"c++"})
    monkeypatch.setattr(hardware, "cards", lambda: seen.cards)
    monkeypatch.setattr(hardware, "cuda_runtimes", lambda: [(12, 8)])
    seen.shutil = SimpleNamespace(which=seen.tools.__contains__, disk_usage=shutil.disk_usage)
    monkeypatch.setattr(installer, "shutil", seen.shutil)
    monkeypatch.setattr(installer, "unpack_source", lambda folder: folder)
    monkeypatch.setattr(installer, "build_wheel", lambda *given: seen.compiled.append(given[2]) or working_wheel)
    pip = SimpleNamespace(call=lambda command: seen.installed.append(command))
    monkeypatch.setattr(installer, "subprocess", pip)
    return seen


def test_the_pinned_wheel_for_this_platform_is_taken(index, steps, working_wheel, capsys):
    others = [f"{NAME}-py3-none-solaris_sparc.whl", WHEEL.replace(PIN["version"], "9.9.9"), "notes.txt"]
    index.publish("cpu", dict.fromkeys(others, b"") | {WHEEL: working_wheel.read_bytes()})
    assert main(["install-backend"]) == 0
    assert capsys.readouterr().out == "Installed llama.cpp, built for the CPU.\n"
    assert index.requests == [f"/cpu/{PIN['package']}/", f"/cpu/{WHEEL}"]
    assert not steps.compiled
    assert any(word.endswith(WHEEL) for word in steps.installed[0])


@pytest.mark.slow
def test_a_gpus_wheel_that_finds_no_gpu_gives_way_with_the_reason(index, steps, working_wheel, capsys):
    steps.cards.append(hardware.NVIDIA)
    for variant in ("cu125", "cpu"):
        index.publish(variant, {WHEEL: working_wheel.read_bytes()})
    assert main(["install-backend"]) == 0
    output = capsys.readouterr()
    for reason in ("finds no GPU", "Not using CUDA", "needs nvcc", "vulkan has no such wheel", "needs glslc"):
        assert reason in output.err
    assert "built for the CPU" in output.out


# The child process that tries a wheel sees the CPU as a GPU, which fails as given in a wheel for CUDA.
FAKE_GPU = """
import os, sys
from llamasrv.native import raw
from llamasrv.native.devices import machine
from llamasrv.native.kernels.graph import Graph
machine.gpus = lambda: [machine.Gpu("CUDA", "card", 1, 1, address=raw.ggml_backend_dev_by_type(0))]
compute = Graph.compute
def abort():
    print("CUDA error: no kernel image is available for execution on the device", file=sys.stderr, flush=True)
    os.abort()
if os.path.exists(os.environ["LLAMASRV_LIB_PATH"] + "/cuda"):
    Graph.compute = lambda graph, node: compute(graph, node) if hasattr(graph, "_pool") else {}
"""


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "reason"), [("abort()", "no kernel image"), ("0", "wrong result")])
def test_a_wheel_that_cannot_compute_on_the_card_gives_way_to_vulkan(
    index, steps, working_wheel, tmp_path, monkeypatch, capsys, fault, reason
):
    steps.cards.append(hardware.NVIDIA)
    with zipfile.ZipFile(cuda_wheel := shutil.copy(working_wheel, tmp_path), "a") as archive:
        archive.writestr("llama_cpp/lib/cuda", "")
    index.publish("cu125", {WHEEL: Path(cuda_wheel).read_bytes()})
    index.publish("vulkan", {WHEEL: working_wheel.read_bytes()})
    monkeypatch.setattr(wheels, "_TRY_GPUS", FAKE_GPU.format(fault) + wheels._TRY_GPUS)
    assert main(["install-backend"]) == 0
    output = capsys.readouterr()
    assert all(part in output.err for part in ("cannot compute on this GPU", reason, "Not using CUDA"))
    assert "built for Vulkan" in output.out


@pytest.mark.parametrize("cache_is_roomier", [True, False])
def test_a_full_temporary_folder_gives_way_to_the_cache_or_a_smaller_wheel(
    index, steps, tmp_path, monkeypatch, capsys, cache_is_roomier
):
    def check_wheel(wheel, needs_gpu):
        assert not list(wheel.parent.parent.glob("*/left over"))
        (wheel.parent / "left over").touch()
        if needs_gpu and not wheel.is_relative_to(os.environ.get("TMPDIR", "/nowhere")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    steps.cards.append(hardware.NVIDIA)
    for variant in ("cu125", "cpu"):
        index.publish(variant, {WHEEL: b""})
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(cache := tmp_path / "cache"))
    monkeypatch.delenv("TMPDIR", raising=False)
    monkeypatch.setattr(installer, "check_wheel", check_wheel)
    steps.shutil.disk_usage = lambda folder: SimpleNamespace(free=(folder == cache) == cache_is_roomier)
    assert main(["install-backend"]) == 0
    output = capsys.readouterr()
    assert ("built for CUDA" if cache_is_roomier else "built for the CPU") in output.out
    assert ("name another folder in TMPDIR" in output.err) != cache_is_roomier
    assert ("TMPDIR" not in os.environ, list(cache.iterdir())) == (True, [])


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["checksum", "not a zip", "no library", "no index"])
def test_without_a_usable_wheel_it_compiles(index, steps, tmp_path, capsys, fault):
    empty = write_wheel(tmp_path / WHEEL, []).read_bytes()
    if fault != "no index":
        index.publish("cpu", {WHEEL: b"x" if fault == "not a zip" else empty}, "0" * 64 * (fault == "checksum"))
    assert main(["install-backend"]) == 0
    assert steps.compiled == [[]]
    reasons = {"checksum": "checksum", "not a zip": "not a zip", "no library": "Cannot load", "no index": "no such"}
    assert reasons[fault] in capsys.readouterr().err


def test_a_named_backend_is_compiled_for_and_never_replaced_by_another(index, steps, capsys):
    assert main(["install-backend", "--backend", "Vulkan"]) == 2
    assert "Install the Vulkan SDK" in capsys.readouterr().err
    steps.tools.add("glslc")
    assert main(["install-backend", "--backend", "vulkan"]) == 2
    assert "finds no GPU" in capsys.readouterr().err
    assert (steps.compiled, steps.installed) == ([["GGML_VULKAN"]], [])


@pytest.mark.slow
def test_cmake_args_are_compiled_with_as_they_are(index, steps, monkeypatch):
    steps.cards.append(hardware.NVIDIA)
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_VULKAN=ON")
    assert main(["install-backend"]) == 0
    assert (steps.compiled, index.requests) == ([[]], [])


def test_the_source_must_match_its_checksum(index, tmp_path, monkeypatch):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for name in ("keep/a", "drop/b"):
            archive.addfile(tarfile.TarInfo(f"{NAME}/{name}"))
    index.publish("simple", {f"{NAME}.tar.gz": data.getvalue()})
    monkeypatch.setenv("PIP_INDEX_URL", f"{index.url}/simple")
    with pytest.raises(LibraryError, match="pinned checksum"):
        source.unpack_source(tmp_path / "source")
    monkeypatch.setitem(PIN, "sha256", hashlib.sha256(data.getvalue()).hexdigest())
    assert [path.name for path in source.unpack_source(tmp_path / "source", ["keep/"]).iterdir()] == ["keep"]


@pytest.mark.slow
def test_a_build_reports_its_progress_and_the_cause_of_a_failure(tmp_path):
    (project := tmp_path / "project").mkdir()
    settings = '[build-system]\nrequires = ["scikit-build-core"]\nbuild-backend = "scikit_build_core.build"\n'
    (project / "pyproject.toml").write_text(settings + '[project]\nname = "p"\nversion = "1"\n')
    lines = ["cmake_minimum_required(VERSION 3.21)", "set(LLAMA_BUILD_COMMON ON CACHE BOOL x FORCE)"]
    lines += ["project(llama.cpp C)", "if(LLAMA_BUILD_COMMON OR NOT GGML_X)", 'message(FATAL_ERROR "")', "endif()"]
    (project / "CMakeLists.txt").write_text("\n".join([*lines, "add_library(p SHARED p.c)"]))
    (project / "p.c").write_text("int p;")
    shares = []
    assert build.build_wheel(project, tmp_path / "out", ["GGML_X"], shares.append).name.startswith("p-1-")
    assert shares[0] < shares[-1] == 1
    (project / "p.c").write_text("int p = q;")
    with pytest.raises(LibraryError, match=r"(?s)p\.c:1.*error.*whole log is in"):
        build.build_wheel(project, tmp_path / "out", ["GGML_X"])


@pytest.mark.slow
def test_pip_installs_the_wheel_into_the_environment_that_runs_the_command(index, working_wheel, tmp_path):
    index.publish("cpu", {WHEEL: working_wheel.read_bytes()})
    subprocess.check_call([sys.executable, "-m", "venv", tmp_path / "venv"])
    [packages] = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "outer.pth").write_text(f"{ROOT}\n{sysconfig.get_path('purelib')}\n")
    python = tmp_path / "venv/bin/python"
    subprocess.check_call([python, "-m", "llamasrv", "install-backend", "--backend", "cpu"])
    program = "from llamasrv.native import raw; print(raw.library.load())"
    assert Path(os.fsdecode(subprocess.check_output([python, "-c", program])).strip()).is_relative_to(packages)
