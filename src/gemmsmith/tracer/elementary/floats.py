"""Exact operations on the bits of floats, from which the elementary functions are built."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from gemmsmith.dtypes import SIGNED, DType, float32
from gemmsmith.tracer.arithmetic import fma, select, sqrt, trunc
from gemmsmith.tracer.builder import builder
from gemmsmith.tracer.functions import native
from gemmsmith.tracer.ir import Type
from gemmsmith.tracer.values import Operand, Value, constant, unify, vector


def info(x: Value) -> np.finfo[np.floating]:
    return np.finfo(x.dtype.numpy)


def bits(x: Value) -> Value:
    return x.view(SIGNED[x.dtype.itemsize])


def signbit(x: Value) -> Value:
    return bits(x) < 0


def copysign(x: Operand, sign: Value) -> Value:
    x, sign = unify(x, sign)
    return (bits(abs(x)) | bits(sign) & 1 << x.dtype.bits - 1).view(x.dtype)


def has_shortcut(name: str, x: Value) -> bool:
    return x.dtype is float32 and name in builder().dialect.shortcuts


def shortcut(name: str, *operands: Operand) -> Value:
    """One of the instructions that a GPU has for each lane of float32.

    "min" and "max" keep NaN. "reciprocal" is within 1 ulp, and "exp2" and "normal_exp2" within 2.
    Only "exp2" gives subnormal results.
    """
    template, lanes = builder().dialect.shortcuts[name], zip(*unify(*operands), strict=True)
    return vector([native(template, *lane, result=Type(float32), pure=True) for lane in lanes])


# Unlike `minimum` and `maximum`, these are one instruction on x86. A NaN in x passes through.
def at_most(x: Value, limit: float) -> Value:
    return shortcut("min", x, limit) if has_shortcut("min", x) else select(x > limit, limit, x)


def at_least(x: Value, limit: float) -> Value:
    return shortcut("max", x, limit) if has_shortcut("max", x) else select(x < limit, limit, x)


def quotient(x: Value, y: Value) -> Value:
    """`x / y`, for a `y` far from both ends of the range. A GPU's true division is a call."""
    return x * shortcut("reciprocal", y) if has_shortcut("reciprocal", y) else x / y


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = builder().dialect.abreast(fma(total, x, coefficient))
    return total


def nearest_whole(x: Value, factor: float, offset: float = 0) -> tuple[Value, Value]:
    """The whole number nearest to `x * factor + offset`, as a float and as an integer.

    Adding a float whose last place is 1 makes the adder round, and leaves the integer in its bits.
    """
    anchor = constant(1.5 * 2.0 ** info(x).nmant, x.dtype)
    anchored = fma(x, factor, offset) + anchor if offset else fma(x, factor, anchor)
    anchor_bits = int(np.array(1.5 * 2.0 ** info(x).nmant, x.dtype.numpy).view(bits(x).dtype.numpy))
    return anchored - anchor, bits(anchored) - anchor_bits


def power_of_two(n: Value, dtype: DType) -> Value:
    """2ⁿ, which must be a normal number."""
    limits = np.finfo(dtype.numpy)
    return (n + (limits.maxexp - 1) << limits.nmant).view(dtype)


def scale(x: Value, n: Value) -> Value:
    """`x * 2ⁿ` in two steps, so that it may overflow, or underflow gradually."""
    half = n >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(n - half, x.dtype)


def pieces(number: Fraction, widths: Sequence[int]) -> list[float]:
    """Floats of so many bits each, which add up to nearly `number`. Short ones multiply exactly."""
    result = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        piece = round(number / unit) * unit
        result.append(float(piece))
        number -= piece
    return result


def halves(x: Value) -> tuple[Value, Value]:
    """The leading half of the digits of `x`, rounded, and the rest."""
    dropped = info(x).nmant // 2 + 1
    high = (bits(x) + (1 << dropped - 1) & -(1 << dropped)).view(x.dtype)
    return high, x - high


def exact_sum(x: Value, y: Value) -> tuple[Value, Value]:
    """`x + y` and its rounding error. `x` must be zero or have the greater exponent."""
    total = x + y
    return total, y - (total - x)


def exact_product(x: Value, y: Value) -> tuple[Value, Value]:
    """`x * y` and its rounding error, even where the hardware does not fuse `fma`."""
    (a, b), (c, d) = halves(x), halves(y)
    product = x * y
    return product, fma(b, d, fma(b, c, fma(a, d, fma(a, c, -product))))


def hypot(x: Value, y: Value) -> Value:
    x, y = abs(x), abs(y)
    larger, smaller = select(x < y, y, x), select(x < y, x, y)
    ratio = select(smaller == 0, 0, smaller / larger)
    return select((x == math.inf) | (y == math.inf), math.inf, larger * sqrt(fma(ratio, ratio, 1)))


def fmod(x: Value, y: Value) -> Value:
    """The remainder with the sign of `x`, or NaN if the quotient is too great to find it."""
    # A product a little over `x` must not overflow.
    shrink = select(abs(x) > 2.0 ** (info(x).maxexp - 2), constant(0.25, x.dtype), 1)
    rest, divisor = abs(x) * shrink, abs(y) * shrink
    # The remainder of a rounded division is exact, so each round removes a mantissa's worth.
    for _ in range(3):
        product, error = exact_product(trunc(rest / divisor), divisor)
        rest = rest - product - error
    rest = select(abs(rest) < divisor, select(rest < 0, rest + divisor, rest), math.nan)
    return select(abs(x) < abs(y), x, copysign(select(shrink < 1, 4 * rest, rest), x))
