"""Arithmetic and conversions in LLVM IR, chosen so that none becomes a library call."""

from __future__ import annotations

from collections.abc import Callable

from gemmsmith.cpu.codegen.text import FLOATS, Typed, Writer, literal, spell, suffix, vector_of
from gemmsmith.dtypes import bool_, float16, float32
from gemmsmith.tracer.ir import Op, Type

# Each opcode's instruction for floats, for signed integers, and for unsigned ones and bool.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "udiv", "udiv"),
    "rem": ("", "urem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
}
_COMPARISONS = {
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "gt": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    "ge": ("fcmp oge", "icmp sge", "icmp uge"),
}


def _pick(choices: tuple[str, str, str], type: Type) -> str:
    return choices[{"float": 0, "int": 1}.get(type.dtype.kind, 2)]


def _intrinsic(out: Writer, name: str, type: Type, *args: Typed) -> Typed:
    return out.call(spell(type), f"llvm.{name}.{suffix(type)}", *args)


def _binary(out: Writer, op: Op, x: Typed, y: Typed) -> Typed:
    return out.binary(_pick(_BINARY[op.opcode], op.type), x, y)


def _comparison(out: Writer, op: Op, x: Typed, y: Typed) -> Typed:
    return out.compare(_pick(_COMPARISONS[op.opcode], op.args[0].type), x, y, op.type.lanes)


def _extreme(out: Writer, op: Op, x: Typed, y: Typed) -> Typed:
    if not op.type.dtype.is_float:
        return _intrinsic(out, _pick(("", "s", "u"), op.type) + op.opcode, op.type, x, y)
    # This is x86's own rule, which keeps a NaN in x. The test of y vanishes if y is a constant.
    y_wins = out.compare("fcmp olt" if op.opcode == "min" else "fcmp ogt", y, x, op.type.lanes)
    return out.select(out.compare("fcmp uno", y, y, op.type.lanes), y, out.select(y_wins, y, x))


def _negate(out: Writer, op: Op, x: Typed) -> Typed:
    if op.type.dtype.is_float:
        return out.let(x.type, f"fneg {x}")
    return out.binary("sub", literal(0, op.type), x)


def _absolute(out: Writer, op: Op, x: Typed) -> Typed:
    if op.type.dtype.is_float:
        return _intrinsic(out, "fabs", op.type, x)
    return _intrinsic(out, "abs", op.type, x, Typed("i1", "false"))


def _fma(out: Writer, op: Op, x: Typed, y: Typed, z: Typed) -> Typed:
    if out.target.has_fma:
        return _intrinsic(out, "fma", op.type, x, y, z)
    return out.binary("fadd", out.binary("fmul", x, y), z)


def _round(out: Writer, op: Op, x: Typed) -> Typed:
    type, lanes = op.type, op.type.lanes
    if out.target.is_arm or out.target.has("sse4.1"):
        return _intrinsic(out, op.opcode, type, x)

    # SSE2 cannot round, but its adder does when the sum's last place is worth 1.
    large = literal(2.0 ** (23 if type.dtype is float32 else 52), type)
    size = _intrinsic(out, "fabs", type, x)
    whole = out.binary("fsub", out.binary("fadd", size, large), large)
    exact = size if op.opcode == "trunc" else x
    whole = _intrinsic(out, "copysign", type, whole, exact)
    if op.opcode != "rint":
        test, step = ("fcmp olt", 1.0) if op.opcode == "ceil" else ("fcmp ogt", -1.0)
        stepped = out.binary("fadd", whole, literal(step, type))
        whole = out.select(out.compare(test, whole, exact, lanes), stepped, whole)
    whole = _intrinsic(out, "copysign", type, whole, x)
    return out.select(out.compare("fcmp olt", size, large, lanes), whole, x)


def _convert(out: Writer, op: Op, x: Typed) -> Typed:
    source, result = op.args[0].type.dtype, op.type.dtype
    type, half = spell(op.type), vector_of("half", op.type.lanes)
    if source is float16:
        if out.target.is_arm and op.type.lanes == 1 and op.args[0].opcode != "load":
            # LLVM aborts if it can see that one half was made of smaller parts, as by a byte swap.
            x = out.let(x.type, f'call {x.type} asm "", "=r,0"({x})')
        return out.cast("fpext", out.cast("bitcast", x, half), type)
    if result is float16:
        return out.cast("bitcast", out.cast("fptrunc", x, half), type)
    if source in FLOATS and result in FLOATS:
        return out.cast("fpext" if source is float32 else "fptrunc", x, type)
    if source in FLOATS:
        return _saturate(out, op, x)
    if result in FLOATS:
        return out.cast("sitofp" if source.kind == "int" else "uitofp", x, type)
    if source is bool_ or source.bits < result.bits:
        return out.cast("sext" if source.kind == "int" else "zext", x, type)
    return out.cast("trunc", x, type)


def _saturate(out: Writer, op: Op, x: Typed) -> Typed:
    """A float as an integer. LLVM's own saturating form goes one lane at a time on x86."""
    source, lanes = op.args[0].type, op.type.lanes
    least, greatest = op.type.dtype.bounds
    whole = out.cast("fptosi" if least else "fptoui", x, spell(op.type))
    for test, limit, result in (("ole", least, least), ("oge", greatest + 1, greatest)):
        beyond = out.compare(f"fcmp {test}", x, literal(float(limit), source), lanes)
        whole = out.select(beyond, literal(result, op.type), whole)
    return out.select(out.compare("fcmp uno", x, x, lanes), literal(0, op.type), whole)


RULES: dict[str, Callable[..., Typed]] = {
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys(_COMPARISONS, _comparison),
    **dict.fromkeys(("min", "max"), _extreme),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), _round),
    "neg": _negate,
    "abs": _absolute,
    "not": lambda out, op, x: out.binary("xor", x, literal(-1, op.type)),
    "sqrt": lambda out, op, x: _intrinsic(out, "sqrt", op.type, x),
    "fma": _fma,
    "convert": _convert,
}
