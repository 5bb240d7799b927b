"""Times on the GPU's own clock, with a cold L2."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import reduce
from operator import or_
from typing import Any

from gemmsmith.cuda.driver.calls import check, cu
from gemmsmith.cuda.driver.device import Device
from gemmsmith.cuda.driver.launches import PackedLaunch
from gemmsmith.cuda.driver.memory import Buffer
from gemmsmith.dtypes import int32
from gemmsmith.gpu.launch import Kernel
from gemmsmith.gpu.threads import block_id, thread_id
from gemmsmith.problem import Place
from gemmsmith.schedule import Workspace
from gemmsmith.tracer import fold_lanes, pointer_parameter, when

FLUSH_FACTOR = 4
# Each keeps the GPU busy for about 50 µs, and a slow host needs 100 to queue one timed call.
FILLS_PER_CALL = 4
THREADS, LOADS, LANES = 256, 4, 4
BLOCK_BYTES = THREADS * LOADS * LANES * int32.itemsize


def read_zeros(config: None) -> None:
    """Fill L2 with clean lines. Dirty ones would be written back at the next kernel's expense."""
    block = pointer_parameter("zeros", int32).shifted(block_id(), BLOCK_BYTES)
    words = block + thread_id() * LANES
    vectors = [(words + i * THREADS * LANES).load(LANES, align=16) for i in range(LOADS)]
    with when(fold_lanes(reduce(or_, vectors)) != 0):  # Never, but unused loads would be dropped.
        words[0] = 0


def time_launches(
    call: Callable[[], object], repeats: int, device: Device, stream: int = 0
) -> list[float]:
    """The seconds that each of `repeats` calls keeps `stream` busy.

    Before each, a buffer several times the size of L2 is read. The GPU first gets enough other work
    for the host to queue every call meanwhile, so the host's time to launch is not counted.
    """
    blocks = FLUSH_FACTOR * device.gpu.l2_bytes // BLOCK_BYTES
    zeros = Buffer(device, blocks * BLOCK_BYTES, stream)
    kernel = Kernel(read_zeros, None, device.gpu.kernel_arch, THREADS)
    with device.current(), ExitStack() as cleanup:

        def event() -> Any:
            made = check(cu.cuEventCreate(0))
            cleanup.callback(cu.cuEventDestroy, made)
            return made

        spans = [(event(), event()) for _ in range(repeats)]
        flush = PackedLaunch(device, kernel, blocks, {"zeros": Place(0)}, Workspace(()))
        flush.patch([zeros.address], (), stream)
        for _ in range(FILLS_PER_CALL * repeats):
            zeros.fill(0)
        for start, stop in spans:
            check(flush.enqueue())
            check(cu.cuEventRecord(start, stream))
            call()
            check(cu.cuEventRecord(stop, stream))
        device.synchronize(stream)
        return [check(cu.cuEventElapsedTime(start, stop)) / 1e3 for start, stop in spans]
