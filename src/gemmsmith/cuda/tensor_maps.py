"""A TMA descriptor as the arguments of cuTensorMapEncodeTiled."""

from __future__ import annotations

from dataclasses import dataclass

from gemmsmith.dtypes import DType, tf32
from gemmsmith.problem import Place


@dataclass(frozen=True)
class TensorMap:
    """A kernel's argument, to be encoded once the address is known. The innermost axis is first."""

    place: Place
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, for every axis but the innermost."""
    box: tuple[int, ...]
    swizzle: int
    """The width of the swizzle in bytes: 0, 32, 64 or 128."""


SIZE, ALIGNMENT = 128, 64
L2_PROMOTION_256B = 3

_UNSIGNED_BY_SIZE = {1: 0, 2: 1, 4: 2, 8: 4}
_TFLOAT32 = 11
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}


def data_type(tensor: TensorMap) -> int:
    """Its CUtensorMapDataType. TMA only moves bits, except that it rounds float32 to TF32."""
    return _TFLOAT32 if tensor.dtype is tf32 else _UNSIGNED_BY_SIZE[tensor.dtype.itemsize]


def swizzle_mode(tensor: TensorMap) -> int:
    """Its CUtensorMapSwizzle."""
    return _SWIZZLES[tensor.swizzle]
