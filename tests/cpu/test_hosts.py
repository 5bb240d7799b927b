"""Products in processes whose threads, forks or memory are under another's control."""

import os
import subprocess
import sys

import pytest

from gemmsmith import system

pytestmark = pytest.mark.needs("linux")


def is_left_out(item):
    """QEMU writes code of its own, so it lets no program forbid that."""
    return "QEMU_CPU" in os.environ and "denied_executable" in item.name


PRELUDE = """
import ctypes, os, signal, sys
from pathlib import Path

def multiply():
    import numpy as np, gemmsmith as gs
    x = np.ones((256, 256), np.float32)
    assert (gs.matmul(x, x) == 256).all()

def workers():
    tasks = Path("/proc/self/task").iterdir()
    return [int(task.name) for task in tasks if (task / "comm").read_text() == "gemmsmith\\n"]
"""


def printed_by(script, **variables):
    inherited = {k: v for k, v in os.environ.items() if "THREAD" not in k and "OMP_" not in k}
    command = [sys.executable, "-c", PRELUDE + script]
    done = subprocess.run(
        command, env=inherited | variables, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_launchers_limit_starts_no_worker():
    assert printed_by("multiply(); print(workers())", OMP_NUM_THREADS="1") == "[]"


@pytest.mark.skipif(system.current.usable_cores() < 2, reason="needs two cores")
def test_workers_have_every_core_though_openmp_pinned_the_main_thread():
    script = """
cores = os.sched_getaffinity(0)
import torch, gemmsmith as gs
assert os.sched_getaffinity(0) < cores
torch.set_num_threads(2)
multiply()
import time
while [os.sched_getaffinity(worker) for worker in workers()] != [cores]:
    time.sleep(0.01)  # A worker narrows its own mask for a moment when it wakes.
print(gs.get_num_threads())
"""
    assert printed_by(script, OMP_PROC_BIND="CLOSE") == "2"


@pytest.mark.parametrize("first", ["", "import gemmsmith", "multiply()"])
def test_greenlets_multiply_whenever_gevent_patched_threads(first):
    script = f"""
{first}
import gevent.monkey
gevent.monkey.patch_all()
import gemmsmith as gs
gs.set_num_threads(4)
real_thread = gevent.get_hub().threadpool.spawn(multiply)
gevent.joinall([gevent.spawn(multiply) for _ in range(3)], raise_error=True)
real_thread.get()
print(len(workers()))
"""
    assert printed_by(script, GEMMSMITH_NUM_THREADS="2") == "3"


def test_dask_tasks_in_greenlets_and_real_threads():
    script = """
import gevent.monkey
gevent.monkey.patch_all()
import gemmsmith as gs
from gemmsmith.large.lazy import single_threaded
sys.setswitchinterval(1e-5)

def tasks():
    for _ in range(20000):
        with single_threaded():
            assert gs.get_num_threads() == 1

threads = [gevent.get_hub().threadpool.spawn(tasks) for _ in range(3)]
gevent.joinall([gevent.spawn(tasks) for _ in range(2)], raise_error=True)
for thread in threads:
    thread.get()
print(gs.get_num_threads())
"""
    assert printed_by(script, GEMMSMITH_NUM_THREADS="2") == "2"


def test_children_of_a_parent_that_used_pytorchs_threads():
    script = """
import torch
torch.set_num_threads(2)
torch.ones(1 << 22).sum()
if not os.fork():
    signal.alarm(100)
    import gemmsmith.torch
    gemmsmith.set_num_threads(2)
    multiply()
    print(len(workers()), flush=True)
    os._exit(0)
assert os.wait()[1] == 0

def load(_):
    multiply()
    return len(workers())

multiply()
print(*torch.utils.data.DataLoader([0], num_workers=1, collate_fn=load))
"""
    assert printed_by(script).split() == ["1", "0"]


def test_the_caller_works_alone_where_no_thread_can_start():
    script = """
import gemmsmith as gs, numpy
libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(256)
libc.pthread_attr_init(attributes)
libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 60))
libc.pthread_setattr_default_np(attributes)
gs.set_num_threads(4)
multiply()
print(workers())
"""
    assert printed_by(script) == "[]"


def test_denied_executable_memory_is_named():
    script = """
PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
    sys.exit(print("no such policy"))
try:
    multiply()
except PermissionError as error:
    print(error)
"""
    printed = printed_by(script)
    if printed == "no such policy":
        pytest.skip("needs Linux 6.3")
    assert "executable memory" in printed and "MemoryDenyWriteExecute" in printed


def test_a_workspace_that_cannot_be_had_is_a_memory_error():
    with pytest.raises(MemoryError, match="bytes of workspace"):
        system.current.private_memory(1 << 60)
