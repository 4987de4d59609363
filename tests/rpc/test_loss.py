"""What happens when an RPC worker dies. Each is frozen first, so that llama.cpp is sure to be waiting for it."""

import json
import signal
import threading

import httpx
import pytest

from tests.rpc.workers import python
from tests.support.baseline import NEEDS_BASELINE
from tests.support.servers import server_process

pytestmark = NEEDS_BASELINE

PRELUDE = """
import logging, os, signal, sys, threading
from llamasrv import LLM, native
from llamasrv.errors import LlamasrvError
path, rpc, victim = sys.argv[1:]

def kill_worker_soon():
    os.kill(int(victim), signal.SIGSTOP)
    threading.Timer(1, os.kill, [int(victim), signal.SIGKILL]).start()

def report(call):
    try:
        call()
    except LlamasrvError as error:
        print(type(error).__name__, error)
"""
IN_A_CALL = """
with LLM(path, rpc=rpc) as llm:
    kill_worker_soon()
    report(lambda: llm.complete("a"))
    report(lambda: llm.complete("a"))
"""
IN_THE_LOAD = """
class Trigger(logging.Handler):
    def emit(self, record):
        if "loading model tensors" in record.getMessage():
            kill_worker_soon()
logging.getLogger("llamasrv.native").addHandler(Trigger())
logging.getLogger("llamasrv.native").setLevel(logging.DEBUG)
report(lambda: LLM(path, rpc=rpc))
"""


@pytest.fixture
def run(build, workers, tiny):
    rpc, (_, victim) = workers
    return lambda code: (python(build, "-c", PRELUDE + code, tiny(), rpc, victim.pid), f"{victim.endpoint} died")


@pytest.mark.parametrize(("code", "errors"), [(IN_A_CALL, ["DecodeError"] * 2), (IN_THE_LOAD, ["ModelError"])])
def test_a_program_gets_an_error_and_continues(run, code, errors):
    done, cause = run(code + "print(LLM(path).complete('a', max_tokens=3, ignore_eos=True).finish_reason)")
    assert done.returncode == 0, done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == [*errors, "length"]
    assert done.stdout.count(cause) == len(errors)


def test_a_low_level_call_cannot_return_so_the_process_aborts_with_the_name(run):
    done, cause = run("slot = native.Model(path, rpc=rpc).context().slot()\nkill_worker_soon()\nslot.eval([5])")
    assert done.returncode == -signal.SIGABRT
    assert cause in done.stderr


@pytest.mark.parametrize(("is_busy", "flags"), [(True, []), (False, []), (False, ["--pooling", "mean"])])
def test_the_server_tells_its_clients_and_exits(build, workers, tiny, is_busy, flags):
    rpc, (_, victim) = workers
    with server_process("--model", tiny(), "--rpc", rpc, *flags, env=build) as server:
        assert f"RPC ({victim.endpoint})" in server.log()
        victim.send_signal(signal.SIGSTOP)
        threading.Timer(1, victim.kill).start()
        if is_busy:
            reply = httpx.post(f"{server.url}/v1/completions", json={"prompt": "a", "stream": True}, timeout=60)
            assert f"{victim.endpoint} died" in json.loads(reply.text.split("data: ")[1])["error"]["message"]
        assert server.wait(30) == 1
        assert f"Exiting. The RPC worker {victim.endpoint} died" in server.log()
