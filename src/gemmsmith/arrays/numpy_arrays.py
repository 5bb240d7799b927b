"""NumPy arrays."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np

from gemmsmith import dtypes, precision
from gemmsmith.arrays.view import Library, View
from gemmsmith.dtypes import DType

# `array.ctypes.data` takes longer than a small product. NumPy's ABI puts the data pointer straight
# after the object's header, so index memory as words, from there, by the object's own address.
_MEMORY = (ctypes.c_char * (sys.maxsize - 7)).from_address(object.__basicsize__)
_WORDS = memoryview(_MEMORY).cast("B").cast("Q")


def probe(array: np.ndarray[Any, Any]) -> tuple[object, int]:
    address, dtype = _WORDS[id(array) >> 3], array.dtype
    return (array.shape, array.strides, dtype, type(dtype), address & 15), address


@lru_cache(maxsize=256)
def element_type(dtype: np.dtype[Any]) -> DType:
    """`dtypes.of`, remembered: NumPy takes microseconds to name a type."""
    return dtypes.of(dtype)


class NumPy(Library):
    name = "NumPy"

    def view(self, array: np.ndarray[Any, Any]) -> View:
        return View(
            self.address(array),
            array.shape,
            array.strides,
            element_type(array.dtype),
            swapped=not array.dtype.isnative,
        )

    def allocator(self, result: View, like: Any) -> Callable[[], Any]:
        dtype = result.dtype.numpy
        if isinstance(like, np.ndarray) and like.dtype == dtype:
            dtype = np.dtype(like.dtype.type)  # long long stays long long
        if 0 in result.shape:
            return partial(np.empty, result.shape, dtype)
        return lambda: np.ndarray(result.shape, dtype, strides=result.strides)

    def address(self, array: Any) -> int:
        return _WORDS[id(array) >> 3]

    def copy(self, array: np.ndarray[Any, Any]) -> Any:
        distinct = tuple(slice(None) if stride else slice(1) for stride in array.strides)
        return np.broadcast_to(array[(*distinct, ...)].copy(order="K"), array.shape)

    def lender(self, array: np.ndarray[Any, Any]) -> object | None:
        while isinstance(base := array.base, np.ndarray):
            array = base
        return None if array.flags.owndata else array

    def promote(self, left: DType, right: DType) -> DType:
        common = precision.promote(left, right)
        if common is dtypes.bfloat16 and not any(x.is_float and x.bits == 8 for x in (left, right)):
            return dtypes.float32  # numpy.matmul has no bfloat16 loop
        return common

    def finisher(self, result: View, like: Any) -> Callable[[Any], Any] | None:
        return None if result.shape else itemgetter(())

    def claim(self, out: np.ndarray[Any, Any]) -> None:
        if not out.flags.writeable:
            raise ValueError("output array is read-only: pass a writable out, or none")


NUMPY = NumPy()
