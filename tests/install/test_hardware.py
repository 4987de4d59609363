import os
import subprocess
import sys

import pytest

from llamasrv import LLM
from llamasrv._options import checked
from llamasrv.install import backends
from llamasrv.native.devices import hardware, machine
from llamasrv.server import run
from llamasrv.server.registry.model_registry import ModelRegistry
from llamasrv.server.settings import ServerOptions

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the devices are Linux's")


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    return tmp_path


def touch(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def add_render_node(root, number, address, vendor, is_visible=True):
    touch(root / "sys/devices" / address / "vendor", f"{vendor}\n")
    (node := root / f"sys/class/drm/renderD{number}").mkdir(parents=True)
    (node / "device").symlink_to(root / "sys/devices" / address)
    if is_visible:
        touch(root / f"dev/dri/renderD{number}")


@pytest.mark.parametrize(
    ("files", "nodes", "expected"),
    [
        ([], [], "cpu"),
        (["dev/nvidiactl"], [], "cpu"),
        (["dev/nvidia3"], [], "cuda vulkan cpu"),
        (["usr/lib/wsl/lib/libcuda.so.1"], [], "cuda vulkan cpu"),
        (["dev/kfd", "dev/nvidia0"], [], "cuda rocm vulkan cpu"),
        ([], [("0000:03:00.0", "0x1002")], "rocm vulkan cpu"),
        ([], [("0000:00:02.0", "0x8086")], "cpu"),
        ([], [("0000:00:02.0", "0x8086"), ("0000:03:00.0", "0x8086")], "vulkan cpu"),
        ([], [("0000:00:01.0", "0x1af4")], "cpu"),
        ([], [("0000:03:00.0", "0x1002", False)], "cpu"),
    ],
)
def test_the_backends_follow_the_devices(root, files, nodes, expected):
    for file in files:
        touch(root / file)
    for number, node in enumerate(nodes, 128):
        add_render_node(root, number, *node)
    assert backends.suitable_backends() == expected.split()


@pytest.mark.parametrize(
    ("runtimes", "variants"),
    [([], []), ([(12, 8)], ["cu125"]), ([(12, 0)], ["cu121"]), ([(13, 1), (11, 8)], ["cu130", "cu118"])],
)
def test_a_cuda_wheel_matches_an_installed_runtime(monkeypatch, runtimes, variants):
    monkeypatch.setattr(hardware, "cuda_runtimes", lambda: runtimes)
    assert backends.wheel_variants("cuda") == variants


def test_the_cuda_runtime_is_asked_for_its_version(tmp_path):
    touch(tmp_path / "runtime.c", "int cudaRuntimeGetVersion(int *version) { *version = 12040; return 0; }")
    subprocess.check_call(["cc", "-shared", "-o", tmp_path / "libcudart.so.12", tmp_path / "runtime.c"])
    program = "from llamasrv.native.devices.hardware import cuda_runtimes; assert (12, 4) in cuda_runtimes()"
    assert subprocess.call([sys.executable, "-c", program], env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}) == 0


def test_a_processor_without_avx2_gets_no_wheel(monkeypatch):
    monkeypatch.setattr(machine, "cpu_flags", lambda: {"sse2", "avx"})
    assert backends.wheel_variants("cpu") == []


@pytest.mark.parametrize(("n_gpu_layers", "warns"), [(None, True), (0, False)])
def test_the_server_says_when_a_gpu_is_unused(root, tiny, monkeypatch, caplog, n_gpu_layers, warns):
    monkeypatch.setattr(machine, "gpus", list)
    touch(root / "dev/kfd")
    options = checked(ServerOptions, {"model": "test/model", "n_gpu_layers": n_gpu_layers})
    with LLM(tiny(), n_ctx=256) as llm, run.listen("127.0.0.1", 0) as listener:
        run._announce(ModelRegistry(options, llm), listener, options)
    assert ("An AMD GPU is present" in caplog.text and "llamasrv install-backend" in caplog.text) == warns
