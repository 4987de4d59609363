"""`llamasrv doctor`: each cause of slowness is set up, and must be found."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from llamasrv.cli import main
from llamasrv.native import raw
from llamasrv.native.devices import hardware, machine
from llamasrv.native.kernels import build, selection
from llamasrv.profiling import diagnosis, doctor
from tests.support.tiny_models import write_tiny_adapter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these causes are set up with Linux's interfaces")

# Reads a mapped file whose pages keep being dropped, as a model's are when memory is short.
THRASH = """
import mmap, os, sys
with open(sys.argv[1], "w+b") as file:
    file.write(os.urandom(1 << 20)); file.flush(); os.fsync(file.fileno())
    print(flush=True)
    while True:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
            pages.madvise(mmap.MADV_RANDOM)
            pages[::4096]
"""


@pytest.fixture(autouse=True)
def brief_watch(monkeypatch):
    monkeypatch.setattr(diagnosis, "WATCH_SECONDS", 0.01)


def finding(document, check):
    return next(found for found in document["findings"] if found["check"] == check)


def command(**variables):
    line = [sys.executable, "-m", "llamasrv", "doctor", "--json"]
    done = subprocess.run(line, capture_output=True, text=True, env={**os.environ, **variables})
    return done.returncode, json.loads(done.stdout)


def library_that_answers(folder, function, answer):
    """The real libllama behind one that has a function of its own."""
    real, path = raw.library.load(), folder / "libllama.so"
    source = f'const char *{function}(void) {{ return "{answer}"; }}'
    link = ["-Wl,--no-as-needed", str(real), f"-Wl,-rpath,{real.parent}"]
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, *link, "-xc", "-"], input=source, text=True, check=True)
    return str(path)


@contextmanager
def running(code, *arguments):
    with subprocess.Popen([sys.executable, "-c", code, *arguments], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_a_healthy_setup_has_no_problems(tiny, tmp_path):
    document = doctor(tiny(), out=tmp_path)
    assert {finding(document, check)["status"] for check in ("library", "threads", "memory")} == {"ok"}
    assert json.loads((tmp_path / "doctor.json").read_text())["provenance"]["model"] == tiny().name


def test_more_threads_than_cores(capsys):
    cores = machine.usable_cores()
    assert main(["doctor", "--n-threads", str(cores + 1)]) == 1
    printed = capsys.readouterr().out
    assert "PROBLEM  threads" in printed
    assert f"Fix: Pass --n-threads {cores}," in printed


def test_more_threads_than_a_containers_quota(tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    (tmp_path / "own").write_text("0::/\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    found = finding(doctor(n_threads=2), "threads")
    assert found["status"] == "problem"
    assert "1.5 by the container's quota" in found["detail"]


def test_a_build_without_this_cpus_vector_instructions(tmp_path):
    path = library_that_answers(tmp_path, "llama_print_system_info", "CPU : SSE3 = 1 | OPENMP = 1 | ")
    status, document = command(LLAMASRV_LIB_PATH=path)
    found = finding(document, "instructions")
    assert (status, found["status"]) == (1, "problem")
    assert "AVX2" in found["detail"] or "NEON" in found["detail"]
    assert "-DGGML_NATIVE=ON" in found["fix"]


def test_what_keeps_our_kernels_from_running(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cpu_flags", lambda: {"avx", "f16c"})
    assert "AVX2" in finding(doctor(), "kernels")["detail"]
    monkeypatch.setattr(machine, "cpu_flags", lambda: {"avx2", "f16c", "fma"})
    assert "--own-kernels" in finding(doctor(own_kernels=False), "kernels")["fix"]
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(build, "default_library", build.default_library.__wrapped__)
    found = finding(doctor(), "kernels")
    assert found["status"] == "problem"
    assert "apt install gcc" in found["detail"] + found["fix"]


@pytest.mark.usefixtures("our_kernels")
def test_it_counts_the_nodes_that_our_kernels_take_and_decline(model_path, tiny, monkeypatch):
    found = finding(doctor(model_path, type_k="q5_1"), "nodes")
    assert found["status"] == "ok"
    assert "q8_0 matmul 211 and 0" in found["detail"]
    assert "q5_1 attention 0 and 30" in found["detail"]
    monkeypatch.setattr(selection, "MIN_SPEEDUP", 1000)
    found = finding(doctor(tiny()), "nodes")
    assert found["status"] == "note"
    assert "f32 matmul 0 and 29" in found["detail"]


def test_a_mismatched_library(tmp_path):
    status, document = command(LLAMASRV_LIB_PATH=library_that_answers(tmp_path, "llama_version", "0.9.0"))
    assert status == 1
    assert "is llama.cpp 0.9.0" in finding(document, "library")["detail"]
    assert finding(document, "library")["fix"].startswith("Point LLAMASRV_LIB_PATH at")


def test_the_other_checks_run_when_the_library_will_not_load(tmp_path):
    status, document = command(LLAMASRV_LIB_PATH=str(tmp_path))
    assert status == 1
    assert [finding(document, name)["status"] for name in ("library", "threads", "gpu")] == ["problem", "ok", "skipped"]


def test_a_gpu_that_the_build_cannot_use(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "gpus", list)
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    assert finding(doctor(), "gpu")["status"] == "ok"
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidia0").touch()
    found = finding(doctor(), "gpu")
    assert "built without CUDA" in found["detail"]
    assert found["fix"].endswith("llamasrv install-backend")


def test_a_gpu_that_is_switched_off_or_too_small(model_path, monkeypatch):
    monkeypatch.setattr(machine, "gpus", lambda: [machine.Gpu("CUDA", "Tiny", 2**30 + 2**20, 2**31)])
    monkeypatch.setattr("llamasrv.native.devices.attention._supports_row_lists", lambda _: True)
    assert "leaves Tiny" in finding(doctor(n_gpu_layers=0), "gpu")["detail"]
    assert "Some layers will run on the CPU" in finding(doctor(model_path), "memory")["detail"]


def test_a_model_that_does_not_fit(model_path):
    found = finding(doctor(model_path, n_ctx=2**26), "memory")
    assert found["status"] == "problem"
    assert "1440.0 GiB" in found["detail"]


def test_page_faults(cache, monkeypatch):
    monkeypatch.setattr(diagnosis, "WATCH_SECONDS", 0.5)
    # In pytest's cache, because a temporary folder may be in RAM.
    with running(THRASH, cache.mkdir("doctor") / "pages") as process:
        assert finding(doctor(pid=process.pid), "page faults")["status"] == "problem"
    assert finding(doctor(pid=os.getpid()), "page faults")["status"] == "ok"


def test_swapping(monkeypatch):
    real = diagnosis.psutil.swap_memory()
    readings = iter([real._replace(sin=0), real._replace(sin=2**28)])
    monkeypatch.setattr(diagnosis.psutil, "swap_memory", lambda: next(readings))
    assert "--mlock" in finding(doctor(), "swap")["fix"]


@pytest.mark.slow
def test_another_busy_process(monkeypatch):
    monkeypatch.setattr(diagnosis, "WATCH_SECONDS", 0.5)
    with running("print(flush=True)\nwhile True: pass"):
        assert finding(doctor(n_threads=len(os.sched_getaffinity(0))), "load")["status"] == "problem"


def test_the_plan_is_printed_with_every_part_that_loads(tiny, tmp_path, capsys):
    write_tiny_adapter(adapter := tmp_path / "a.gguf", tiny())
    main(["doctor", str(tiny()), "--lora", str(adapter), "--n-ctx", "512", "--draft", str(tiny())])
    printed = " ".join(capsys.readouterr().out.split())
    assert "n_ctx 512 as given" in printed
    assert all(f"{part} RAM" in printed for part in ("weights", "KV cache", "compute buffers", "adapters", ": context"))
