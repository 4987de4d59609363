"""Tests that need the process's libllama to have RPC. test_workers.py runs them in a process of their own."""

import json
import logging
import os
import re
import resource
import shlex
import signal
import socket
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import pytest

from llamasrv import LLM, Embedder, cli, native, profiling
from llamasrv.errors import ClosedError, ModelError, RequestError
from llamasrv.native import raw
from llamasrv.native.devices import machine
from llamasrv.native.devices import rpc as _rpc
from llamasrv.native.devices.placement import Placement
from llamasrv.profiling.servers import free_port
from tests.engine.cache_routes import SCENARIOS
from tests.engine.drafting import make_drafts_free
from tests.rpc.workers import two_workers, worker
from tests.support.plans import context_size, planned, used
from tests.support.servers import eventually
from tests.support.tiny_heads import write_mtp
from tests.support.tiny_models import write_tiny_adapter
from tests.support.tiny_runs import GREEDY, TOLERANCE, assert_as_uncached, words

MIB = 2**20
PROMPT = words(0, 40)


@pytest.fixture(scope="module")
def folder():
    return raw.library.load().parent


@pytest.fixture(scope="module")
def rpc(folder):
    with two_workers(folder) as (rpc, _):
        yield rpc


def logits(path, **options):
    """Return the logits of three forward passes on llama.cpp's kernels, which is what workers run."""
    with native.Model(path, **options) as model, model.context(n_ctx=256, own_kernels=False) as context:
        slot = context.slot()
        return np.array([slot.eval(PROMPT), slot.eval([7]), slot.eval([9])])


@pytest.fixture
def load_placement(rpc, caplog):
    """Loads a model, and returns each layer's device and the MiB of weights on each, from llama.cpp's log."""
    first, second = rpc.split(",")

    def load(path, **options):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "llamasrv.native"):
            native.Model(path, rpc=rpc, **options).close()
        log = caplog.text.replace(first, "A").replace(second, "B")
        names = dict(re.findall(r"using device (\w+) \((\w)\)", log))
        layers = "".join(names.get(name, "-") for name in re.findall(r"assigned to device (\w+)", log))
        return layers, {name: float(size) for name, size in re.findall(r"\[(\w)\] model buffer size = +(\S+)", log)}

    return load


@pytest.fixture
def set_free_memory(monkeypatch, rpc):
    """Sets the MiB that each worker reports as free, of a card's 8 GiB."""
    real = machine.gpu

    def report(*sizes, total=8192):
        by_name = dict(zip(rpc.split(","), sizes, strict=True))
        changed = lambda gpu: replace(gpu, free_bytes=by_name[gpu.name] * MIB, total_bytes=total * MIB)  # noqa: E731
        monkeypatch.setattr(machine, "gpu", lambda address: changed(real(address)))

    return report


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ("attention", "moe", "window", "recurrent", "lfm2", "qwen35")),
        ("attention", {"n_gpu_layers": 3, "tensor_split": [1, 2]}),
        ("attention", {"split_mode": "none", "main_gpu": 1}),
        ("attention", {"split_mode": "tensor"}),
        ("attention", {"override_tensor": "ffn_up=CPU,attn_q=RPC1"}),
        ("moe", {"n_cpu_moe": 3}),
    ],
)
def test_logits_equal_local_ones(tiny, rpc, kind, options):
    assert logits(tiny(kind), rpc=rpc, **options) == pytest.approx(logits(tiny(kind)), abs=TOLERANCE)


def test_a_real_model_gives_the_same_reply(model_path, rpc):
    def reply(**options):
        with LLM(model_path, n_ctx=256, **options) as llm:
            return llm.chat("What is the capital of France?", max_tokens=7, temperature=0).text

    assert reply(rpc=rpc) == reply() == "The capital of France is Paris."
    assert logits(model_path, rpc=rpc) == pytest.approx(logits(model_path), abs=TOLERANCE)


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({}, "AAABB"),
        ({"tensor_split": "1,4"}, "ABBBB"),
        ({"tensor_split": "3/1"}, "AAAAB"),
        ({"tensor_split": [0, 1]}, "BBBBB"),
        ({"tensor_split": [1, 1], "n_gpu_layers": 2}, "---AB"),
        ({"device": "rpc1,RPC0", "tensor_split": [1, 4]}, "BAAAA"),
        ({"device": "RPC1"}, "BBBBB"),
        ({"split_mode": "NONE", "main_gpu": 1}, "BBBBB"),
    ],
)
def test_layers_go_where_the_options_say(tiny, load_placement, options, layers):
    assert load_placement(tiny(), **options)[0] == layers


