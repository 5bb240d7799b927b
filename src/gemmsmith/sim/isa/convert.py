"""mov and cvt."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ..errors import Invalid
from ..floats import FORMATS, ROUND, sum_to_odd
from ..instruction import Array, Formula, Instruction, Opcode, Role, Step, number_type
from ..parser import BITS
from ..slots import STORAGE
from .floating import saturated
from .integer import NUMBERS, UNTYPED
from .table import INSTRUCTIONS, defines

_INTEGERS = ("u8", "s8", *NUMBERS)
_FLOAT8_PAIRS = ("e4m3x2", "e5m2x2")
_TYPES = (*_INTEGERS, "f16", "bf16", "f32", "f64", "tf32", "f16x2", "bf16x2", *_FLOAT8_PAIRS)
_TO_WHOLE = {f"{name}i": function for name, function in ROUND.items()}


def pack(*parts: Array) -> Array:
    """Join the parts, lowest first."""
    bits = 8 * parts[0].itemsize
    whole = parts[0].astype(STORAGE[bits * len(parts)])
    for index, part in enumerate(parts[1:], 1):
        whole = whole | part.astype(whole.dtype) << bits * index
    return whole


def unpack(whole: Array, count: int) -> list[Array]:
    bits = 8 * whole.itemsize // count
    return [(whole >> bits * index).astype(STORAGE[bits]) for index in range(count)]


@defines(INSTRUCTIONS, "mov")
def _move(ins: Instruction) -> Step:
    type_ = ins.need("pred", *UNTYPED, *NUMBERS, "f32", "f64")
    target, source = ins.operands(2)
    targets, sources = ins.vector(target), ins.vector(source)
    count = max(len(targets), len(sources))
    if count == 1:
        reads, writes = [ins.source(sources[0], type_)], [ins.target(targets[0], type_)]
        return ins.step(Role.FORMULA, lambda value: value, reads, writes)
    part = f"b{BITS[type_] // count}"
    if count not in (2, 4) or type_ not in UNTYPED or part not in BITS:
        raise Invalid(f"{ins.text} cannot have {count} parts")
    if len(targets) == 1:
        reads, writes = ins.sources(source, part, count), [ins.target(target, type_)]
        return ins.step(Role.FORMULA, pack, reads, writes)
    reads, writes = [ins.source(source, type_)], ins.targets(target, part, count)
    return ins.step(Role.FUNCTION, lambda wave, lanes, whole: unpack(whole, count), reads, writes)


@defines(INSTRUCTIONS, "cvt")
def _convert(ins: Instruction) -> Step:
    convert, result, source_types = _conversion(ins.text, ins.target_name)
    ins.modifiers.clear()
    target, *sources = ins.operands(1 + len(source_types))
    source = source_types[0]
    # An integer may lie in the low bits of a wider register.
    reads = [ins.source(text, source, wider=source in _INTEGERS) for text in sources]
    write = ins.target(target, result, wider=result in _INTEGERS)
    if ins.slots.bits[write] == BITS[result]:
        return ins.step(Role.FORMULA, convert, reads, [write])
    number, register = number_type(result), STORAGE[ins.slots.bits[write]]
    return ins.step(
        Role.FORMULA, lambda x: convert(x).view(number).astype(register), reads, [write]
    )


@lru_cache(maxsize=256)
def _conversion(text: str, target: str) -> Formula:
    op = Opcode(text, target)
    result, source = op.need(*_TYPES), op.need(*_TYPES)
    if {result, source} & {*_FLOAT8_PAIRS}:
        op.since(89)
    elif {result, source} & {"bf16", "bf16x2", "f16x2", "tf32"}:
        op.since(80 if source == "f32" or result == "f32" else 90)

    if result.endswith("x2") or source.endswith("x2"):
        formula = _pair_conversion(op, result, source)
    elif source == "tf32" or (result == "tf32" and source != "f32"):
        raise op.unknown()
    else:
        from_integer = _integer_to_integer if result in _INTEGERS else _integer_to_float
        from_float = _float_to_integer if result in _INTEGERS else _float_to_float
        run = (from_integer if source in _INTEGERS else from_float)(op, result, source)
        formula = Formula(run, result, (source,))
    op.finish()
    return formula


def _pair_conversion(op: Opcode, result: str, source: str) -> Formula:
    if result in _FLOAT8_PAIRS and "satfinite" not in op.modifiers:
        raise Invalid(f"{op.text} needs .satfinite")
    of_halves = (result in _FLOAT8_PAIRS and source == "f16x2") or (
        source in _FLOAT8_PAIRS and result == "f16x2"
    )
    if not of_halves and source != "f32":
        raise op.unknown()
    each = _float_to_float(op, result.removesuffix("x2"), source.removesuffix("x2"))
    if of_halves:
        return Formula(lambda pair: pack(*map(each, unpack(pair, 2))), result, (source,))
    return Formula(lambda high, low: pack(each(low), each(high)), result, (source, source))


def _integer_to_integer(op: Opcode, result: str, source: str) -> Callable[[Array], Array]:
    number, storage = number_type(source), STORAGE[BITS[result]]
    if not op.take("sat"):
        return lambda x: x.astype(number, copy=False).astype(storage)
    old, new = np.iinfo(number), np.iinfo(number_type(result))
    low, high = max(old.min, new.min), min(old.max, new.max)
    return lambda x: x.astype(number).clip(low, high).astype(storage)


def _integer_to_float(op: Opcode, result: str, source: str) -> Callable[[Array], Array]:
    number, form = number_type(source), FORMATS[result]
    rounding = op.need("rn") if result == "f64" and BITS[source] == 64 else op.need(*ROUND)

    def run(bits: Array) -> Array:
        x = bits.astype(number)
        if x.itemsize < 8 or result == "f64":
            return form.encode(x.astype(np.float64), rounding)
        return form.encode(sum_to_odd((x >> 32) * 2.0**32, (x & 0xFFFFFFFF) * 1.0), rounding)

    return run


def _float_to_integer(op: Opcode, result: str, source: str) -> Callable[[Array], Array]:
    number, form = number_type(result), FORMATS[source]
    to_whole, flush = _TO_WHOLE[op.need(*_TO_WHOLE)], op.take("ftz")
    op.take("sat")  # it always saturates
    limits = np.iinfo(number)
    for_nan = 1 << BITS[result] - 1 if source == "f64" or BITS[result] == 64 else 0

    def run(bits: Array) -> Array:
        x = to_whole(form.flushed(form.decode(bits)) if flush else form.decode(bits))
        whole = np.maximum(x, limits.min).astype(number)
        whole[x >= float(limits.max)] = limits.max
        whole = whole.view(STORAGE[BITS[result]])
        whole[np.isnan(x)] = for_nan
        return whole

    return run


def _float_to_float(op: Opcode, result: str, source: str) -> Callable[[Array], Array]:
    old, new = FORMATS[source], FORMATS[result]
    to_whole = _TO_WHOLE.get(op.take(*_TO_WHOLE) or "") if old is new else None
    if result == "tf32":
        rounding = op.need("rna", "rn", "rz")
        op.since(80 if rounding == "rna" else 90)
    elif new.dtype.itemsize < old.dtype.itemsize:
        rounding = op.need(*ROUND)
    else:
        rounding = op.take(*ROUND) or "rn"
    flush, saturate = op.take("ftz"), op.take("sat")
    relu, finite = op.take("relu"), bool(op.take("satfinite"))

    def run(bits: Array) -> Array:
        x = old.decode(bits)
        if flush:
            x = FORMATS["f32"].flushed(x)
        if to_whole:
            x = to_whole(x)
        if saturate:
            x = saturated(x)
        if relu:
            x = np.maximum(x, 0)
        bits = new.encode(x, rounding, finite=finite)
        return bits & 0xFFFFE000 if result == "tf32" else bits

    return run
