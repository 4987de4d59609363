"""One model over two real workers, in processes that load the build with RPC."""

import re
import signal
from pathlib import Path

import httpx
import pytest

from llamasrv import LLM
from tests.rpc.workers import python
from tests.support.baseline import NEEDS_BASELINE
from tests.support.servers import server_process
from tests.support.tiny_runs import words

pytestmark = NEEDS_BASELINE


def complete(server, prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0} | fields
    return httpx.post(f"{server.url}/v1/completions", json=body, timeout=60)


def test_the_python_api(build):
    done = python(build, "-m", "pytest", "-q", Path(__file__).with_name("with_rpc_build.py"))
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_server_batches_reuses_prefixes_and_drafts_over_workers(build, workers, tiny):
    rpc, processes = workers
    prompts = [words(1, 400) + words(seed, 9) for seed in (2, 3, 4)]
    with LLM(tiny()) as llm:
        expected = llm.complete(prompts, max_tokens=12, temperature=0, ignore_eos=True, logprobs=0).choices
    flags = "--model", tiny(), "--tensor-split", "1,2", "--n-ctx", 512
    with server_process(*flags, env=build | {"LLAMASRV_RPC": rpc}) as server:
        together = complete(server, prompts).json()
        complete(server, words(5, 480))
        from_ram = complete(server, prompts[0]).json()
        for choice, local in zip([*together["choices"], *from_ram["choices"]], [*expected, expected[0]], strict=True):
            logprobs = [entry.logprob for entry in local.logprobs]
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=0.01)
        assert together["usage"]["prompt_tokens_details"]["cached_tokens"] >= 2 * 400
        assert from_ram["usage"]["prompt_tokens_details"]["cached_tokens"] >= 400
        repeated = complete(server, "a", max_tokens=200, logit_bias={"262": 100}).json()
        assert repeated["choices"][0]["text"] == "c" * 200
        assert float(re.search(r"(?m)^llamasrv_\w*accepted\w*\S* (\S+)", httpx.get(f"{server.url}/metrics").text)[1])
        second = python(build, "-m", "llamasrv.server", "--model", tiny(), "--port", 0, "--rpc", rpc)
        assert second.returncode
        assert f"{processes[0].endpoint} did not answer" in second.stderr
        assert "Traceback" not in second.stderr
        server.terminate()
        assert server.wait(30) == 0
    assert python(build, "-c", f"import llamasrv; llamasrv.LLM({str(tiny())!r}, rpc={rpc!r})").returncode == 0


def test_a_frozen_worker_ends_the_server_at_the_step_timeout(build, workers, tiny):
    rpc, (_, victim) = workers
    with server_process("--model", tiny(), "--rpc", rpc, "--step-timeout", 2, env=build) as server:
        victim.send_signal(signal.SIGSTOP)
        assert "The engine hung" in complete(server, "a").json()["error"]["message"]
        assert server.wait(30) == 1
