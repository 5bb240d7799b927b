"""Operations on traced values that have no Python operator."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from gemmsmith.dtypes import bool_, float32, float64
from gemmsmith.tracer import folding
from gemmsmith.tracer.builder import TraceError, builder
from gemmsmith.tracer.values import Complex, Operand, Value, binary, constant, unary, unify


def select(condition: Value | bool, if_true: Operand, if_false: Operand) -> Value:
    """Lane by lane, one value or the other. Both are computed."""
    x, y = unify(if_true, if_false)
    if not isinstance(condition, Value):
        return x if condition else y
    if condition.dtype is not bool_:
        raise TraceError(f"a condition must be bool, not {condition.dtype}; compare it with 0")
    if isinstance(x, Complex) and isinstance(y, Complex):
        return Complex(select(condition, x.real, y.real), select(condition, x.imag, y.imag))
    lanes = max(condition.lanes, x.lanes)
    condition, x, y = condition.splat(lanes), x.splat(lanes), y.splat(lanes)
    if (settled := folding.known(condition.op)) is not None:
        return x if settled else y
    return Value(builder().pure("select", x.op.type, condition.op, x.op, y.op))


def fma(x: Operand, y: Operand, z: Operand) -> Value:
    """`x * y + z`: fused for floats, four real ones for complex, and OR of AND for bool."""
    x, y, z = unify(x, y, z)
    if isinstance(x, Complex) and isinstance(y, Complex) and isinstance(z, Complex):
        return Complex(
            fma(-x.imag, y.imag, fma(x.real, y.real, z.real)),
            fma(x.imag, y.real, fma(x.real, y.imag, z.imag)),
        )
    if x.dtype in (float32, float64):
        return Value(builder().pure("fma", x.op.type, x.op, y.op, z.op))
    if x.dtype.is_float:
        return fma(x.to(float32), y.to(float32), z.to(float32)).to(x.dtype)
    return x * y + z


def minimum(x: Operand, y: Operand) -> Value:
    return binary("min", x, y)


def maximum(x: Operand, y: Operand) -> Value:
    return binary("max", x, y)


def sqrt(x: Value) -> Value:
    return unary("sqrt", x)


floor, ceil, trunc = (partial(unary, opcode) for opcode in ("floor", "ceil", "trunc"))
rint = partial(unary, "rint")
"""The nearest whole number, and the even one at a tie."""


def ceil_div(x: Any, y: Any) -> Any:
    """How many parts of size `y` cover `x`, for traced and Python integers alike."""
    return (x + (y - 1)) // y


def round_up(x: Any, step: Any) -> Any:
    return ceil_div(x, step) * step


def iota(lanes: int, like: Value) -> Value:
    """0, 1, 2, ... in the type of `like`."""
    return constant(range(lanes), like.dtype)


def fold_lanes(x: Value, combine: Callable[[Value, Value], Value] = operator.add) -> Value:
    """Reduce a vector to a scalar by halves, so that the order of the sum is fixed."""
    if x.lanes == 1:
        return x
    if x.lanes % 2:
        return combine(fold_lanes(x[:-1], combine), x[-1])
    half = x.lanes // 2
    return fold_lanes(combine(x[:half], x[half:]), combine)
