"""This CPU's two ceilings, arithmetic and bandwidth, each measured by a kernel of its own."""

from __future__ import annotations

import ctypes
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from operator import xor
from typing import Any

import numpy as np

from gemmsmith import cache, dtypes, tracer
from gemmsmith.bench.cases import Case
from gemmsmith.cpu.codegen import jit
from gemmsmith.cpu.target import host
from gemmsmith.dtypes import DType, int64
from gemmsmith.tracer import Variable, fma, loop, parameter, pointer_parameter

CHAINS = 12  # Enough independent sums to hide the latency of every multiplier.
STREAMS = 4  # A core keeps more cache misses in flight when it reads in several places.
PAGE = 4096
MAIN_MEMORY_BYTES = 1 << 30  # Beyond every cache.
STEPS, BYTES_READ, RUNS = 1 << 21, 1 << 28, 5  # About 10 ms a run, of which the best is taken.
PEAK_RUNS = 100  # A peak that was measured in a slow spell would flatter every case.


def multiply_add(dtype: DType) -> None:
    data, steps = pointer_parameter("data", dtype), parameter("steps", int64)
    lanes = tracer.target().vector_bytes // dtype.itemsize
    factor = data.load(lanes)
    sums = [Variable((data + chain * lanes).load(lanes)) for chain in range(CHAINS)]
    with loop(steps):
        for total in sums:
            total.value = fma(total.value, factor, factor)
    for chain, total in enumerate(sums):
        (data + chain * lanes).store(total.value)


def read() -> None:
    data = pointer_parameter("data", int64)
    passes, length = parameter("passes", int64), parameter("stream_length", int64)
    lanes = tracer.target().vector_bytes // int64.itemsize
    sums = [Variable(data.load(lanes)) for _ in range(STREAMS)]
    with loop(passes):
        with loop(0, length, lanes, unroll=2) as i:
            for stream, total in enumerate(sums):
                total.value += (data + stream * length + i).load(lanes)
    data.store(reduce(xor, (total.value for total in sums)))


class Roofline:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.peaks = {dtype: self._peak(dtype) for dtype in (dtypes.float32, dtypes.float64)}

    def describe(self) -> dict[str, str]:
        facts = {f"{x} peak": f"{peak / 1e9:.0f} GFLOP/s" for x, peak in self.peaks.items()}
        return facts | {"memory": f"{self.bandwidth(MAIN_MEMORY_BYTES) / 1e9:.1f} GB/s"}

    def seconds(self, case: Case) -> float:
        """The time that the case's arithmetic takes, or that reading its bytes does, if longer."""
        moving = case.traffic / self.bandwidth(min(case.traffic, MAIN_MEMORY_BYTES))
        # Integers and bfloat16 have dot products that may outrun these peaks.
        by_dot_products = case.dtype is dtypes.bfloat16 and host().has("avx512bf16")
        if by_dot_products or not case.dtype.real.is_float:
            return moving
        summed_in = dtypes.float64 if case.dtype.real is dtypes.float64 else dtypes.float32
        return max(moving, case.operations / self.peaks[summed_in])

    def bandwidth(self, footprint: int) -> float:
        """Bytes a second from a buffer of this size, which the caches may hold in part."""
        length = max(1, footprint // (self.threads * STREAMS * PAGE)) * PAGE // int64.itemsize
        length += 128  # Streams a whole number of pages apart would share their cache sets.
        share = STREAMS * length * int64.itemsize
        passes = max(1, BYTES_READ // share)
        return self.threads * passes * share / self._time("read", read, share, passes, length)

    def _peak(self, dtype: DType) -> float:
        operations = 2 * STEPS * CHAINS * host().vector_bytes // dtype.itemsize
        seconds = self._time(
            f"peak {dtype}", partial(multiply_add, dtype), PAGE, STEPS, runs=PEAK_RUNS
        )
        return self.threads * operations / seconds

    def _time(
        self, name: str, body: Callable[[], None], nbytes: int, *sizes: int, runs: int = RUNS
    ) -> float:
        """Seconds for every thread to run the kernel once, each on its own bytes."""
        code = jit.load(f"{name} {cache.source_digest('bench.roofline')}", body, host())
        kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * len(sizes))
        # Zeros are written, since pages that were never touched would all be one page.
        buffers = [np.full(nbytes + PAGE, 0, np.uint8) for _ in range(self.threads)]

        def run(buffer: Any) -> None:
            kernel(code.address)(buffer.ctypes.data + -buffer.ctypes.data % PAGE, *sizes)

        with ThreadPoolExecutor(self.threads) as pool:
            return min(timeit.repeat(lambda: list(pool.map(run, buffers)), number=1, repeat=runs))
