"""Every operation that an epilogue may use, with NumPy's name and meaning."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from gemmsmith import tracer
from gemmsmith.dtypes import UNSIGNED
from gemmsmith.epilogue import complexes
from gemmsmith.tracer import Complex, Value, Variable, constant, loop, select
from gemmsmith.tracer.elementary import activations, exponential, floats, logarithm, trigonometric


class Operation(NamedTuple):
    real: Callable[..., Value]
    kinds: str = "f"
    """Of bool, integer, float and complex, those that it takes. Lower kinds are promoted."""
    complex: Callable[..., Value] | None = None
    """What to trace for complex operands, if not the same."""
    result: Literal["same", "real", "bool"] = "same"
    conditions: int = 0
    """How many leading operands are only tested for truth."""

    def trace(self, *operands: Value) -> Value:
        is_complex = operands[-1].dtype.is_complex
        return (self.complex if is_complex and self.complex else self.real)(*operands)


def _divmod(x: Value, y: Value) -> tuple[Value, Value]:
    """The quotient rounded down, and the remainder with the divisor's sign."""
    if x.dtype.is_float:
        rest = floats.fmod(x, y)
        quotient = tracer.rint((x - rest) / y)
        by_zero = x / y
    else:
        unsigned = UNSIGNED[x.dtype.itemsize]
        by_zero = constant(0, x.dtype)
        size = (abs(x).to(unsigned) // abs(select(y == 0, 1, y)).to(unsigned)).to(x.dtype)
        quotient = select((x < 0) ^ (y < 0), -size, size)
        rest = select(y == 0, 0, x - quotient * y)
    overshot = (rest != 0) & ((rest < 0) ^ (y < 0))
    quotient = select(y == 0, by_zero, select(overshot, quotient - 1, quotient))
    return quotient, select(overshot, rest + y, rest)


def _power(x: Value, y: Value) -> Value:
    if x.dtype.is_float:
        return logarithm.power(x, y)
    lanes = max(x.lanes, y.lanes)
    result, square = Variable(constant(1, x.dtype, lanes)), Variable(x.splat(lanes))
    with loop(x.dtype.bits) as bit:
        result.value *= select(y >> bit.to(y.dtype) & 1 == 1, square.value, 1)
        square.value *= square.value
    return select((y < 0) & (abs(x) != 1), 0, result.value)


def is_fixed_exponent(exponent: Any) -> bool:
    """Whether `fixed_power` has a short way to this power."""
    return type(exponent) in (int, float) and (exponent in range(-4, 9) or exponent == 0.5)


def fixed_power(x: Value, exponent: float) -> Value:
    if exponent == 0.5:
        return OPERATIONS["sqrt"].trace(x)
    if exponent < 0:
        return fixed_power(OPERATIONS["reciprocal"].trace(x), -exponent)
    if exponent < 2:
        return x if exponent else constant(1, x.dtype)
    even = fixed_power(x * x, exponent // 2)
    return even * x if exponent % 2 else even


def _shift(x: Value, count: Value, shift: Callable[[Value, Value], Value]) -> Value:
    """Hardware takes the count modulo the width, where NumPy shifts everything out."""
    last = x.dtype.bits - 1
    emptied = x >> last if shift is operator.rshift and x.dtype.kind == "int" else 0
    return select(count.to(UNSIGNED[x.dtype.itemsize]) > last, emptied, shift(x, count & last))


def _sign(x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, x))


def _relu(x: Value) -> Value:
    return select(x < 0, 0, x) if x.dtype.kind in ("int", "float") else x


def _ignoring_nan(choose: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, y: select(x != x, y, select(y != y, x, choose(x, y)))


def _logaddexp(x: Value, y: Value) -> Value:
    gap = select(x == y, 0, abs(x - y))
    return tracer.maximum(x, y) + logarithm.log1p(exponential.exp(-gap))


def _rounding(function: Callable[[Value], Value]) -> Operation:
    return Operation(lambda x: function(x) if x.dtype.is_float else x, "bif")


def _test(holds: Callable[[Value], Value], combine: Callable[[Value, Value], Value]) -> Operation:
    return Operation(holds, "fc", lambda z: combine(holds(z.real), holds(z.imag)), "bool")


def _same(x: Value) -> Value:
    return x


def _for_reals(module: Any, *names: str) -> dict[str, Operation]:
    return {name: Operation(getattr(module, name)) for name in names}


OPERATIONS = {
    **_for_reals(activations, "erf", "erfc", "sigmoid", "softplus", "gelu", "gelu_tanh", "silu"),
    **_for_reals(exponential, "exp2", "expm1", "sinh", "cosh", "tanh"),
    **_for_reals(logarithm, "log2", "log10", "log1p", "arcsinh", "arccosh", "arctanh"),
    **_for_reals(trigonometric, "tan", "arcsin", "arccos", "arctan", "arctan2"),
    **_for_reals(floats, "hypot", "copysign", "fmod"),
    "add": Operation(operator.add, "bifc"),
    "subtract": Operation(operator.sub, "ifc"),
    "multiply": Operation(operator.mul, "bifc"),
    "multiply_add": Operation(tracer.fma, "bifc"),
    "divide": Operation(operator.truediv, "fc", complexes.divide),
    "floor_divide": Operation(lambda x, y: _divmod(x, y)[0], "if"),
    "remainder": Operation(lambda x, y: _divmod(x, y)[1], "if"),
    "power": Operation(_power, "ifc", complexes.power),
    "negative": Operation(operator.neg, "ifc"),
    "positive": Operation(_same, "bifc"),
    "square": Operation(lambda x: x * x, "ifc"),
    "reciprocal": Operation(lambda x: 1 / x, "fc", complexes.reciprocal),
    "sqrt": Operation(tracer.sqrt, "fc", complexes.sqrt),
    "rsqrt": Operation(lambda x: 1 / tracer.sqrt(x)),
    "exp": Operation(exponential.exp, "fc", complexes.exp),
    "log": Operation(logarithm.log, "fc", complexes.log),
    "logaddexp": Operation(_logaddexp),
    "sin": Operation(trigonometric.sin, "fc", complexes.sin),
    "cos": Operation(trigonometric.cos, "fc", complexes.cos),
    "abs": Operation(abs, "bifc", complexes.absolute, "real"),
    "sign": Operation(_sign, "ifc", complexes.sign),
    "real": Operation(_same, "bifc", lambda z: z.real, "real"),
    "imag": Operation(lambda x: constant(0, x.dtype), "bifc", lambda z: z.imag, "real"),
    "conj": Operation(_same, "bifc", Complex.conj),
    "floor": _rounding(tracer.floor),
    "ceil": _rounding(tracer.ceil),
    "trunc": _rounding(tracer.trunc),
    "round": _rounding(tracer.rint),
    "rint": Operation(tracer.rint),
    "maximum": Operation(tracer.maximum, "bif"),
    "minimum": Operation(tracer.minimum, "bif"),
    "fmax": Operation(_ignoring_nan(tracer.maximum), "if"),
    "fmin": Operation(_ignoring_nan(tracer.minimum), "if"),
    "relu": Operation(_relu, "bif"),
    "where": Operation(select, "bifc", conditions=1),
    "equal": Operation(operator.eq, "ifc", result="bool"),
    "not_equal": Operation(operator.ne, "ifc", result="bool"),
    "less": Operation(operator.lt, "if", result="bool"),
    "less_equal": Operation(operator.le, "if", result="bool"),
    "greater": Operation(operator.gt, "if", result="bool"),
    "greater_equal": Operation(operator.ge, "if", result="bool"),
    "isnan": _test(lambda x: x != x, operator.or_),
    "isinf": _test(lambda x: abs(x) == math.inf, operator.or_),
    "isfinite": _test(lambda x: abs(x) < math.inf, operator.and_),
    "signbit": Operation(floats.signbit, result="bool"),
    "logical_and": Operation(operator.and_, "b", conditions=2),
    "logical_or": Operation(operator.or_, "b", conditions=2),
    "logical_xor": Operation(operator.xor, "b", conditions=2),
    "logical_not": Operation(operator.invert, "b", conditions=1),
    "bitwise_and": Operation(operator.and_, "bi"),
    "bitwise_or": Operation(operator.or_, "bi"),
    "bitwise_xor": Operation(operator.xor, "bi"),
    "invert": Operation(operator.invert, "bi"),
    "left_shift": Operation(lambda x, count: _shift(x, count, operator.lshift), "i"),
    "right_shift": Operation(lambda x, count: _shift(x, count, operator.rshift), "i"),
}

ALIASES = {"absolute": "abs", "fabs": "abs", "conjugate": "conj", "expit": "sigmoid"}
"""The names of NumPy's and SciPy's ufuncs, where they are not ours."""
