"""Sharing, cancelling, failing, closing and forking. Tiny models make thousands of steps affordable."""

import asyncio
import gc
import os
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from llamasrv import LLM
from llamasrv.engine.sequence import Sequence
from llamasrv.errors import ClosedError, DecodeError
from tests.support.scripts import run_script
from tests.support.servers import eventually

ENDLESS = {"ignore_eos": True, "temperature": 0}


@pytest.fixture
def small(tiny):
    with LLM(tiny(), n_threads=1, n_parallel=4, n_batch=32) as llm:
        yield llm


def is_idle(llm):
    llm.runtime.engine.wait_for_step()
    return llm.runtime.engine._stepper.is_idle and llm.runtime.engine._stepper.scheduler.kv_cache.pinned() == 0


def test_threads_share_one_llm_while_others_come_and_go(small):
    prompts = [random.Random(seed).choices(range(3, 280), k=40) for seed in range(8)]
    alone = [small.complete(prompt, max_tokens=30, **ENDLESS).tokens for prompt in prompts]

    def work(index):
        for _ in range(10):
            with small.stream_complete(prompts[-index], **ENDLESS) as stream:
                next(stream.events())
        return small.complete(prompts[index], max_tokens=30, **ENDLESS).tokens

    with ThreadPoolExecutor(8) as executor:
        assert list(executor.map(work, range(8))) == alone
    assert is_idle(small)


@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_cancel_takes_effect_within_a_step(small, phase):
    steps, streams, ready = [], [], threading.Event()
    when = {"queued": 2, "prefill": 2, "decode": 12}[phase]

    def observe(step):
        ready.wait()
        steps.append(step)
        if len(steps) == when:
            streams[0].close()

    with small.runtime.engine.observed(observe):
        streams.append(small.stream_complete([5] * 200, n=8 if phase == "queued" else 1, **ENDLESS))
        ready.set()
        eventually(lambda: len(steps) >= when and is_idle(small))
    assert len(steps) == when
    assert streams[0].result.finish_reason is None


def test_every_way_of_leaving_cancels(small):
    steps = []

    async def leave():
        task = asyncio.create_task(small.aio.complete("a", **ENDLESS))
        while not small.runtime.engine._stepper.scheduler.running:
            await asyncio.sleep(0)
        task.cancel()
        async with small.aio.stream_complete("a", **ENDLESS):
            pass

    # Slow steps, so that no reply could have ended by itself.
    with small.runtime.engine.observed(lambda step: (steps.append(step), threading.Event().wait(0.02))):
        for _ in small.stream_complete("a", **ENDLESS):
            break
        small.stream_complete("a", **ENDLESS)
        assert is_idle(small)
        asyncio.run(leave())
        assert is_idle(small)
    assert sum(work.produced for step in steps for work in step.work) < 2000


def test_a_slow_reader_gets_one_merged_delta(small):
    stream = small.stream_complete("a", max_tokens=200, **ENDLESS)
    eventually(lambda: is_idle(small))
    assert [len(event.tokens) for event in stream.events()] == [200]


def test_an_exception_in_one_request_ends_only_that_one(small, monkeypatch):
    sampler = Sequence.sampler
    monkeypatch.setattr(Sequence, "sampler", lambda sequence: 1 / 0 if sequence.tokens[0] == 7 else sampler(sequence))
    bystander, victim = small.stream_complete([6], max_tokens=300, **ENDLESS), small.stream_complete([7], **ENDLESS)
    with pytest.raises(DecodeError, match="division"):
        _ = victim.result
    assert bystander.result.usage.completion_tokens == 300
    assert is_idle(small)


def test_close_ends_running_calls_and_later_ones(small):
    with small.runtime.engine.observed(lambda _: threading.Event().wait(0.02)):
        stream = small.stream_complete("a", **ENDLESS)
        small.close()
    small.close()
    for use in (lambda: stream.result, lambda: small.chat("a"), lambda: asyncio.run(small.aio.complete("a"))):
        with pytest.raises(ClosedError):
            use()
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(small)


def test_a_dropped_llm_stops_its_thread_but_not_under_a_stream(tiny):
    llm = LLM(tiny(), n_threads=1)
    thread, stream = llm.runtime.engine._thread, llm.stream_complete("a", max_tokens=50, **ENDLESS)
    del llm
    gc.collect()
    assert stream.result.usage.completion_tokens == 50
    del stream
    assert not thread.is_alive()


