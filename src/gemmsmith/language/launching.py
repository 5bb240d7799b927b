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

from gemmsmith import arrays, backends, dtypes
from gemmsmith.cuda import gpus
from gemmsmith.cuda.ptx import compile_user_kernel
from gemmsmith.dtypes import DType
from gemmsmith.gpu.launch import MAX_BLOCKS
from gemmsmith.schedule import UserKernel
from gemmsmith.tracer.builder import builder

MAX_THREADS = 1024


def kernel(*, threads: int) -> Callable[[Callable[..., None]], Kernel]:
    """Make a kernel of a function, for blocks of so many threads.

    Positional arguments are passed at run time: an array as a `Pointer` to its first element, and
    a number as a `Value`. Keyword arguments are compiled in.
    """
    if not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
        raise ValueError(f"a block has from 1 to {MAX_THREADS} threads, not {threads!r}")
    return partial(Kernel, threads=threads)


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., None]
    threads: int

    def ptx(self, *args: Any, arch: str = "sm_80", **constants: Hashable) -> str:
        """Its PTX for arguments of these types."""
        given = self._given(_adopted(args), constants)
        return compile_user_kernel(given, gpus.simulated(arch).kernel_arch).text

    def launch(self, *args: Any, blocks: int, device: str, **constants: Hashable) -> Any:
        """Run it on "cpu", "cuda", "cuda:1" or the simulator, which returns its report.

        Arrays are used in place, on a GPU in their library's current stream. NumPy's are copied
        to a GPU and back.
        """
        if not isinstance(blocks, int | np.integer) or not 1 <= blocks <= MAX_BLOCKS:
            raise ValueError(f"a grid has from 1 to {MAX_BLOCKS} blocks, not {blocks!r}")
        values = _adopted(args)
        for x in values:
            if library := arrays.library_of(x):
                device = backends.for_arrays(library.view(x).device, device)
        return backends.named(device).launch(self._given(values, constants), values, int(blocks))

    def _given(self, values: list[Any], constants: dict[str, Hashable]) -> UserKernel:
        bound = inspect.signature(self.function).bind(*values, **constants)
        names = [name for name in bound.arguments if name not in constants]
        if len(names) != len(values):
            raise TypeError("a kernel names each of its positional arguments: it takes no *args")
        # Equal values may still trace differently: 1 and 1.0, or 0.0 and -0.0, even in a tuple.
        typed = tuple((name, repr(value), value) for name, value in constants.items())
        signature = tuple(map(_described, names, values))
        return UserKernel(_body(self.function, typed), self.threads, signature)


@lru_cache(maxsize=256)
def _body(function: Callable[..., None], constants: tuple[Any, ...]) -> Callable[..., None]:
    def body(*args: Any) -> None:
        builder().origin = _users_line
        function(*args, **{name: value for name, _, value in constants})

    body.__name__ = function.__name__
    return body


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
    has_gaps = 0 not in view.shape and any(
        n > 1 and x != y for n, x, y in zip(view.shape, view.strides, dense, strict=True)
    )
    if has_gaps or view.swapped or view.conjugated or view.negated or view.encoding:
        raise ValueError(f"{name} must hold plain values in C order; pass a contiguous copy")
    return name, view.dtype, True
