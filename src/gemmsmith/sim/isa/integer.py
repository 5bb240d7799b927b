"""Integer, bit and predicate arithmetic."""

from collections.abc import Callable

import numpy as np

from ..instruction import Array, Formula, Opcode, number_type, typed
from ..parser import BITS
from .table import INTEGER_FORMULAS, defines

SIGNED = ("s16", "s32", "s64")
NUMBERS = ("u16", "u32", "u64", *SIGNED)
UNTYPED = ("b16", "b32", "b64")

COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED_COMPARISONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _clamped(value: Array) -> Array:
    return value.clip(-(2**31), 2**31 - 1).astype(np.int32)


@defines(INTEGER_FORMULAS, "add", "sub")
def _add(op: Opcode) -> Formula:
    function = np.add if op.name == "add" else np.subtract
    if op.take("sat"):
        type_ = op.need("s32")
        return typed(lambda a, b: _clamped(function(a, b, dtype=np.int64)), type_, type_, type_)
    type_ = op.need(*NUMBERS)
    return Formula(function, type_, (type_, type_))


def _high_product(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        wide = f"{a.dtype.kind}{2 * a.itemsize}"
        return (np.multiply(a, b, dtype=wide) >> 8 * a.itemsize).astype(a.dtype)
    (a_high, a_low), (b_high, b_low) = (divmod(x.view(np.uint64), 2**32) for x in (a, b))
    middle = a_high * b_low + (a_low * b_low >> 32)
    high = a_high * b_high + (middle >> 32) + (a_low * b_high + middle % 2**32 >> 32)
    return high.view(a.dtype) - b * (a < 0) - a * (b < 0)


@defines(INTEGER_FORMULAS, "mul")
def _multiply(op: Opcode) -> Formula:
    part = op.need("lo", "hi", "wide")
    if part == "wide":
        type_ = op.need("u16", "u32", "s16", "s32")
        result = f"{type_[0]}{2 * BITS[type_]}"
        wide = number_type(result)
        return typed(lambda a, b: a.astype(wide) * b.astype(wide), result, type_, type_)
    type_ = op.need(*NUMBERS)
    if part == "hi":
        return typed(_high_product, type_, type_, type_)
    return Formula(np.multiply, type_, (type_, type_))


@defines(INTEGER_FORMULAS, "mad")
def _multiply_add(op: Opcode) -> Formula:
    multiply, result, sources = _multiply(op)
    return Formula(lambda a, b, c: multiply(a, b) + c, result, (*sources, result))


def _quotient(a: Array, b: Array) -> Array:
    """Rounded towards zero. Dividing by zero does not trap, and gives all ones."""
    quotient = a // b if a.dtype.kind == "u" else (a - np.fmod(a, b)) // b
    return quotient if b.all() else np.where(b == 0, ~a.dtype.type(0), quotient)


# Those whose operands and result have one type: the function, its operands, and their types.
_PLAIN: dict[str, tuple[Callable[..., Array], int, tuple[str, ...]]] = {
    "div": (_quotient, 2, NUMBERS),
    "rem": (np.fmod, 2, NUMBERS),
    "min": (np.minimum, 2, NUMBERS),
    "max": (np.maximum, 2, NUMBERS),
    "neg": (np.negative, 1, SIGNED),
    "abs": (np.abs, 1, SIGNED),
    "not": (np.invert, 1, ("pred", *UNTYPED)),
    **{name: (function, 2, ("pred", *UNTYPED)) for name, function in _LOGIC.items()},
}


@defines(INTEGER_FORMULAS, *_PLAIN)
def _plain(op: Opcode) -> Formula:
    function, arity, types = _PLAIN[op.name]
    type_ = op.need(*types)
    return typed(function, type_, *[type_] * arity)


@defines(INTEGER_FORMULAS, "lop3")
def _three_way_logic(op: Opcode) -> Formula:
    def run(a: Array, b: Array, c: Array, table: Array) -> Array:
        result = np.zeros(1, np.uint32)
        for row in range(8):
            term = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
            result = result | term * (table >> row & 1)
        return result

    return Formula(run, op.need("b32"), ("b32",) * 4)


@defines(INTEGER_FORMULAS, "shl", "shr")
def _shift(op: Opcode) -> Formula:
    # Both NumPy and PTX shift everything out when the amount passes the width.
    shift = np.left_shift if op.name == "shl" else np.right_shift
    type_ = op.need(*UNTYPED) if op.name == "shl" else op.need(*UNTYPED, *NUMBERS)
    if type_ in ("b32", "u32", "b64", "u64"):
        return Formula(shift, type_, (type_, "u32"))
    return typed(lambda a, n: shift(a, np.minimum(n, 64).astype(a.dtype)), type_, type_, "u32")


@defines(INTEGER_FORMULAS, "shf")
def _funnel_shift(op: Opcode) -> Formula:
    left, clamp = op.need("l", "r") == "l", op.need("clamp", "wrap") == "clamp"

    def run(low: Array, high: Array, amount: Array) -> Array:
        amount = np.minimum(amount, 32) if clamp else amount & 31
        both = high.astype(np.uint64) << 32 | low
        return (both >> (32 - amount if left else amount)).astype(np.uint32)

    return Formula(run, op.need("b32"), ("b32", "b32", "u32"))


@defines(INTEGER_FORMULAS, "bfe")
def _extract_field(op: Opcode) -> Formula:
    type_ = op.need("u32", "u64", "s32", "s64")

    def run(a: Array, start: Array, length: Array) -> Array:
        start, length = (start & 255).astype(a.dtype), (length & 255).astype(a.dtype)
        mask = (1 << length) - 1
        field = a >> start & mask
        if type_[0] == "u":
            return field
        sign = (a >> start + length - 1 & 1) * (length > 0)
        return field | -sign & ~mask

    return typed(run, type_, type_, "u32", "u32")


@defines(INTEGER_FORMULAS, "bfi")
def _insert_field(op: Opcode) -> Formula:
    def run(field: Array, base: Array, start: Array, length: Array) -> Array:
        mask = (1 << (length & 255).astype(base.dtype)) - 1 << (start & 255)
        return base & ~mask | field << (start & 255) & mask

    type_ = op.need("b32", "b64")
    return Formula(run, type_, (type_, type_, "u32", "u32"))


@defines(INTEGER_FORMULAS, "prmt")
def _permute_bytes(op: Opcode) -> Formula:
    def run(low: Array, high: Array, selectors: Array) -> Array:
        both = high.astype(np.uint64) << 32 | low
        result = np.zeros(1, np.uint32)
        for index in range(4):
            selector = selectors >> 4 * index
            byte = (both >> (selector & 7) * 8).astype(np.uint32) & 255
            if (selector & 8).any():
                byte = np.where(selector & 8, (byte >> 7) * 255, byte)
            result = result | byte << 8 * index
        return result

    return Formula(run, op.need("b32"), ("b32",) * 3)


def _leading_zeros(a: Array) -> Array:
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return np.bitwise_count(~a)


@defines(INTEGER_FORMULAS, "popc", "clz")
def _count_bits(op: Opcode) -> Formula:
    count = np.bitwise_count if op.name == "popc" else _leading_zeros
    return Formula(lambda a: count(a).astype(np.uint32), "u32", (op.need("b32", "b64"),))


@defines(INTEGER_FORMULAS, "dp4a")
def _dot_bytes(op: Opcode) -> Formula:
    types = op.need("u32", "s32"), op.need("u32", "s32")
    a_byte, b_byte = (np.int8 if type_ == "s32" else np.uint8 for type_ in types)

    def run(a: Array, b: Array, c: Array) -> Array:
        a, b = a[:, None].view(a_byte), b[:, None].view(b_byte)
        products = np.multiply(a, b, dtype=np.int32).view(np.uint32)
        return c + products[:, 0] + products[:, 1] + products[:, 2] + products[:, 3]

    return Formula(run, "b32", ("b32",) * 3)


@defines(INTEGER_FORMULAS, "selp")
def _select(op: Opcode) -> Formula:
    def run(a: Array, b: Array, choice: Array) -> Array:
        return np.where(choice, a, b)

    type_ = op.need(*UNTYPED, *NUMBERS, "f32", "f64")
    return Formula(run, type_, (type_, type_, "pred"))


def with_predicate(op: Opcode, comparison: Formula) -> Formula:
    """Add setp's optional combination with a further predicate."""
    if not (name := op.take(*_LOGIC)):
        return comparison
    compare, combine = comparison.run, _LOGIC[name]
    sources = (*comparison.sources, "pred")
    return Formula(lambda a, b, c: combine(compare(a, b), c), "pred", sources)


@defines(INTEGER_FORMULAS, "setp")
def _compare(op: Opcode) -> Formula:
    name = op.need(*COMPARISONS, *_UNSIGNED_COMPARISONS)
    if name in ("eq", "ne"):
        type_ = f"b{BITS[op.need(*UNTYPED, *NUMBERS)]}"
    else:
        type_ = op.need(*NUMBERS) if name in COMPARISONS else op.need("u16", "u32", "u64")
    comparison = COMPARISONS[_UNSIGNED_COMPARISONS.get(name, name)]
    return with_predicate(op, typed(comparison, "pred", type_, type_))
