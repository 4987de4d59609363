"""`profile flame`."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

from llamasrv.cli import main
from llamasrv.errors import ContextOverflowError, RequestError
from llamasrv.profiling import documents, flame
from llamasrv.profiling.flamegraph import stacks
from llamasrv.profiling.flamegraph.flame import _is_generating
from llamasrv.profiling.flamegraph.viewer import viewer_page
from llamasrv.profiling.report import charts
from tests.support.servers import server_process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="py-spy has native frames on Linux")

ENGINE = "thread (7): llamasrv-engine;0x7f26 (libc.so.6);Engine._run (llamasrv/engine/core.py)"
FOLDED = f"""\
{ENGINE};decode (a.py);ffi_call (libffi.so.8);llama_decode (libllama.so);0x1 (libggml-cpu.so.1) 5
{ENGINE};decode (a.py);ffi_call (libffi.so.8);llama_decode (libllama.so);pthread_cond_wait (libc.so.6) 1
{ENGINE};decode (a.py);ffi_call (libffi.so.8);pthread_cond_timedwait (libc.so.6);0x2 (libc.so.6) 1
{ENGINE};llama_decode (libllama.so);log (llamasrv/native/runtime/logs.py) 1
{ENGINE};read (llamasrv/api/output/processor.py) 1
thread (1): MainThread;take (llamasrv/a.py);PyThread_acquire_lock_timed (libpython3.11.so.1.0);0x3 (libc.so.6) 90
thread (1): MainThread;<module> (app.py) 1
"""


def titles(path):
    return [element.text for element in ElementTree.parse(path).iter(f"{{{charts.SVG}}}title")]


def store(folder, folded):
    documents.write(
        folder / "flame.json", documents.new("flame", provenance=None, rate=50, stacks=stacks.parse(folded))
    )
    return folder


@contextmanager
def sleeper(setup="pass"):
    code = f"import time; {setup}; print(flush=True); time.sleep(60)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_a_workload_shows_python_above_native_frames_and_no_loading(model_path, tmp_path):
    document = flame(model_path, out=tmp_path, max_tokens=40, n_ctx=128, rate=25)
    assert sum(document["shares"].values()) == pytest.approx(1)
    assert document["provenance"]["settings"]["n_ctx"] == 128
    frames = titles(tmp_path / "flame.svg")
    assert any(frame.startswith(("llama_process (libllama", "llama_context::decode")) for frame in frames)
    assert any("(llamasrv/engine/step.py)" in frame for frame in frames)
    assert not any("load_from_file" in frame or "warm_up" in frame for frame in frames)
    speedscope = json.loads((tmp_path / "flame.speedscope.json").read_text())
    engine = speedscope["profiles"][0]
    assert (engine["name"], engine["endValue"]) == (stacks.ENGINE, pytest.approx(sum(engine["weights"])))
    drawn = [[speedscope["shared"]["frames"][index]["name"] for index in sample] for sample in engine["samples"]]
    assert drawn == [stack["frames"] for stack in document["stacks"] if stack["thread"] == stacks.ENGINE]
    assert 'id="flame"' in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_an_idle_server_is_waiting_and_its_model_is_recognised(tiny):
    with server_process("--model", tiny(), "--n-ctx", 128) as server:
        document = flame(pid=server.pid, seconds=1, rate=10)
    # One sample of the watchdog at work would leave the idle engine out of the summary, so this reads the stacks.
    assert {stacks.kind(one["frames"]) for one in document["stacks"] if one["thread"] == stacks.ENGINE} == {"waiting"}
    assert document["provenance"]["model"] == tiny().name


@pytest.mark.slow
def test_the_workloads_own_error_comes_through(tiny):
    with pytest.raises(ContextOverflowError):
        flame(tiny(), n_ctx=32, prompt_tokens=100, rate=5)


def test_any_python_process_can_be_sampled(capsys):
    with sleeper() as process:
        assert main(["profile", "flame", "--pid", str(process.pid), "--seconds", "1", "--rate", "10", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["shares"]["waiting"] == 1


def test_denied_ptrace_comes_with_the_fix():
    """A process that is not dumpable can be traced only with CAP_SYS_PTRACE, which root gives up here."""
    without = ["setpriv", "--bounding-set=-sys_ptrace"] if os.geteuid() == 0 else []
    if without and not shutil.which("setpriv"):
        pytest.skip("needs setpriv")
    with sleeper("import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)") as process:
        command = [*without, sys.executable, "-m", "llamasrv", "profile", "flame", "--pid", str(process.pid)]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "--cap-add SYS_PTRACE" in done.stderr


def test_stacks_are_classified_by_kind_of_time():
    assert stacks.shares(stacks.without_idle_threads(stacks.parse(FOLDED))) == {
        "llama.cpp": 0.6,
        "Python": 0.3,
        "waiting": 0.1,
    }


def test_openmps_spinning_is_named_and_is_llama_cpps():
    [stack] = stacks.parse(f"{ENGINE};ggml_graph_compute (libggml-cpu.so.1);0x7f1 (libgomp.so.1.0.0) 3")
    assert (stack["frames"][-1], stacks.kind(stack["frames"])) == ("OpenMP (libgomp.so.1.0.0)", "llama.cpp")


def test_a_kernel_has_one_name_in_every_build():
    [stack] = stacks.parse("\n".join(f"{ENGINE};gemm (gemm_panel-{digit * 16}.so) 3" for digit in "1a"))
    assert (stack["frames"][-1], stack["samples"]) == ("gemm (gemm_panel.so)", 6)
    assert stacks.kind(stack["frames"]) == "llama.cpp"


def test_the_difference_between_two_recordings(tmp_path, capsys):
    before, after = store(tmp_path / "a", FOLDED), store(tmp_path / "b", f"{FOLDED}{ENGINE};slow (new.py) 10\n")
    difference = flame(recording=after, against=before, out=tmp_path)["difference"]
    assert difference["functions"][0] == {"name": "slow (new.py)", "before": 0, "after": 0.5, "change": 0.5}
    assert "slow (new.py): 50.0% (+50.0%)" in titles(tmp_path / "flame.difference.svg")
    assert "slow (new.py): 50.0% (+50.0%)" in (tmp_path / "report.html").read_text()
    assert "The largest change is in slow (new.py)" in (tmp_path / "flame.html").read_text()
    assert main(["profile", "flame", "--recording", str(after), "--against", str(before / "flame.json")]) == 0
    assert ["Python", "30.0%", "65.0%", "+35.0%"] in map(str.split, capsys.readouterr().out.splitlines())


@given(st.lists(st.tuples(st.lists(st.sampled_from("abc"), max_size=4), st.integers(1, 50)), min_size=1))
def test_each_box_lies_on_its_caller_and_beside_its_siblings(counted):
    samples = [{"thread": "t", "frames": frames, "samples": count} for frames, count in counted]
    boxes = {path: (left, left + width) for path, left, width in charts._boxes(samples)}
    for path, (left, right) in boxes.items():
        under_left, under_right = boxes.get(path[:-1], (0, 1))
        assert under_left - 1e-9 <= left < right <= under_right + 1e-9
        assert all(end <= left + 1e-9 for other, (_, end) in boxes.items() if len(other) == len(path) and other < path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pid": 2**31 - 1}, "no process"),
        ({"pid": 2**31 - 1, "max_tokens": 3}, "cannot go with pid"),
        ({"seconds": 3}, "goes with pid"),
        ({"against": __file__}, "not JSON"),
    ],
)
def test_misuse_is_refused_before_any_sampling(options, message):
    with pytest.raises(RequestError, match=message):
        flame(**options)


@pytest.mark.parametrize("library", ["dispatch", "takeover"])
def test_our_kernels_count_as_the_forward_pass_even_where_the_stack_breaks_off(library):
    assert stacks.kind(["decode (a.py)", f"multiply ({library}-c1d4fda1926434ae.so)"]) == "llama.cpp"


@pytest.mark.parametrize(
    ("frame", "is_kept"),
    [("generate (llamasrv/profiling/workload.py)", True), ("Template.generate (jinja2/environment.py)", False)],
)
def test_only_the_workloads_own_generate_counts_as_generation(frame, is_kept):
    assert _is_generating({"thread": "other", "frames": [frame], "samples": 1}) == is_kept


@pytest.mark.slow
def test_a_program_is_sampled_without_its_idle_threads_and_the_graph_zooms_and_searches(page, tmp_path):
    (tmp_path / "app.py").write_text(
        "import threading, time\n"
        "def spin(end):\n    while time.monotonic() < end: pass\n"
        "def first(): spin(time.monotonic() + 0.7)\n"
        "def second(): spin(time.monotonic() + 0.7)\n"
        "threading.Thread(target=threading.Event().wait, name='parked', daemon=True).start()\n"
        "first(); second()\n"
    )
    assert main(["profile", "flame", "--out", str(tmp_path), "--", sys.executable, str(tmp_path / "app.py")]) == 0
    page.goto((tmp_path / "report.html").as_uri())
    page.get_by_role("link", name="Zoom and search").click()
    first, second = (page.locator(".frame > span", has_text=f"{name} (") for name in ("first", "second"))
    assert page.get_by_text("parked").count() == 0
    page.get_by_label("Search").fill("second (")
    expect(second).to_have_css("background-color", "rgb(224, 108, 216)")
    expect(first).not_to_have_css("background-color", "rgb(224, 108, 216)")
    first.click()
    assert first.bounding_box()["width"] == page.locator("#chart").bounding_box()["width"]
    expect(second).to_be_hidden()
    assert all(address.startswith("file:") for address in page.requests)


@pytest.mark.slow
def test_the_viewer_shows_a_frames_name_as_text(page, tmp_path):
    name = "</script><img src=x onerror=document.title=1>"
    (tmp_path / "page.html").write_text(
        viewer_page({"stacks": [{"thread": "t", "frames": [name], "samples": 1}], "rate": 1, "provenance": None})
    )
    page.goto((tmp_path / "page.html").as_uri())
    page.locator(".frame > span").last.hover()
    expect(page.get_by_role("status")).to_contain_text(name)
    assert page.locator("img").count() == 0


@pytest.mark.slow
def test_a_programs_own_waiting_is_counted(tmp_path):
    (tmp_path / "app.py").write_text(
        "import socket, time, urllib.request\n"
        "silent = socket.create_server(('127.0.0.1', 0))\n"
        "def call(): urllib.request.urlopen(f'http://127.0.0.1:{silent.getsockname()[1]}', timeout=4)\n"
        "end = time.monotonic() + 0.3\n"
        "while time.monotonic() < end: pass\n"
        "try: call()\n"
        "except OSError: pass\n"
    )
    document = flame(command=[sys.executable, str(tmp_path / "app.py")])
    in_call = [stack for stack in document["stacks"] if any(frame.startswith("call (") for frame in stack["frames"])]
    assert min(document["shares"]["waiting"], stacks.total(in_call) / document["samples"]) > 0.7


def test_an_event_loops_waiting_counts_only_beyond_the_engines_work():
    loop = "thread (1): MainThread;_run_once (asyncio/base_events.py);select (selectors.py);epoll_wait (libc.so.6) 29"
    assert stacks.shares(stacks.without_idle_threads(stacks.parse(FOLDED + loop)))["waiting"] == 21 / 30
