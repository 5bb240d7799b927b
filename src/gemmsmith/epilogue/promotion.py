"""Gives each step of an epilogue its type.

Kinds promote as in NumPy (bool, integer, float, complex), integers among themselves do too, and a
number takes the type of what it meets. Whatever becomes floating takes the working precision.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np

from gemmsmith import dtypes
from gemmsmith.dtypes import NARROW_FLOATS, DType, bool_, float32, int8, int32, int64
from gemmsmith.epilogue.operations import OPERATIONS
from gemmsmith.epilogue.program import Step
from gemmsmith.tracer import TraceError

BOOL, INTEGER, FLOAT, COMPLEX = range(4)
_RANKS = {"bool": BOOL, "int": INTEGER, "uint": INTEGER, "float": FLOAT, "complex": COMPLEX}
_KIND_NAMES = ("bool", "integer", "floating", "complex")


class Typed(NamedTuple):
    """The result of a step."""

    position: int
    dtype: DType


class Weak(NamedTuple):
    """One of the call's numbers, which has no type until it meets one."""

    position: int
    rank: int


Term = Typed | Weak


def rank(x: Term | DType) -> int:
    if isinstance(x, Weak):
        return x.rank
    return _RANKS[(x.dtype if isinstance(x, Typed) else x).kind]


def _common(x: DType, y: DType) -> DType:
    wider = dtypes.of(np.promote_types(x.numpy, y.numpy))
    # NumPy mixes uint64 and signed integers as float64, which would lose an exact sum.
    return int64 if x.is_integer and y.is_integer and wider.is_float else wider


@dataclass
class Writer:
    """Collects the steps of one epilogue."""

    working: DType
    """float32 or float64."""
    steps: list[Step] = field(default_factory=list)
    numbers: list[tuple[int, DType]] = field(default_factory=list)
    """For each run-time scalar, which of the call's numbers it is, and the type it must fit."""

    def add(self, step: Step) -> Typed:
        self.steps.append(step)
        return Typed(len(self.steps), step.dtype)

    def default(self, kind: int) -> DType:
        complex_ = dtypes.complex64 if self.working is float32 else dtypes.complex128
        return (bool_, int64, self.working, complex_)[kind]

    def input(self, dtype: DType) -> Typed:
        """The next array. Floats are brought to the working precision."""
        count = sum(step.operation == "input" for step in self.steps)
        loaded = self.add(Step("input", dtype, literal=count))
        return self.cast(loaded, self.default(rank(dtype))) if rank(dtype) >= FLOAT else loaded

    def cast(self, x: Term, dtype: DType, saturate: bool = False) -> Typed:
        if isinstance(x, Weak):
            meets = dtype if rank(dtype) >= x.rank else self.default(x.rank)
            meets = float32 if meets in NARROW_FLOATS else meets
            passed = meets if meets.itemsize >= 4 else int32
            self.numbers.append((x.position, meets))
            x = self.add(Step("scalar", passed, literal=len(self.numbers) - 1))
        if x.dtype is dtype:
            return x
        operation = "saturate" if saturate and dtype.is_integer else "cast"
        return self.add(Step(operation, dtype, (x.position,)))

    def unwrap(self, wrapped: Typed, estimate: Typed, dtype: DType) -> Typed:
        return self.add(Step("unwrap", dtype, (wrapped.position, estimate.position)))

    def astype(self, x: Term, dtype: DType) -> Typed:
        rounded = self.cast(x, dtype)
        return self.cast(rounded, self.working) if dtype in NARROW_FLOATS else rounded

    def promoted(self, terms: list[Term]) -> DType:
        highest = max(map(rank, terms))
        typed = [x.dtype for x in terms if isinstance(x, Typed)]
        leading = [dtype for dtype in typed if rank(dtype) == highest] or [self.default(highest)]
        return reduce(_common, leading + [dtype for dtype in typed if dtype.is_float])

    def apply(self, name: str, *terms: Term) -> Typed:
        """One of `OPERATIONS`, on operands that are converted as it needs."""
        operation = OPERATIONS[name]
        conditions = [self.cast(x, bool_) for x in terms[: operation.conditions]]
        rest = list(terms[operation.conditions :])
        dtype = self.promoted(rest) if rest else bool_
        kinds = [kind for kind in range(rank(dtype), 4) if "bifc"[kind] in operation.kinds]
        if not kinds:
            raise TraceError(
                f"`{name}` is not defined for {_KIND_NAMES[rank(dtype)]} values in an epilogue; "
                + ("use .real, .imag or abs()" if dtype.is_complex else "convert with .astype()")
            )
        if kinds[0] != rank(dtype):
            dtype = int8 if kinds[0] == INTEGER else self.default(kinds[0])
        elif operation.result == "bool" and dtype.is_integer and Weak in map(type, rest):
            # A number need not fit the integers that it is compared with.
            dtype = dtype if dtype.bits == 64 else int64
        operands = conditions + [self.cast(x, dtype) for x in rest]
        result = {"same": dtype, "real": dtype.real, "bool": bool_}[operation.result]
        return self.add(Step(name, result, tuple(x.position for x in operands)))

    def fixed_power(self, x: Term, exponent: float) -> Typed:
        """A power whose exponent is written in the function's source."""
        if isinstance(exponent, int) and exponent < 0 and rank(x) < FLOAT:
            raise TraceError("integers cannot be raised to negative integer powers; use a float")
        dtype = self.promoted([x, Weak(0, FLOAT if isinstance(exponent, float) else INTEGER)])
        return self.add(Step("fixed_power", dtype, (self.cast(x, dtype).position,), exponent))
