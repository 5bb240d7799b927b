"""The one order in which ordinary multiply-adds form a reproducible sum."""

from __future__ import annotations

from collections.abc import Callable

from gemmsmith.dtypes import DType
from gemmsmith.tracer import Value, Variable, constant, fma, loop, minimum, select

SUM_BLOCK = 256
"""One long chain would stop growing once a product fell below half of the total's last place."""


def ordered_sum(
    factors: Callable[[Value], tuple[Value, Value]],
    k: Value,
    dtype: DType,
    step: int = 1,
    *,
    keeps_negative_zero: bool,
) -> Value:
    """The sum of `k` products. `factors(depth)` gives `step` of each side, and `step` divides `k`.

    Each `SUM_BLOCK` of products is a chain of `fma` from zero, in the order of K, and the blocks'
    sums are added up in order too. Any kernel that serves `reproducible=True` on ordinary cores
    has these bits. A CPU starts from the first block's sum, and a GPU adds that to zero.
    """
    total = Variable(constant(0, dtype), "total")
    with loop(0, k, SUM_BLOCK, name="sum_blocks") as start:
        partial = Variable(constant(0, dtype), "partial")
        with loop(start, minimum(start + SUM_BLOCK, k), step, name="depth") as depth:
            for x, y in zip(*factors(depth), strict=True):
                partial.value = fma(x, y, partial.value)
        added = total.value + partial.value
        total.value = select(start == 0, partial.value, added) if keeps_negative_zero else added
    return total.value
