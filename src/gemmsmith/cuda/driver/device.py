"""One GPU: its limits, its primary context, its loaded kernels and its memory pool."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from gemmsmith.cuda.driver.calls import CudaError, check, cu, initialise
from gemmsmith.cuda.gpus import KIB, OLDEST_ARCH, Gpu
from gemmsmith.cuda.ptx import Program
from gemmsmith.forks import cached_property
from gemmsmith.gpu.launch import Kernel

SHARED_WITHOUT_OPT_IN = 48 * KIB
LEGACY_STREAM = (0, 1)
POOL_SHARE = 32
"""The pool keeps up to this fraction of the GPU's memory for later calls, and returns the rest."""

Verdict = Literal["passed", "failed", "unchecked"]

_devices: dict[int, Device] = {}
_opening = threading.Lock()


def device_count() -> int:
    initialise()
    return check(cu.cuDeviceGetCount())


def open_device(name: str = "cuda") -> Device:
    """The GPU that "cuda:N" names. Plain "cuda" is this thread's current one, or the first."""
    count = device_count()
    if number := name.partition(":")[2]:
        ordinal = int(number)
    else:
        status, current = cu.cuCtxGetDevice()
        ordinal = 0 if status else int(current)
    if ordinal >= count:
        known = ", ".join(f"cuda:{i}" for i in range(count)) or "none"
        raise CudaError(f"there is no GPU cuda:{ordinal}; the visible ones are: {known}")
    with _opening:
        if ordinal not in _devices:
            _devices[ordinal] = Device(ordinal)
        return _devices[ordinal]


class Device:
    """Methods that call the driver expect to be inside `with device.current():`."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.handle = check(cu.cuDeviceGet(ordinal))
        self.gpu = _describe(self.handle)
        if self.gpu.arch < OLDEST_ARCH:
            raise CudaError(
                f"cuda:{ordinal} ({self.gpu.name}, sm_{self.gpu.arch}) is too old: the kernels "
                f"need sm_{OLDEST_ARCH} (Turing) or later; use another GPU, or device='cpu'"
            )
        self.memory_bytes: int = check(cu.cuDeviceTotalMem(self.handle))
        self.context = check(cu.cuDevicePrimaryCtxRetain(self.handle))
        self.verdicts: dict[Kernel, Verdict] = {}
        """Those of first-use checks. A kernel that is not here is unchecked."""
        self.workspaces: dict[int, Any] = {}
        """What is kept for each stream."""
        self._functions: dict[str, Any] = {}

    @property
    def name(self) -> str:
        return f"cuda:{self.ordinal}"

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the primary context current, and then restore the caller's."""
        check(cu.cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def load(self, program: Program) -> Any:
        """Its CUfunction. The driver assembles the PTX, and keeps a disk cache of that.

        Nothing is ever unloaded, since a captured graph may still refer to it.
        """
        if program.text not in self._functions:
            with outside_capture():
                module = _load(program.text, program.entry)
                function = check(cu.cuModuleGetFunction(module, program.entry.encode()))
                if program.shared_bytes > SHARED_WITHOUT_OPT_IN:
                    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    check(cu.cuFuncSetAttribute(function, limit, program.shared_bytes))
            self._functions[program.text] = function
        return self._functions[program.text]

    @cached_property
    def private_stream(self) -> int:
        """A stream that neither waits for the caller's work nor holds it up."""
        return int(check(cu.cuStreamCreate(int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))))

    def allocate(self, nbytes: int, stream: int) -> int:
        """Memory, aligned to 256 bytes, for work that is later in `stream`. Nothing waits."""
        allocated = cu.cuMemAllocFromPoolAsync(max(nbytes, 1), self._pool, stream)
        return int(check(allocated, f"{nbytes:,} bytes were wanted on {self.name}"))

    def free(self, address: int, stream: int) -> None:
        """Give memory back, once the work already in `stream` has ended."""
        check(cu.cuMemFreeAsync(address, stream))

    def synchronize(self, stream: int) -> None:
        check(cu.cuStreamSynchronize(stream))

    @cached_property
    def _pool(self) -> Any:
        # The default pool is the application's, and hands everything back at each synchronisation.
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.ordinal
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        kept = cu.cuuint64_t(self.memory_bytes // POOL_SHARE)
        with outside_capture():
            pool = check(cu.cuMemPoolCreate(properties))
            check(cu.cuMemPoolSetAttribute(pool, threshold, kept))
        return pool


@contextmanager
def outside_capture() -> Iterator[None]:
    """Allow calls that have nothing to do with a graph which may be being captured."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = check(cu.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(previous)


def is_capturing(stream: int) -> bool:
    """The legacy default stream never is, and is not asked."""
    return stream not in LEGACY_STREAM and bool(check(cu.cuStreamIsCapturing(stream)))


def _load(ptx: str, entry: str) -> Any:
    status, module = cu.cuModuleLoadData(ptx.encode() + b"\0")
    if status:
        check((status,), f"loading {entry}: {_assembler_log(ptx)}")
    return module


def _assembler_log(ptx: str) -> str:
    log = bytearray(4 * KIB)
    options = [
        cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER,
        cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
    ]
    cu.cuModuleLoadDataEx(ptx.encode() + b"\0", len(options), options, [log, len(log)])
    return log.partition(b"\0")[0].decode(errors="replace")


def _describe(handle: Any) -> Gpu:
    def attribute(name: str) -> int:
        which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return check(cu.cuDeviceGetAttribute(which, handle))

    # Clock rates are in kHz, and memory moves data on both edges of its clock.
    bandwidth = 2e3 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
    return Gpu(
        name=check(cu.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode(),
        arch=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        sms=attribute("MULTIPROCESSOR_COUNT"),
        shared_per_block=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        shared_per_sm=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        threads_per_sm=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        bandwidth=bandwidth or 200e9,  # a GPU that shares the CPU's memory may report none
        clock=1e3 * attribute("CLOCK_RATE"),
    )
