"""Floating-point arithmetic. The approximate instructions give the correctly rounded value."""

from collections.abc import Callable

import numpy as np

from ..floats import FORMATS, ROUND, fma32, fma64, sum_to_odd
from ..instruction import Array, Formula, Opcode, typed
from ..parser import BITS
from .integer import COMPARISONS, with_predicate
from .table import FLOAT_FORMULAS, INTEGER_FORMULAS, defines

TYPES = ("f16", "f16x2", "bf16", "bf16x2", "f32", "f64")


def _type(op: Opcode, *, bf16_since: int = 80) -> str:
    type_ = op.need(*TYPES)
    if type_.startswith("bf16"):
        op.since(bf16_since)
    return type_


def saturated(x: Array) -> Array:
    return np.where(x > 0, np.minimum(x, 1), 0.0)


def _by_float64(
    op: Opcode, type_: str, function: Callable[..., Array], arity: int, rounding: str = "rn"
) -> Formula:
    """Apply a function of float64 values, and round its result once."""
    form = FORMATS[type_.removesuffix("x2")]
    flush, saturate, relu = op.take("ftz"), op.take("sat"), op.take("relu")

    def scalar(*operands: Array) -> Array:
        values = [form.decode(operand) for operand in operands]
        result = function(*map(form.flushed, values) if flush else values)
        if saturate:
            result = saturated(result)
        if relu:
            result = np.maximum(result, 0)
        bits = form.encode(result, rounding)
        return form.encode(form.flushed(form.decode(bits))) if flush else bits

    def packed(*operands: Array) -> Array:
        return scalar(*(operand[:, None].view(np.uint16) for operand in operands)).view("u4")[:, 0]

    return Formula(packed if type_.endswith("x2") else scalar, type_, (type_,) * arity)


def _sum(a: Array, b: Array, rounding: str) -> Array:
    # An exact zero takes a minus sign when rounding down.
    return -sum_to_odd(-a, -b) if rounding == "rm" else sum_to_odd(a, b)


@defines(FLOAT_FORMULAS, "add", "sub", "mul", "fma", "mad")
def _arithmetic(op: Opcode) -> Formula:
    fused = op.name in ("fma", "mad")
    type_ = _type(op, bf16_since=80 if fused else 90)
    roundings = ROUND if type_ == "f32" else ("rn",)
    rounding = op.need(*roundings) if fused else op.take(*roundings) or "rn"
    arity = 3 if fused else 2
    if type_ == "f64" or (type_ == "f32" and rounding == "rn" and not op.modifiers):
        native = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
        fma = fma32 if type_ == "f32" else fma64
        return typed(fma if fused else native[op.name], type_, *[type_] * arity)
    exact: dict[str, Callable[..., Array]] = {
        "add": lambda a, b: _sum(a, b, rounding),
        "sub": lambda a, b: _sum(a, -b, rounding),
        "mul": np.multiply,
        "fma": lambda a, b, c: _sum(a * b, c, rounding),
    }
    return _by_float64(op, type_, exact["fma" if fused else op.name], arity, rounding)


_ROUNDED: dict[str, Callable[..., Array]] = {
    "div": np.divide,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
}


@defines(FLOAT_FORMULAS, *_ROUNDED)
def _rounded(op: Opcode) -> Formula:
    type_ = op.need("f32", "f64")
    mode = op.need("approx", "full", *(ROUND if type_ == "f32" else ("rn",)))
    arity = 2 if op.name == "div" else 1
    return _by_float64(op, type_, _ROUNDED[op.name], arity, mode if mode in ROUND else "rn")


_APPROXIMATE: dict[str, Callable[[Array], Array]] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


@defines(FLOAT_FORMULAS, *_APPROXIMATE)
def _approximate(op: Opcode) -> Formula:
    op.need("approx")
    type_ = _type(op, bf16_since=90)
    if type_ != "f32" and op.name not in (("rsqrt",) if type_ == "f64" else ("ex2", "tanh")):
        raise op.unknown()
    return _by_float64(op, type_, _APPROXIMATE[op.name], 1)


@defines(FLOAT_FORMULAS, "min", "max")
def _extreme(op: Opcode) -> Formula:
    type_ = _type(op)
    keep_nan = type_ != "f64" and op.take("NaN")
    if keep_nan or type_ not in ("f32", "f64"):
        op.since(80)

    def larger(a: Array, b: Array) -> Array:
        result = np.maximum(a, b) if keep_nan else np.fmax(a, b)
        return np.where((a == 0) & (b == 0), a + b, result)  # +0 is larger than -0

    pick = larger if op.name == "max" else lambda a, b: -larger(-a, -b)

    def by_magnitude(a: Array, b: Array) -> Array:
        return np.where(np.signbit(a) ^ np.signbit(b), -1, 1) * pick(abs(a), abs(b))

    if type_ != "f64" and op.take("xorsign"):
        op.need("abs")
        op.since(86)
        return _by_float64(op, type_, by_magnitude, 2)
    return _by_float64(op, type_, pick, 2)


@defines(FLOAT_FORMULAS, "neg", "abs")
def _sign(op: Opcode) -> Formula:
    type_ = _type(op)
    if "ftz" in op.modifiers:
        return _by_float64(op, type_, np.negative if op.name == "neg" else np.abs, 1)
    sign = 0x80008000 if type_.endswith("x2") else 1 << BITS[type_] - 1
    run = (lambda a: a ^ sign) if op.name == "neg" else (lambda a: (a | sign) ^ sign)
    return Formula(run, type_, (type_,))


@defines(FLOAT_FORMULAS, "copysign")
def _copy_sign(op: Opcode) -> Formula:
    type_ = op.need("f32", "f64")
    return typed(lambda sign, magnitude: np.copysign(magnitude, sign), type_, type_, type_)


@defines(FLOAT_FORMULAS, "setp")
def _compare(op: Opcode) -> Formula:
    name = op.need(*COMPARISONS, *(f"{name}u" for name in COMPARISONS), "num", "nan")
    type_, flush = op.need("f16", "bf16", "f32", "f64"), op.take("ftz")
    if type_ == "bf16":
        op.since(90)
    form = FORMATS[type_]

    def run(a: Array, b: Array) -> Array:
        a, b = form.decode(a), form.decode(b)
        if flush:
            a, b = form.flushed(a), form.flushed(b)
        unordered = np.isnan(a) | np.isnan(b)
        if name in ("num", "nan"):
            return unordered if name == "nan" else ~unordered
        holds = COMPARISONS[name[:2]](a, b)
        return holds | unordered if name.endswith("u") else holds & ~unordered

    return with_predicate(op, Formula(run, "pred", (type_, type_)))


@defines(INTEGER_FORMULAS, "set")
@defines(FLOAT_FORMULAS, "set")
def _compare_to_number(op: Opcode) -> Formula:
    result = op.need("u32", "s32", "f32")
    formulas = FLOAT_FORMULAS if op.text.endswith(TYPES) else INTEGER_FORMULAS
    compare, _, sources = formulas["setp"](op)
    true = np.float32(1).view(np.uint32) if result == "f32" else np.uint32(0xFFFFFFFF)
    return Formula(lambda *operands: compare(*operands) * true, result, sources)


@defines(FLOAT_FORMULAS, "testp")
def _classify(op: Opcode) -> Formula:
    tests: dict[str, Callable[[Array], Array]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: ~np.isnan(x),
        "notanumber": np.isnan,
    }
    return typed(tests[op.need(*tests)], "pred", op.need("f32", "f64"))
