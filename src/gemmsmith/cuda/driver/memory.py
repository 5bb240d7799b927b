"""Device memory that we own, for copies of host arrays, checks and benchmarks."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from gemmsmith.cuda.driver.calls import check, cu
from gemmsmith.cuda.driver.device import Device, open_device, outside_capture
from gemmsmith.problem import MAX_ALIGNMENT


class Buffer:
    """Bytes on a GPU. Everything that is done to them, their release too, is in one stream."""

    def __init__(self, device: Device, nbytes: int, stream: int = 0) -> None:
        self.device, self.nbytes, self.stream = device, nbytes, stream
        with device.current():
            self.address = device.allocate(nbytes, stream)
        weakref.finalize(self, _release, device, self.address, stream).atexit = False

    def fill(self, byte: int) -> None:
        with self.device.current():
            check(cu.cuMemsetD8Async(self.address, byte, self.nbytes, self.stream))

    def write(self, source: np.ndarray, start: int = 0) -> None:
        """Copy a contiguous host array in."""
        target = self._place(start, source.nbytes)
        with self.device.current():
            check(cu.cuMemcpyHtoDAsync(target, source.ctypes.data, source.nbytes, self.stream))

    def read(self, target: np.ndarray, start: int = 0) -> np.ndarray:
        """Fill a contiguous host array, once the stream's work has ended."""
        download(self.device, self._place(start, target.nbytes), target, self.stream)
        return target

    def _place(self, start: int, nbytes: int) -> int:
        if not 0 <= start <= self.nbytes - nbytes:
            raise IndexError(f"{nbytes} bytes from {start} are outside a buffer of {self.nbytes}")
        return self.address + start


def download(device: Device, address: int, target: np.ndarray, stream: int) -> None:
    """`Buffer.read`, for anyone's memory."""
    with device.current(), outside_capture():
        check(cu.cuMemcpyDtoHAsync(target.ctypes.data, address, target.nbytes, stream))
        device.synchronize(stream)


def _release(device: Device, address: int, stream: int) -> None:
    # After a fault every call fails, and the fault has been reported already.
    if not cu.cuCtxPushCurrent(device.context)[0]:
        with outside_capture():
            cu.cuMemFreeAsync(address, stream)
        cu.cuCtxPopCurrent()


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """The least that `matmul` takes as an array on a GPU, in the default stream.

    With it, checks and benchmarks need no array library that knows CUDA.
    """

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset

    @property
    def device(self) -> str:
        return self.buffer.device.name

    @staticmethod
    def empty(shape: Sequence[int], dtype: Any, device: str = "cuda") -> DeviceArray:
        size = np.dtype(dtype).itemsize
        strides = tuple(size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        buffer = Buffer(open_device(device), size * math.prod(shape))
        return DeviceArray(buffer, 0, tuple(shape), strides, np.dtype(dtype))

    @staticmethod
    def upload(array: np.ndarray, device: str = "cuda") -> DeviceArray:
        """A copy with the same strides and alignment."""
        low, high = byte_bounds(array)
        start = low % MAX_ALIGNMENT
        offset = start + array.ctypes.data - low
        span = np.empty(start + high - low, np.uint8)
        if array.size:
            np.ndarray(array.shape, array.dtype, span.data, offset, array.strides)[...] = array
        buffer = Buffer(open_device(device), span.nbytes)
        buffer.write(span)
        return DeviceArray(buffer, offset, array.shape, array.strides, array.dtype)

    def to_host(self) -> np.ndarray:
        span = self.buffer.read(np.empty(self.buffer.nbytes, np.uint8))
        return np.ndarray(self.shape, self.dtype, span.data, self.offset, self.strides)