def test_experts_stay_on_the_cpu(tiny, load_placement, rpc):
    layer_experts_mib, second = 3 * 4 * 128 * 64 * 4 / MIB, rpc.split(",")[1]
    _, usual = load_placement(tiny("moe"))
    for options, moved in [
        ({"n_cpu_moe": 1}, (-1, 0)),
        ({"n_cpu_moe": -1}, (-3, -1)),
        ({"override_tensor": r"blk\.[23]{1,2}\..*exps=cpu"}, (-1, -1)),
        ({"override_tensor": {"exps": "RPC1"}}, (-3, 3)),
        ({"override_tensor": f"exps=RPC0[{second}]"}, (-3, 3)),
    ]:
        sizes = load_placement(tiny("moe"), **options)[1]
        assert [(sizes[name] - usual[name]) / layer_experts_mib for name in "AB"] == pytest.approx(moved, abs=0.05)


@pytest.mark.parametrize(
    "options",
    [{}, {"tensor_split": [7, 24]}, {"tensor_split": [1, 9], "n_gpu_layers": 10}, {"override_tensor": "ffn_up=RPC0"}],
)
def test_the_estimate_is_what_llama_cpp_puts_on_each_worker(model, load_placement, rpc, options):
    chosen = planned(model.path, rpc=rpc, **{"n_gpu_layers": -1} | options)
    estimated = [used(chosen, device, "weights") / MIB for device in ("RPC0", "RPC1")]
    assert dict(zip("AB", estimated, strict=True)) == pytest.approx(load_placement(model.path, **options)[1], abs=0.02)


@pytest.mark.parametrize("has_mtp", [False, True])
def test_a_dry_run_on_devices_gives_their_compute_buffers(model_path, tmp_path, rpc, caplog, has_mtp):
    path = write_mtp(tmp_path / "m.gguf") if has_mtp else model_path
    placement = Placement({"rpc": rpc})
    size = context_size(path, devices=tuple(gpu.address for gpu in placement.devices), has_mtp=has_mtp)
    with native.Model(path, rpc=rpc) as model, caplog.at_level(logging.DEBUG, "llamasrv.native"):
        model.context(n_ctx=8192).close()
    real = {name: float(mib) * MIB for name, mib in re.findall(r"(\S+) compute buffer size = +(\S+)", caplog.text)}
    assert size.host_compute.at(8192) == pytest.approx(real.pop("CPU"), rel=0.05)
    assert size.compute.at(8192) == pytest.approx(max(real.values()), rel=0.1)
    assert bool(size.mtp and size.mtp.compute.base) == has_mtp


def test_layers_are_fitted_to_the_fullest_worker(model_path, rpc, set_free_memory):
    set_free_memory(1024 + 60, 4096)
    assert planned(model_path, rpc=rpc, tensor_split=[1, 9]).layout.n_gpu_layers == -1
    chosen = planned(model_path, rpc=rpc, tensor_split=[1, 1])
    assert 0 < chosen.layout.n_gpu_layers < 30
    assert 50 * MIB < used(chosen, "RPC0") <= 60 * MIB
    set_free_memory(500, 500)
    with pytest.raises(ModelError, match=f"No layer .* {rpc.split(',')[0]} has 0.5 GiB"):
        LLM(model_path, rpc=rpc)


