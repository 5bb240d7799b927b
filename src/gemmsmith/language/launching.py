"""Kernels of one's own: trace a function for its arguments, and launch it."""

from __future__ import annotations

import inspect
import linecache
import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from gemmsmith import arrays, dtypes, sim
from gemmsmith.cuda import gpus
from gemmsmith.cuda.ptx import Program, trace_kernel
from gemmsmith.dtypes import DType
from gemmsmith.gpu.launch import MAX_BLOCKS, Kernel
from gemmsmith.tracer import parameter, pointer_parameter
from gemmsmith.tracer.builder import builder

MAX_THREADS = 1024
Signature = tuple[tuple[str, DType, bool], ...]
"""The name and type of each argument, and whether it is an array."""


def kernel(*, threads: int) -> Callable[[Callable[..., None]], GpuKernel]:
    """Make a GPU kernel of a function, for blocks of so many threads.

    Positional arguments are passed at run time: an array as a `Pointer` to its first element, and
    a number as a `Value`. Keyword arguments are compiled in.
    """
    if not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
        raise ValueError(f"a block has from 1 to {MAX_THREADS} threads, not {threads!r}")
    return partial(GpuKernel, threads=threads)


@dataclass(frozen=True)
class GpuKernel:
    function: Callable[..., None]
    threads: int

    def ptx(self, *args: Any, arch: str = "sm_80", **constants: Hashable) -> str:
        """Its PTX for arguments of these types."""
        return self._program(_adopted(args), constants, gpus.simulated(arch)).text

    def launch(self, *args: Any, blocks: int, device: str, **constants: Hashable) -> Any:
        """Run it on "cuda", "cuda:1" or the simulator, which returns its report.

        Arrays on a GPU are used in place, in their library's current stream. Host arrays are
        copied there and back.
        """
        if not isinstance(blocks, int | np.integer) or not 1 <= blocks <= MAX_BLOCKS:
            raise ValueError(f"a grid has from 1 to {MAX_BLOCKS} blocks, not {blocks!r}")
        values, (kind, _, name) = _adopted(args), device.partition(":")
        if kind == "cuda" and (device == kind or name.isdecimal()):
            from gemmsmith.language.on_gpu import launch_on_gpu

            program_for = partial(self._program, values, constants)
            return launch_on_gpu(program_for, values, (int(blocks), self.threads), device)
        if kind != "sim":
            raise ValueError(f"{device!r} names no GPU; use 'cuda', 'cuda:1' or 'sim:sm_80'")
        if not all(isinstance(value, np.ndarray | np.generic) for value in values):
            raise ValueError("the simulator takes NumPy arrays; convert with numpy.asarray")
        program = self._program(values, constants, gpus.simulated(name))
        passed = [x if isinstance(x, np.ndarray) else x.tobytes() for x in values]
        text, shared = program.text, program.shared_bytes
        try:
            return sim.launch(text, passed, grid=blocks, block=self.threads, shared_bytes=shared)
        except sim.Hazard as hazard:
            hazard.sources = program.origins
            raise

    def _program(self, values: list[Any], constants: dict[str, Hashable], gpu: gpus.Gpu) -> Program:
        bound = inspect.signature(self.function).bind(*values, **constants)
        names = [name for name in bound.arguments if name not in constants]
        if len(names) != len(values):
            raise TypeError("a kernel names each of its positional arguments: it takes no *args")
        signature = tuple(map(_described, names, values))
        # Equal values may still trace differently: 1 and 1.0, or 0.0 and -0.0, even in a tuple.
        typed = tuple((name, repr(value), value) for name, value in constants.items())
        return _traced(self, signature, typed, gpu.kernel_arch)


@lru_cache(maxsize=256)
def _traced(own: GpuKernel, signature: Signature, constants: tuple[Any, ...], arch: int) -> Program:
    def body(_: None) -> None:
        args = [
            pointer_parameter(name, dtype) if is_array else parameter(name, dtype)
            for name, dtype, is_array in signature
        ]
        builder().origin = _users_line
        own.function(*args, **{name: value for name, _, value in constants})

    body.__name__ = own.function.__name__
    return trace_kernel(Kernel(body, None, arch, own.threads))


def _users_line() -> str:
    """The innermost line being run that is not ours, nor the plumbing of a `with` block."""
    for frame, number in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("gemmsmith", "contextlib"):
            file = frame.f_code.co_filename
            return f"{file}:{number}: {linecache.getline(file, number).strip()}".rstrip(": ")
    return ""


def _adopted(args: tuple[Any, ...]) -> list[Any]:
    """Python's numbers become int32 and float32. NumPy's keep their types."""
    numbers = {bool: np.bool_, int: np.int32, float: np.float32}
    return [numbers[type(x)](x) if type(x) in numbers else arrays.adopt(x) for x in args]


def _described(name: str, value: Any) -> tuple[str, DType, bool]:
    library = arrays.library_of(value)
    if library is None:
        if not isinstance(value, np.generic) or value.dtype.kind == "c":
            raise TypeError(f"{name} must be an array or a real number, not {value!r}")
        return name, dtypes.of(value.dtype), False
    view = library.view(value)
    dense = arrays.dense_strides(view.shape, list(range(len(view.shape))), view.dtype.itemsize)
    has_gaps = any(
        n > 1 and x != y for n, x, y in zip(view.shape, view.strides, dense, strict=True)
    )
    if has_gaps or view.swapped or view.conjugated or view.negated:
        raise ValueError(f"{name} must hold plain values in C order; pass a contiguous copy")
    return name, view.dtype, True