@pytest.mark.slow
def test_import_is_quiet_and_exit_without_close_is_silent_without_a_home_or_a_locale(tiny):
    script = """
        import logging
        print(logging.root.handlers == [], {"fastapi", "starlette", "llama_cpp", "torch"} & set(sys.modules) == set())
        stream = LLM(path).stream("é", ignore_eos=True)
        slot = native.Model(path).context().slot()
        print(len(slot.eval([5])))
    """
    printed = run_script(tiny(), script, HOME="/proc/none", LC_ALL="C", XDG_CACHE_HOME="/proc/none")
    assert printed == ["True", "True", "286"]


def test_ctrl_c_cancels_the_call_and_leaves_the_llm_usable(tiny):
    script = """
        import signal, threading, time
        llm, steps = LLM(path, n_threads=1), []
        def interrupt(step):
            steps.append(step)
            if len(steps) == 20:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.005)
        with llm.runtime.engine.observed(interrupt):
            try:
                llm.batch(["a", "b"], ignore_eos=True)
            except KeyboardInterrupt:
                print(llm.chat("c", max_tokens=2, ignore_eos=True).finish_reason, llm.runtime.engine._stepper.is_idle)
    """
    assert run_script(tiny(), script) == ["length", "True"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.usefixtures("our_kernels")
def test_after_a_fork_a_call_works_or_raises_at_once(tiny):
    script = """
        import warnings; warnings.simplefilter("ignore")
        llm, slot = LLM(path, n_threads=2), native.Model(path).context(n_threads=2, own_kernels=False).slot()
        slot.eval([5])
        if not (child := os.fork()):
            fresh = native.Model(path, device="none").context(own_kernels=False).slot()
            # ggml's OpenMP team would hang in the child. Our own threads start again there.
            native.Model(path, device="none").context(n_threads=2).slot().eval([5] * 200)
            for call in (lambda: llm.chat("a"), lambda: slot.eval([5]), lambda: fresh.eval([5])):
                try:
                    call()
                except errors.ClosedError:
                    print("raised")
            print(LLM(path, device="none").chat("a", max_tokens=1, ignore_eos=True).finish_reason)
            sys.exit()
        print(os.waitpid(child, 0)[1], llm.chat("a", max_tokens=1, ignore_eos=True).finish_reason)
    """
    assert run_script(tiny(), script) == ["raised"] * 3 + ["length", "0", "length"]


def test_a_loop_and_a_wait_share_one_async_stream(small):
    gate = threading.Semaphore(0)

    async def iterate(stream):
        tokens = []
        async for event in stream.events():
            tokens += event.tokens
            gate.release(100)
        return tokens

    async def read(order):
        stream = small.aio.stream_complete("a", max_tokens=30, **ENDLESS)
        if order == "together":
            gate.release(100)
            return await asyncio.gather(stream.wait(), iterate(stream))
        waiting = asyncio.create_task((await stream).wait())
        if order == "wait first":
            await asyncio.sleep(0)
        tokens = await iterate(stream)
        return await waiting, tokens

    for order in ("wait first", "loop first", "together"):
        # The engine stops after one step until the loop has had an event, which a wait for the end must not keep back.
        gate = threading.Semaphore(0)
        with small.runtime.engine.observed(lambda _: gate.acquire(timeout=60)):  # noqa: B023
            result, tokens = asyncio.run(asyncio.wait_for(read(order), 30))
        assert (len(tokens), result.tokens, result.finish_reason) == (30, tokens, "length")


@pytest.mark.parametrize("fails", [False, True])
def test_threads_share_one_stream_and_its_error(small, fails):
    gate = threading.Event()
    with small.runtime.engine.observed(lambda _: gate.wait(60)), ThreadPoolExecutor(3) as executor:
        stream = small.stream_complete("a", max_tokens=100, **ENDLESS)
        readers = [executor.submit(lambda: [token for event in stream.events() for token in event.tokens])]
        readers += [executor.submit(lambda: stream.result.tokens) for _ in range(2)]
        eventually(lambda: len(stream._taken._waiters) == 2)
        if fails:
            small.runtime.engine.abort(DecodeError("broken"))
        gate.set()
        if fails:
            assert [str(reader.exception(30)) for reader in readers] == ["broken"] * 3
        else:
            assert [reader.result(30) for reader in readers] == [stream.result.tokens] * 3
            assert len(stream.result.tokens) == 100


def test_both_readers_of_an_async_stream_get_its_error(small):
    async def iterate(stream):
        return [text async for text in stream]

    async def read():
        stream = await small.aio.stream_complete("a", **ENDLESS)
        readers = asyncio.gather(stream.wait(), iterate(stream), return_exceptions=True)
        await asyncio.sleep(0)
        small.runtime.engine.abort(DecodeError("broken"))
        return await readers

    with small.runtime.engine.observed(lambda _: threading.Event().wait(0.02)):
        assert [type(error) for error in asyncio.run(read())] == [DecodeError] * 2