def test_the_context_is_fitted_to_the_workers(model_path, rpc, set_free_memory):
    options = {"rpc": rpc, "tensor_split": [1, 1], "n_gpu_layers": -1}
    # The first has 16 layers, which take 57.5 MiB. A worker on a CPU gives the context half of the rest.
    for free_mib, total, room in [(1024 + 130, 8192, 72.5), (200, 200, 71.25)]:
        set_free_memory(free_mib, 8000, total=total)
        assert used(planned(model_path, **options), "RPC0") / MIB - 57.5 == pytest.approx(room - 2, abs=2)
        assert planned(model_path, **options, n_ctx=8192).layout.n_ctx == 8192
        with pytest.raises(ModelError, match=f"needs 12.0 GiB on {rpc.split(',')[0]}"):
            planned(model_path, **options, n_ctx=2**20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_split": [1, 1, 1]}, r"one share for each device, and has 3. The devices are RPC0 \(127"),
        ({"tensor_split": [0, 0]}, "above 0"),
        ({"tensor_split": [1], "split_mode": "none"}, "no effect with split_mode none"),
        ({"device": "RPC2"}, "no device 'RPC2'"),
        ({"device": "RPC0,rpc0"}, "twice"),
        ({"device": "none"}, "rpc has no effect"),
        ({"n_gpu_layers": 0}, "rpc has no effect"),
        ({"split_mode": "none", "main_gpu": 2}, "no device 2"),
        ({"device": "RPC0", "override_tensor": "ffn=RPC1"}, "no device 'RPC1'"),
        ({"split_mode": "row"}, "does not support split buffers"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(tiny, rpc, options, message):
    with pytest.raises((RequestError, ModelError), match=message):
        LLM(tiny(), rpc=rpc, **options)


@pytest.mark.parametrize(
    ("kind", "mode"), [("attention", "layer"), ("window", "layer"), ("qwen35", "layer"), ("attention", "tensor")]
)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_engine_scenario_equals_a_local_uncached_run(tiny, rpc, scenario, kind, mode):
    scenario(tiny(kind), rpc=rpc, split_mode=mode)


def test_a_worker_with_less_memory_than_it_reports_gets_a_smaller_plan(tiny, folder, caplog, monkeypatch):
    real = machine.gpu
    monkeypatch.setattr(machine, "gpu", lambda address: replace(real(address), free_bytes=2048 * MIB))
    with worker(folder) as small:
        room = psutil.Process(small.pid).memory_info().vms + 900 * MIB
        resource.prlimit(small.pid, resource.RLIMIT_AS, (room, room))
        # Each token takes 1 KiB, and its mask some more, so the first plan needs nearly 1 GiB.
        with LLM(tiny(), rpc=small.endpoint, override_kv={"llama.context_length": 2**20}, n_batch=32) as llm:
            assert 2**18 < llm.n_ctx < 900 * 1024
            assert_as_uncached(tiny(), PROMPT, llm.complete(PROMPT, **GREEDY))
    assert re.search(r"ran out of memory with .*n_ctx=8\d{5},.*Trying .*n_ctx=5\d{5},", caplog.text)
    assert f"n_ctx={llm.n_ctx}" in caplog.text.rpartition("Trying")[2]


def test_other_models_stay_local_or_share_the_workers(tiny, rpc, caplog):
    with LLM(tiny(), rpc=rpc, draft="none") as remote:
        caplog.set_level(logging.DEBUG, "llamasrv.native")
        with LLM(tiny(), n_gpu_layers=-1) as local:
            assert "RPC" not in caplog.text
            assert not machine.gpus()
            assert [llm.runtime.engine._stepper.runner.context._is_asynchronous for llm in (remote, local)] == [
                True,
                False,
            ]
        with LLM(tiny(seed=1), rpc=rpc.replace("127.0.0.1", "localhost")) as other:
            streams = [llm.stream_complete(PROMPT, **GREEDY) for llm in (remote, other)]
            for llm, stream in zip((remote, other), streams, strict=True):
                assert_as_uncached(llm.model.path, PROMPT, stream.result)


def test_a_draft_model_stays_local(tiny, rpc):
    with LLM(tiny(), rpc=rpc, draft=str(tiny())) as llm:
        assert [child.gpus for child in llm.model._children if isinstance(child, native.Model)] == [[]]
        result = make_drafts_free(llm).complete(PROMPT, **GREEDY)
    assert_as_uncached(tiny(), PROMPT, result)


def test_an_adapter_follows_its_layers(tiny, rpc, tmp_path):
    def scores(lora, **options):
        with LLM(tiny(), lora={"red": write_tiny_adapter(tmp_path / "red.gguf", tiny(), 1)}, **options) as llm:
            result = llm.complete(PROMPT, lora=lora, echo=True, logprobs=0, max_tokens=0)
        return [entry.logprob for entry in result.logprobs[1:]]

    assert scores("red", rpc=rpc) == pytest.approx(scores("red"), abs=TOLERANCE)
    assert scores("red", rpc=rpc) != pytest.approx(scores(None), abs=TOLERANCE)


def test_embeddings(rpc):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["Bees make honey.", "The market closed higher."]
    with Embedder(name, rpc=rpc, tensor_split=[1, 2]) as remote, Embedder(name) as local:
        assert (len(remote.model.gpus), remote._pack_tokens) == (2, remote.n_ctx)
        assert (remote.embed(texts) * local.embed(texts)).sum(axis=1) == pytest.approx([1, 1], abs=1e-3)


def test_closing_disconnects_from_the_workers(tiny, rpc):
    addresses = [("127.0.0.1", int(name.partition(":")[2])) for name in rpc.split(",")]
    with LLM(tiny(), rpc=rpc, device="RPC1") as llm:
        _rpc._handshake("unused", addresses[0])
        assert llm.model.placement.workers[0]._socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    _rpc._handshake("closed", addresses[1])


def test_a_default_socket_timeout_does_not_reach_llama_cpp(tiny, rpc):
    socket.setdefaulttimeout(5)
    try:
        assert logits(tiny(), rpc=rpc) == pytest.approx(logits(tiny()), abs=TOLERANCE)
    finally:
        socket.setdefaulttimeout(None)


def test_a_worker_that_cannot_be_used_is_named(tiny, rpc, folder, monkeypatch):
    def refused(second, message, kind=ModelError):
        with pytest.raises(kind, match=message) as caught:
            LLM(tiny(), rpc=[rpc.split(",")[0], second])
        assert second in str(caught.value)

    monkeypatch.setattr(_rpc, "TIMEOUT_SECONDS", 0.5)
    refused(f"127.0.0.1:{free_port()}", "Connection refused")
    refused(rpc.split(",")[0].replace("127.0.0.1", "localhost"), "twice", RequestError)
    with worker(folder) as other:
        address = "127.0.0.1", int(other.endpoint.partition(":")[2])
        with socket.create_connection(address):
            refused(other.endpoint, "serves one process at a time")
        assert logits(tiny(), rpc=other.endpoint).any(), "a refused client must leave the worker alive"
        other.send_signal(signal.SIGSTOP)
        # After a few, its queue of connections is full, and connecting itself hangs.
        for _ in range(4):
            refused(other.endpoint, "did not answer|timed out")
        refused(other.endpoint, "timed out")


@pytest.mark.parametrize("reply", [b"", b"HTTP/1.1 400 Bad Request\r\n" * 2, _rpc.HELLO_RESPONSE.pack(28, 3, 0)])
def test_another_kind_of_server_is_named(tiny, reply):
    def answer():
        for _ in range(2):
            with listener.accept()[0] as connection:
                connection.sendall(reply if connection.recv(100) else b"")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer).start()
        name = f"127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(ModelError, match=f"{name} is not a ggml-rpc-server"):
            LLM(tiny(), rpc=name)


def test_a_worker_that_dies_between_calls(tiny, folder):
    with two_workers(folder) as (rpc, (survivor, victim)):
        model, embedder = native.Model(tiny(), rpc=rpc), Embedder(tiny(), rpc=rpc, pooling="mean")
        slot, closed_at_once = model.context().slot(), model.context()
        victim.kill()
        victim.wait()
        closed_at_once.close()
        calls_that_need_it = [partial(slot.eval, [5]), partial(embedder.embed, "a"), partial(LLM, tiny(), rpc=rpc)]
        eventually(lambda: not (model._held or embedder.model._held))
        for call in calls_that_need_it:
            with pytest.raises((ClosedError, ModelError), match=f"{victim.endpoint} died"):
                call()
        embedder.close()
        assert logits(tiny(), rpc=survivor.endpoint) == pytest.approx(logits(tiny()), abs=TOLERANCE)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_fork_the_parents_workers_are_refused(tiny, rpc):
    with native.Model(tiny(), rpc=rpc) as model:
        if not (child := os.fork()):
            try:
                model.close()
                native.Model(tiny(), rpc=rpc)
            except ClosedError:
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


def test_the_profiler_measures_on_the_workers(tiny, rpc, tmp_path, capsys):
    options = {"rpc": rpc, "tensor_split": [1, 2], "override_tensor": {"ffn_up": "CPU"}}
    sweep = partial(profiling.sweep, tiny(), threads=1, prompt="a", max_tokens=2, rounds=1, out=tmp_path, **options)
    drafts = profiling.speculative(tiny(), tasks="chat", rounds=1, max_tokens=2, **options)
    assert cli.main([*shlex.split(drafts["rows"][0]["command"])[1:], "--json"]) == 0
    for document in [
        json.loads(capsys.readouterr().out),
        sweep(),
        profiling.trace(tiny(), max_tokens=4, **options),
        profiling.flame(tiny(), max_tokens=1000, **options),
        profiling.step(tiny(), repeat=1, **options),
        ops := profiling.ops(tiny(), repeat=1, **options),
        doctor := profiling.doctor(tiny(), **options),
    ]:
        origin = document["provenance"]
        assert (origin["backend"], origin["device"]) == ("RPC", rpc.replace(",", ", "))
        assert origin["settings"].items() >= (options | {"rpc": rpc.split(",")}).items()
    assert "ggml-rpc" in {row["kernel_source"] for row in ops["operations"]}
    assert {found["check"]: found["status"] for found in doctor["findings"]}["placement"] == "ok"
    sweep()
    assert len((tmp_path / "sweep.jsonl").read_text().splitlines()) == 1
