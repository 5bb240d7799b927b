"""Loads and stores in LLVM IR. A masked lane is never touched, on any target.

The hints are "acquire" and "release", which make an access atomic, and "nontemporal".
"""

from __future__ import annotations

from collections.abc import Callable
from string import Template

from gemmsmith.cpu.codegen.text import Typed, Writer, spell, suffix
from gemmsmith.tracer.ir import Op, Type

# Where no instruction masks, LLVM would write a branch for every lane of every access, which is
# slow to compile. This is compiled once instead. It moves eight bytes at a time where it can.
_COPY_LANES = Template("""
define internal void @"$name"(ptr %to, ptr %from, $bits %chosen) noinline #0 {
entry:
  br label %next
next:
  %left = phi $bits [%chosen, %entry], [%after_run, %run], [%after_one, %one]
  %done = icmp eq $bits %left, 0
  br i1 %done, label %exit, label %find
find:
  %lane = call $bits @llvm.cttz.$bits($bits %left, i1 true)
  %source = getelementptr $item, ptr %from, $bits %lane
  %destination = getelementptr $item, ptr %to, $bits %lane
  %run_bits = shl $bits $run, %lane
  %after_run = xor $bits %left, %run_bits
  %ahead = lshr $bits %left, %lane
  %ahead_run = and $bits %ahead, $run
  %is_run = icmp eq $bits %ahead_run, $run
  br i1 %is_run, label %run, label %one
run:
  %eight = load i64, ptr %source, align 1
  store i64 %eight, ptr %destination, align 1
  br label %next
one:
  %item = load $item, ptr %source, align 1
  store $item %item, ptr %destination, align 1
  %below = add $bits %left, -1
  %after_one = and $bits %left, %below
  br label %next
exit:
  ret void
}""")


def _copy_lanes(out: Writer, to: Typed, source: Typed, chosen: Typed, type: Type) -> None:
    bits = f"i{max(64, 1 << (type.lanes - 1).bit_length())}"
    item, run = f"i{type.dtype.bits}", (1 << 8 // type.dtype.itemsize) - 1
    name = f"copy_lanes.{item}.{bits}"
    out.module.globals[f"llvm.cttz.{bits}"] = f"declare {bits} @llvm.cttz.{bits}({bits}, i1)"
    out.module.globals[name] = _COPY_LANES.substitute(name=name, bits=bits, item=item, run=run)
    out.call("void", name, to, source, out.cast("zext", chosen, bits))


def _address(out: Writer, op: Op, base: Typed) -> Typed:
    offset = op.attrs["offset"]
    return out.let("ptr", f"getelementptr i8, {base}, i64 {offset}") if offset else base


def _either(
    out: Writer, condition: Typed, first: Callable[[], Typed], second: Callable[[], Typed]
) -> Typed:
    """Branch, and give the result of the side that ran."""
    *labels, end = (out.fresh(stem) for stem in ("whole", "partial", "moved"))
    out.do(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
    incoming = []
    for label, side in zip(labels, (first, second), strict=True):
        out.begin(label)
        result = side()
        incoming.append(f"[{result.name}, %{out.block}]")
        out.do(f"br label %{end}")
    out.begin(end)
    if result.type == "void":
        return result
    return out.let(result.type, f"phi {result.type} {', '.join(incoming)}")


def _lane_bits(out: Writer, mask: Typed, lanes: int) -> tuple[Typed, Typed]:
    """A bit for each lane, and whether all are set."""
    bits = out.cast("bitcast", mask, f"i{lanes}")
    return bits, out.compare("icmp eq", bits, Typed(bits.type, "-1"), 1)


def _load(out: Writer, op: Op, base: Typed, mask: Typed | None = None) -> Typed:
    address, type = _address(out, op, base), spell(op.type)
    zero = Typed(type, "zeroinitializer")

    def whole() -> Typed:
        if op.attrs["hint"] == "acquire":
            size = op.type.dtype.itemsize
            return out.let(type, f"load atomic {type}, {address} seq_cst, align {size}")
        return out.let(type, f"load {type}, {address}, align {op.attrs['align']}")

    def partial() -> Typed:
        buffer = out.allocate(type)
        out.do(f"store {zero}, {buffer}")
        _copy_lanes(out, buffer, address, chosen, op.type)
        return out.let(type, f"load {type}, {buffer}")

    if mask is None:
        return whole()
    if mask.type == "i1":
        return _either(out, mask, whole, lambda: zero)
    if out.target.masks(op.type.dtype.itemsize):
        name = f"llvm.masked.load.{suffix(op.type)}.p0"
        return out.call(type, name, address, Typed("i32", "1"), mask, zero)
    chosen, all_chosen = _lane_bits(out, mask, op.type.lanes)
    return _either(out, all_chosen, whole, partial)


def _store(out: Writer, op: Op, base: Typed, x: Typed, mask: Typed | None = None) -> Typed:
    address, type = _address(out, op, base), op.args[1].type
    nothing = Typed("void", "")

    def whole() -> Typed:
        if op.attrs["hint"] == "release":
            size = type.dtype.itemsize
            return out.let("void", f"store atomic {x}, {address} seq_cst, align {size}")
        streaming = ", !nontemporal !{i32 1}" if op.attrs["hint"] == "nontemporal" else ""
        return out.let("void", f"store {x}, {address}, align {op.attrs['align']}{streaming}")

    def partial() -> Typed:
        buffer = out.allocate(x.type)
        out.do(f"store {x}, {buffer}")
        _copy_lanes(out, address, buffer, chosen, type)
        return nothing

    if mask is None:
        return whole()
    if mask.type == "i1":
        return _either(out, mask, whole, lambda: nothing)
    if out.target.masks(type.dtype.itemsize):
        name = f"llvm.masked.store.{suffix(type)}.p0"
        return out.call("void", name, x, address, Typed("i32", "1"), mask)
    chosen, all_chosen = _lane_bits(out, mask, type.lanes)
    return _either(out, all_chosen, whole, partial)


RULES: dict[str, Callable[..., Typed]] = {
    "load": _load,
    "store": _store,
    "offset": lambda out, op, base, size: out.let("ptr", f"getelementptr i8, {base}, {size}"),
    "stack": lambda out, op: out.allocate("[{size} x i8], align {align}".format(**op.attrs)),
    "variable": lambda out, op: out.allocate(spell(op.type)),
    "read": lambda out, op, slot: out.let(spell(op.type), f"load {spell(op.type)}, {slot}"),
    "write": lambda out, op, slot, x: out.let("void", f"store {x}, {slot}"),
}
