"""The types in which a GPU's ordinary cores multiply and add."""

from __future__ import annotations

from gemmsmith.dtypes import DType, int32
from gemmsmith.precision import Levels, Precision
from gemmsmith.problem import Unsupported
from gemmsmith.tracer import Value


def working_type(precision: Precision) -> DType:
    """The type to sum in. Booleans are counted, and narrow integers wrap the same at the end."""
    accumulator = precision.acc.register
    if accumulator.itemsize >= 4:
        return accumulator
    if accumulator.is_float:
        raise Unsupported(f"it does not accumulate in {accumulator}")
    return int32


def as_factor(x: Value, levels: Levels, accumulator: DType) -> Value:
    """An operand's element, rounded as its levels say, in the type that it is multiplied in."""
    return x.to(levels.stage).to(levels.register).to(accumulator)
