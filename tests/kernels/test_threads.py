"""The thread pool and its governor. The governor's clock is simulated, in windows of 0.1 s."""

import ctypes
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasrv.native.kernels import build
from llamasrv.native.runtime.compiler import Program

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not build.runnable_builds(), reason="needs Linux's scheduler"
)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    flags = [*build.program(build.runnable_builds()[0]).flags, "-I", str(build.SOURCES)]
    program = Program(Path(__file__).with_name("drive_pool.c"), flags=flags)
    return ctypes.CDLL(str(program.compile_into(tmp_path_factory.mktemp("pool"))))


def wait_until(condition):
    """The test's own timeout ends a wait that is in vain."""
    while not condition():
        time.sleep(0.01)


def simulate(pool, wanted, free_cores):
    used = np.zeros(len(free_cores), np.intc)
    pool.simulate(wanted, len(used), np.array(free_cores, np.intc).ctypes, used.ctypes)
    return used


def test_every_task_is_done_once_when_many_threads_share_the_cores(pool):
    allowed = os.sched_getaffinity(0)

    def run(n_threads):
        return pool.faults_in_stages(n_threads, 30_000, 50), os.sched_getaffinity(0)

    with ThreadPoolExecutor(4) as leaders:
        assert list(leaders.map(run, [2, 3, 9, 40])) == [(0, allowed)] * 4
    # Threads were moved between cores meanwhile, and none may be left tied to one.
    wait_until(lambda: all(os.sched_getaffinity(thread.id) == allowed for thread in psutil.Process().threads()))


def test_idle_workers_sleep_and_absent_ones_are_not_waited_for(pool):
    assert pool.faults_in_stages(4, 100, 50) == 0
    wait_until(lambda: not pool.awake_workers())
    assert pool.faults_with_frozen_workers(1000, 50) == 0


@given(st.integers(2, 64), st.data())
def test_the_governor_finds_the_free_cores_within_a_second_and_all_of_them_within_two(pool, cores, data):
    free, windows = data.draw(st.integers(1, cores - 1)), data.draw(st.integers(50, 70))
    used = simulate(pool, cores, [free] * windows + [cores] * 30)
    assert set(used[10:windows]) <= {free, free + 1}
    assert np.mean(used[10:windows] > free) < 0.2
    assert set(used[windows + 20 :]) == {cores}


@pytest.mark.parametrize(
    ("running", "waiting", "is_starved"), [(50, 50, True), (90, 10, False), (70, 30, False), (2, 9, False)]
)
def test_only_a_thread_that_shares_its_core_for_long_is_starved(pool, running, waiting, is_starved):
    assert pool.starves(running, waiting) & 1 == is_starved


@pytest.mark.slow
@pytest.mark.usefixtures("our_kernels")
def test_a_model_gives_way_to_busy_processes_and_answers_the_same(model):
    if len(cores := os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    with model.context(n_ctx=64, n_threads=2) as context:

        def answer():
            with context.slot() as slot:
                return [slot.eval(tokens) for tokens in ([5] * 20, [6], [7, 8])]

        alone = answer()
        neighbours = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2 * len(cores))]
        try:
            while context.executor.n_threads > 1:
                assert np.array_equal(answer(), alone)
        finally:
            for process in neighbours:
                process.kill()
                process.wait()
        while context.executor.n_threads < 2:
            assert np.array_equal(answer(), alone)
