import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import threadpoolctl
import torch

import gemmsmith as gs
from gemmsmith.cpu import threads as limits
from gemmsmith.cpu.kernels import atomics
from gemmsmith.cpu.kernels.launch import Launch, Tasks
from gemmsmith.cpu.runtime import teams
from gemmsmith.cpu.runtime.program import Frame, Program
from gemmsmith.cpu.target import host
from gemmsmith.dtypes import int64
from gemmsmith.schedule import Workspace
from gemmsmith.system.native import nanoseconds
from gemmsmith.tracer import when


class NoSizes(NamedTuple):
    pass


def counting(config, sizes, product, task):
    atomics.add(product.out.matrix.pointer + task.index, 1)


def chained(config, sizes, product, task):
    """Each task waits for all before it, and continues their running total."""
    task.wait(0, task.index)
    total = task.shared.cast(int64)
    with when(task.index == 0):
        total[0] = 0
    total[0] += task.index
    product.out.matrix.pointer[task.index] = total[0]
    task.signal(0)


def meeting(config, sizes, product, task):
    """Holds its thread until every task has one, or gives up, and notes that thread's scratch."""
    task.signal(0)
    patience = nanoseconds() + 60 * 10**9
    atomics.spin_while(lambda: (task.count(0) < config) & (nanoseconds() < patience))
    product.out.matrix.pointer[task.index] = task.scratch.address.to(int64)


def runner(kernel, tasks, threads, config=None):
    x = np.ones((2, 2), np.int64)
    problem = gs.plan(x, x)._prepared.problem
    divided = Tasks(NoSizes(), tasks, shared_bytes=8, counters=1)
    launch = Launch(problem, kernel, config, 1.0, lambda threads: divided)
    program, frame = Program(launch.scheduled(), threads, host()), Frame(problem)
    numbers = np.array(frame.numbers_of(problem, Workspace(())))

    def run():
        out = np.zeros(tasks, np.int64)
        program.run(frame.pack(numbers.ctypes.data, 0, 0, out.ctypes.data))
        return out

    return run


def python(script):
    prelude = "import os, signal, sys, threading, time, numpy as np, gemmsmith as gs\n"
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", prelude + script]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


@pytest.fixture(autouse=True)
def _own_workers(monkeypatch):
    monkeypatch.setattr(limits, "openmp_library", None)


@pytest.mark.parametrize("threads", [1, 2, 7, 64])
def test_every_task_runs_once(threads):
    run = runner(counting, 500, threads)
    for _ in range(100):
        assert (run() == 1).all()


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_a_task_can_wait_for_earlier_ones(threads):
    np.testing.assert_array_equal(runner(chained, 200, threads)(), np.cumsum(range(200)))


def test_every_worker_wakes_from_sleep_and_has_its_own_scratch():
    run = runner(meeting, 30, 30, config=30)
    brief = runner(counting, 2, 2)
    for _ in range(10):
        brief()  # The first worker may still be on its way to this job when the next is posted.
        assert len(set(run())) == 30
        threading.Event().wait(0.01)


def test_callers_with_different_limits_share_the_pool():
    runs = [runner(counting, 300, threads) for threads in (2, 3, 9)]
    with ThreadPoolExecutor(8) as callers:
        assert all(callers.map(lambda i: (runs[i % 3]() == 1).all(), range(600)))


def test_a_job_that_outlasts_its_slice_of_time_resumes_where_it_stopped():
    gs.set_num_threads(3)
    a, b = np.ones((1000, 1000), np.float32), np.ones((1000, 700), np.float32)
    out = np.ones((1000, 700), np.float32)
    gs.matmul(a, b, out, beta=1, kernel="naive")
    assert (out == 1001).all()


def test_jobs_run_on_a_shared_openmp_team_that_is_large_enough():
    before = torch.get_num_threads()
    limits.share_openmp(torch._C.__file__)
    torch.set_num_threads(4)
    try:
        assert teams.launcher(3)
        assert not teams.launcher(5)
        assert len(set(runner(meeting, 3, 3, config=3)())) == 3
        assert (runner(counting, 500, 4)() == 1).all()
        np.testing.assert_array_equal(runner(chained, 200, 3)(), np.cumsum(range(200)))
    finally:
        torch.set_num_threads(before)


@pytest.mark.needs("posix")  # Windows finds no symbol through a library that merely imports it.
def test_jobs_run_on_the_threads_of_openblas():
    library = np._core._multiarray_umath.__file__
    if not limits.openblas(library):
        pytest.skip("NumPy has another BLAS")
    with threadpoolctl.threadpool_limits(3), limits.InPlaceOfBlas(library):
        assert teams.launcher(3) and not teams.launcher(4)
        assert len(set(runner(meeting, 3, 3, config=3)())) == 3
        assert (runner(counting, 500, 2)() == 1).all()
        np.testing.assert_array_equal(runner(chained, 200, 3)(), np.cumsum(range(200)))


def test_a_plan_follows_the_thread_limit():
    x = np.ones((400, 400), np.float32)
    plan = gs.plan(x, x)
    for threads in (1, 5):
        gs.set_num_threads(threads)
        assert plan._prepared.executable.details["threads"] == str(threads)


def test_workers_flush_subnormals_if_the_caller_does():
    gs.set_num_threads(4)
    a, b = np.full((300, 300), 1e-20, np.float32), np.full((300, 300), 1e-22, np.float32)
    assert gs.matmul(a, b, kernel="naive").all()
    assert torch.set_flush_denormal(True)
    try:
        flushed = gs.matmul(a, b, kernel="naive")
    finally:
        torch.set_flush_denormal(False)
    assert not flushed.any()


@pytest.mark.needs("posix")
def test_ctrl_c_ends_a_product_that_would_take_minutes_and_the_gil_is_free_meanwhile():
    process = python("""
signal.signal(signal.SIGINT, signal.default_int_handler)
row = np.broadcast_to(np.float32(1), (5000, 1 << 20))
out = np.zeros((5000, 5000), np.float32)
plan = gs.plan(row, row.T, out)
threading.Timer(0.7, print, ["running"], {"flush": True}).start()
try:
    plan(row, row.T, out)
except KeyboardInterrupt:
    print(gs.matmul(row[:300, :500], row[:300, :500].T).min())
""")
    try:
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[0] == "500.0\n"
    finally:
        process.kill()


@pytest.mark.needs("linux")
def test_a_child_forked_during_products_has_its_own_workers_and_follows_its_affinity():
    process = python("""
os.environ.pop("GEMMSMITH_NUM_THREADS", None)
x = np.ones((300, 300), np.float32)
def multiply():
    assert (gs.matmul(x, x) == 300).all()
def forever():
    while True:
        multiply()
multiply()
threading.Thread(target=forever, daemon=True).start()
for _ in range(5):
    if os.fork() == 0:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        default = gs.get_num_threads()
        gs.set_num_threads(3)
        before = len(os.listdir("/proc/self/task"))  # An emulator has threads of its own.
        multiply()
        print(default, len(os.listdir("/proc/self/task")) - before, flush=True)
        os._exit(0)
    os.wait()
""")
    try:
        assert process.communicate(timeout=60)[0] == "1 2\n" * 5
        assert process.returncode == 0
    finally:
        process.kill()
