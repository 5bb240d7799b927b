"""A program that makes gemmsmith compile for macOS.

`compile` does so for every kernel on Apple silicon, and checks the symbols that they need. `run`
loads Mach-O objects for this CPU as a Mac would and runs them, with Linux's C library under them.
"""

import ctypes
import inspect
import mmap
import pkgutil
import struct
import sys
from dataclasses import replace
from importlib import import_module

import llvmlite.binding as llvm
import numpy as np

import gemmsmith as gs
from gemmsmith.cpu import kernels, target
from gemmsmith.cpu.codegen import jit
from gemmsmith.cpu.kernels.quant.expansion import expander
from gemmsmith.cpu.runtime import pool, teams
from gemmsmith.system.native import nanoseconds
from gemmsmith.tracer.functions import returning

LINUX = target.host()
APPLE = replace(target.NEON, triple="arm64-apple-darwin23.0.0", cpu="apple-m1")
INTEL = replace(LINUX, triple="x86_64-apple-darwin23.0.0")
LIBSYSTEM = {"clock_gettime_nsec_np", "sched_yield", "memcpy", "memset", "bzero"}


def undefined(macho):
    """The names in a Mach-O object's table of symbols that it does not define."""
    magic, cpu, commands = struct.unpack_from("<II8xI", macho)
    assert (magic, cpu) == (0xFEEDFACF, 0x0100000C if target.host().is_arm else 0x01000007)
    place = 32
    for _ in range(commands):
        command, size, table, count, names = struct.unpack_from("<5I", macho, place)
        place += size
        if command == 2:
            for name, kind in struct.iter_unpack("<IB11x", macho[table : table + 16 * count]):
                if kind == 1:
                    yield macho[names + name + 1 : macho.index(0, names + name)].decode()


def every_kernel():
    for found in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        for name, function in vars(import_module(found.name)).items():
            if inspect.isfunction(function) and function.__module__ == found.name:
                signature = inspect.signature(function)
                types = [x.annotation for x in signature.parameters.values()]
                is_kernel = (types[2:4], signature.return_annotation) == (
                    ["Product", "Task"],
                    "None",
                )
                if is_kernel and not name.startswith("_"):
                    yield f"{found.name}.{name}"


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


def products():
    import dask.array as da
    import torch

    x, w = ones(8, 512), ones(64, 512)
    for kernel in ("naive", "direct", "packed", "skinny", "split_k"):
        gs.matmul(x, w.T, kernel=kernel, epilogue="gelu" if kernel == "naive" else None)
    for kernel in ("direct", "skinny"):
        gs.matmul(x, ones(512, 64), kernel=kernel)
    gs.matmul(x[:1], ones(512, 4096), kernel="skinny")
    gs.matmul(x[:1], ones(4096, 512).T, kernel="skinny")
    gs.matmul(ones(99, 4, 4), ones(99, 4, 4), kernel="small")
    gs.matmul(ones(999, 3), ones(3), kernel="small")
    gs.matmul(ones(999, 24), ones(24), kernel="small")
    gs.matmul(ones(9, 9999, dtype="?"), ones(9999, 9, dtype="?"), kernel="logical")
    gs.matmul(*ones(2, 2048, 2048), precision="fast")
    weight = gs.quantize(w, "q4_0")
    for kernel in ("skinny", "packed", "int8"):
        gs.matmul(x, weight.T, kernel=kernel, precision="int8")
    expander(weight._format)
    gs.einsum("ij->i", x)
    gs.einsum("aib,bja->ij", *ones(2, 200, 200, 200))
    gs.matmul_topk(x, ones(512, 9999), 3)
    gs.matmul_reduce(ones(99, 64), ones(64, 9999), "sum")
    gs.matmul_reduce(ones(99, 3), ones(3, 999), "sum", kernel="shallow")
    gs.matmul_reduce(x, da.from_array(w.T, (512, 32)), "sum").compute(scheduler="sync")
    gs.torch.linear(torch.ones(8, 512, requires_grad=True), weight).sum().backward()


def compile_all():
    compiled, symbols, every = set(), set(), set(every_kernel())
    idle = jit.load("idle", lambda: None, LINUX)

    def load(key, body, machine):
        name = key[0] if isinstance(key, tuple) else key
        names = {name, *(x for x in every if f"'{x}'" in repr(key))}  # A reduction has another.
        if names - compiled:
            compiled.update(names)
            symbols.update(undefined(jit.object_file(body, machine)))
        return idle

    jit.load, pool.Pool.run = load, lambda *arguments: None
    target._forced.append(APPLE)
    products()
    from gemmsmith.hosts.numpy_host import hooks
    from gemmsmith.planning.repeating import interpreter

    for body in (
        *(pool._trace_launch, pool._trace_serve, hooks._export, interpreter._interpret),
        *(teams._lead_openmp, teams._lead_openblas, teams._take_part),
    ):
        load(body.__name__, body, APPLE)
    assert not (missed := {*every, "dispatcher"} - compiled), missed
    foreign = {x for x in symbols if not (x.startswith("Py") and hasattr(ctypes.pythonapi, x))}
    assert foreign <= LIBSYSTEM, foreign


def far_away(function):
    """On x86, a jump to it from beyond a branch's reach, as a Mac's C library is."""
    if LINUX.is_arm:
        return function
    allocate = ctypes.CFUNCTYPE(*[ctypes.c_long] * 7)(("mmap", ctypes.CDLL(None)))
    address = allocate(1 << 33, mmap.PAGESIZE, 7, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    ctypes.memmove(address, struct.pack("<2s4xQ", b"\xff\x25", function), 14)
    return address


def run():
    clock = jit.load("nanoseconds", lambda: returning(nanoseconds()), LINUX)
    llvm.add_symbol("_clock_gettime_nsec_np", far_away(clock.address))
    compile_one, process = jit._cached_object_file, ctypes.CDLL(None)

    def with_symbols(*arguments):
        macho = compile_one(*arguments)
        for name in set(undefined(macho)) - {"clock_gettime_nsec_np"}:
            llvm.add_symbol(f"_{name}", ctypes.cast(process[name], ctypes.c_void_p).value)
        return macho

    jit._cached_object_file = with_symbols
    target._forced.append(APPLE if LINUX.is_arm else INTEL)
    gs.set_num_threads(3)
    x = np.random.default_rng(0).integers(-3, 4, (90, 90)).astype("f4")
    for _ in range(5):  # The last ones take the fast path.
        assert (gs.matmul(x, x, kernel="naive") == x @ x).all()
    np.testing.assert_allclose(gs.matmul(x, x, epilogue=np.tanh), np.tanh(x @ x), atol=1e-6)
    assert pool.shared_pool()._threads == 3


if __name__ == "__main__":
    {"compile": compile_all, "run": run}[sys.argv[1]]()
