"""An integer of more than 64 bits, from its low 64 and a float64 that is near it."""

from __future__ import annotations

from gemmsmith.dtypes import DType, float64, int64, uint64
from gemmsmith.tracer import Value, constant, rint, select

GREATEST_ERROR = 2**58
"""Of an estimate. With the roundings here, it stays far from half a turn of 2^64."""
GREATEST_WEIGHT = GREATEST_ERROR << 52
"""What a sum's magnitudes, times its number of roundings, may add up to for that error."""


def unwrap(wrapped: Value, estimate: Value, dtype: DType) -> Value:
    """The integer nearest `estimate` that has `wrapped`'s low bits, rounded or saturated."""
    low = wrapped.to(int64)
    turns = rint((estimate - low.to(float64)) * 2.0**-64)
    if dtype.is_float:
        # The last 8 bits only break ties. Without them both parts are exact, so it rounds once.
        upper = turns * 2.0**64 + (low >> 60 << 60).to(float64)
        lower = (low | (low & 255) + 255) & 2**60 - 256
        beyond = (upper + lower.to(float64)).to(dtype)
    else:
        least, greatest = dtype.bounds
        beyond = select(turns > 0, constant(greatest, dtype), least)
        if dtype is uint64:
            beyond = select((turns == 1) & (low < 0), low.to(uint64), beyond)
    return select(turns == 0, low.to(dtype, saturate=True), beyond)
