"""Checking a result, element by element, against NumPy's in a wider type."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gemmsmith import dtypes
from gemmsmith.bench.cases import Case
from gemmsmith.bench.operands import Operands

# A result with more elements is checked on a grid, fine enough to cross every tile of a kernel.
SAMPLED_SIDE = 384
SAMPLED_ELEMENTS = 2**19
WIDENED_ELEMENTS = 2**24  # Of one matrix, however deep K is.
ROUNDING_MODES, ROUNDING_ERROR = ("tf32", "flex32"), 2.0**-10  # Both keep 10 bits of mantissa.
TF32X3_ERROR, INT8_ERROR = 2.0**-20, 2.0**-8
LONGEST_CHAIN = 2**16  # Longer sums are taken in blocks, and must lose no more.
FLOAT8_SUM_ERROR = 2.0**-10  # Tensor cores keep 13 bits of a sum of float8 products.


class Reference:
    """The right values of a case's result, and how far each may be missed.

    That follows from what the case asks for, and from nothing that a plan says.
    """

    def __init__(self, case: Case, operands: Operands, on_cpu: bool = False) -> None:
        self.case = case
        small = case.m * case.n <= SAMPLED_ELEMENTS // 2
        lines = min(SAMPLED_ELEMENTS if small else SAMPLED_SIDE, WIDENED_ELEMENTS // case.k)
        self.rows, self.columns = _spread(case.m, lines), _spread(case.n, lines)
        self.batches = _spread(case.batch, SAMPLED_ELEMENTS // (self.rows.size * self.columns.size))
        a = _batched(operands.a)[self.batches[:, None], self.rows]
        b = _batched(operands.b).swapaxes(1, 2)[self.batches[:, None], self.columns].swapaxes(1, 2)
        if case.dtype is dtypes.bool_ or case.dtype.is_integer:
            self.values, self.tolerance = _exact(a, b).astype(case.result.numpy), None
            return
        wide = np.complex128 if case.dtype.is_complex else np.float64
        a, b = a.astype(wide), b.astype(wide)
        total = a @ b
        if operands.bias is not None:
            total += operands.bias[self.columns].astype(wide)
        self.values = _activate(total, case.activation)
        # By Cauchy and Schwarz, this bounds the sum of the products' magnitudes.
        scale = np.linalg.norm(a, axis=2, keepdims=True) * np.linalg.norm(b, axis=1, keepdims=True)
        stored = ml_dtypes.finfo(case.result.numpy)
        self.tolerance = _relative_error(case, on_cpu) * scale + float(stored.tiny)
        if case.precision in ROUNDING_MODES and case.dtype is dtypes.float32:
            self.tolerance += _rounding_error(a, b)
        self.tolerance += (4 if case.epilogue else 1) * float(stored.eps) * np.abs(total)
        # A peer may round its partial sums, or its sum before the bias, to the result's type.
        self.leeway = 8 * float(stored.eps) * scale / math.sqrt(case.k)
        if case.precision in ROUNDING_MODES:  # It may also cut what we round, and in other types.
            self.leeway += 2 * ROUNDING_ERROR * scale

    def mismatch(self, result: NDArray[Any], is_peer: bool = False) -> str | None:
        """The first wrong element of `result` in words, or None if it is right."""
        case = self.case
        if _batched(result).shape != (case.batch, case.m, case.n):
            return f"the result has the shape {result.shape}"
        found = _batched(result)[np.ix_(self.batches, self.rows, self.columns)]
        if self.tolerance is None:
            wrong = found != self.values
        else:
            error = np.abs(found.astype(self.values.dtype) - self.values)
            wrong = ~(error <= self.tolerance + is_peer * self.leeway)
        if not wrong.any():
            return None
        batch, row, column = first = tuple(np.argwhere(wrong)[0])
        index = [int(self.batches[batch]), int(self.rows[row]), int(self.columns[column])]
        return (
            f"{wrong.sum()} of {wrong.size} elements checked are wrong; "
            f"{index[-result.ndim :]} is {found[first]}, not {self.values[first]}"
        )


def _batched(array: NDArray[Any]) -> NDArray[Any]:
    return array if array.ndim == 3 else array[None]


def _spread(length: int, count: int) -> NDArray[np.intp]:
    """About `count` indices: both ends, and one at random from each of `count` equal parts."""
    if length <= max(count, 2):
        return np.arange(length)
    places = (np.arange(count) + np.random.default_rng(length).random(count)) * length / count
    return np.unique([0, *places.astype(np.intp), length - 1])


def _exact(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """An integer product modulo 2^64, through BLAS where float64 holds every sum."""
    if 16 * a.itemsize + a.shape[-1].bit_length() <= 53:
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64)
    return a.astype(np.uint64) @ b.astype(np.uint64, order="K")


def _relative_error(case: Case, on_cpu: bool) -> float:
    """What a sum of random products may lose. Its roundings add up as a random walk does."""
    roundoff = 2.0**-53 if case.dtype.real is dtypes.float64 else 2.0**-24
    product = FLOAT8_SUM_ERROR if case.dtype.itemsize == 1 and not on_cpu else 0.0
    if case.precision == "tf32x3" and case.dtype is dtypes.float32:
        product += TF32X3_ERROR
    if case.precision == "int8" and case.weights:
        product += INT8_ERROR
    if case.weights:  # The reference's decoded weights were rounded to the operands' type.
        product += float(ml_dtypes.finfo(case.dtype.numpy).eps) * 8 / math.sqrt(case.k)
    return product + (8 + 2 * math.sqrt(min(case.k, LONGEST_CHAIN))) * roundoff


def _rounding_error(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Ten deviations of the random walk that rounded operands make, and room for a bias.

    The worst case is so much larger that bfloat16 would pass for TF32.
    """
    squares = (np.maximum(np.abs(x), 2.0**-14) ** 2 for x in (a, b))  # float16's least normal
    return ROUNDING_ERROR * (3 * np.sqrt(np.matmul(*squares)) + 2 * np.abs(a @ b))


def _activate(total: NDArray[Any], name: str | None) -> NDArray[Any]:
    if name == "gelu":
        return total * (1 + np.vectorize(math.erf)(total / math.sqrt(2))) / 2
    return np.maximum(total, 0) if name == "relu" else total
