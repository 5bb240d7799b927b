"""A TMA descriptor as the arguments of cuTensorMapEncodeTiled."""

from __future__ import annotations

from dataclasses import dataclass

from gemmsmith.dtypes import DType, tf32
from gemmsmith.problem import Place

SIZE = 128
L2_PROMOTION_256B = 3
_UNSIGNED_BY_SIZE = {1: 0, 2: 1, 4: 2, 8: 4}
_TFLOAT32 = 11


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

    @property
    def data_type(self) -> int:
        """Its CUtensorMapDataType. TMA only moves bits, except that it rounds float32 to TF32."""
        return _TFLOAT32 if self.dtype is tf32 else _UNSIGNED_BY_SIZE[self.dtype.itemsize]

    @property
    def swizzle_mode(self) -> int:
        """Its CUtensorMapSwizzle."""
        return (0, 32, 64, 128).index(self.swizzle)
