"""A warp's tensor-core instruction, `mma.sync`, and the sums that it adds to."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

from gemmsmith.cuda.parts.layouts import ACCUMULATOR, FragmentLayout, a_layout, b_layout
from gemmsmith.cuda.ptx.scalars import type_name
from gemmsmith.dtypes import (
    DType,
    float32,
    int32,
    tf32,
    uint32,
)
from gemmsmith.tracer import Type, Value, Variable, constant, native, target, vector


@dataclass(frozen=True)
class Mma:
    """Adds the product of a 16 x `depth` and a `depth` x 8 fragment to 16 x 8 sums."""

    lhs: DType
    rhs: DType
    split: bool = False
    """Make three TF32 products of the high and low parts of float32 operands."""
    ties_to_even: bool = False
    """Round to TF32 with sm_90's own instruction. Otherwise ties go away from zero."""

    @property
    def depth(self) -> int:
        return 32 // self.lhs.itemsize

    @property
    def total(self) -> DType:
        return float32 if self.lhs.is_float else int32

    @property
    def adds_outside(self) -> bool:
        """Whether each step starts from zero, and joins the running sum by ordinary addition."""
        return self.split or self.lhs.is_float8

    @property
    def a(self) -> FragmentLayout:
        return a_layout(self.lhs.itemsize)

    @property
    def b(self) -> FragmentLayout:
        return b_layout(self.rhs.itemsize)

    def __str__(self) -> str:
        types = ".".join(type_name(dtype) for dtype in (self.lhs, self.rhs))
        return f"{'3 x ' if self.split else ''}mma.m16n8k{self.depth}.{types}"

    def add_product(self, a: Value, b: Value, sums: Value) -> Value:
        """`sums + a @ b`, once the fragments are converted to the instruction's types."""
        zero = constant(0, self.total, ACCUMULATOR.elements)
        if self.split:
            # A tensor core truncates its sum, so only one step's products are summed inside it.
            # The small terms meet in an ordinary addition, which keeps x @ x.T symmetric.
            (a_high, a_low), (b_high, b_low) = _high_and_low(a), _high_and_low(b)
            small = self._issue(a_low, b_high, zero) + self._issue(a_high, b_low, zero)
            return sums + self._issue(a_high, b_high, vector([_finite(x) for x in small]))
        a, b = self._converted(a, self.lhs), self._converted(b, self.rhs)
        if self.adds_outside:
            # A sum of float8 products keeps only 13 bits inside the tensor core.
            return sums + self._issue(a, b, zero)
        return self._issue(a, b, sums)

    def _converted(self, x: Value, dtype: DType) -> Value:
        """`x.to(dtype)`, except that TF32's low 13 bits, which tensor cores ignore, may stay."""
        if dtype is not tf32:
            return x.to(dtype)
        if self.ties_to_even:
            convert = partial(native, "cvt.rn.tf32.f32 $out, $0", result=Type(uint32), pure=True)
            return vector([convert(element) for element in x.to(float32)])
        return vector([_half_up(element, below=math.inf) for element in x.to(float32)])

    def _issue(self, a: Value, b: Value, sums: Value) -> Value:
        a, b = a.view(uint32), b.view(uint32)
        if target().has("mma.m16n8k16"):
            return self._instruction(self.depth, a, b, sums)
        sums = self._instruction(self.depth // 2, a[:2], b[0], sums)
        return self._instruction(self.depth // 2, a[2:], b[1], sums)

    def _instruction(self, depth: int, a: Value, b: Value, sums: Value) -> Value:
        total = "f32" if self.total is float32 else "s32"
        types = f"{total}.{type_name(self.lhs)}.{type_name(self.rhs)}.{total}"
        template = (
            f"mma.sync.aligned.m16n8k{depth}.row.col.{types} {{$out}}, {{$0}}, {{$1}}, {{$2}}"
        )
        return native(template, a, b, sums, result=Type(self.total, ACCUMULATOR.elements))


def _half_up(x: Value, below: float) -> Value:
    """The bits of `x` plus half of TF32's last place, if its magnitude is `below` a limit.

    `cvt.rna` does this in place, and then needs moves to gather a fragment's registers. Here a
    comparison gives 1.0 or 0.0, and `dp4a` adds 32 times that number's third byte: 0x80 or 0.
    """
    bits, limit = Type(uint32), constant(below, float32)
    one_or_zero = native("set.lt.f32.f32 $out, $0, $1", abs(x), limit, result=bits, pure=True)
    return native("dp4a.u32.u32 $out, $0, 0x200000, $1", one_or_zero, x, result=bits, pure=True)


def _high_and_low(x: Value) -> tuple[Value, Value]:
    """A TF32 value near `x`, which is finite if `x` is, and the remainder."""
    x = x.to(float32)
    rounded = vector([_half_up(element, below=2.0**127) for element in x])
    high = (rounded & 0xFFFF_E000).view(float32)
    return high, x - high


def _finite(x: Value) -> Value:
    """Any finite number in place of an infinity or a NaN.

    Small terms have those only where the large term has too, and might cancel it into a NaN.
    """
    greatest, result = constant(2.0**127, float32), Type(float32)
    if target().has("min.xorsign"):
        return native("min.xorsign.abs.f32 $out, $0, $1", x, greatest, result=result, pure=True)
    x = native("min.f32 $out, $0, $1", x, greatest, result=result, pure=True)
    return native(
        "max.f32 $out, $0, $1", x, constant(-(2.0**127), float32), result=result, pure=True
    )


class Accumulator:
    """A warp's tile of sums, in registers: a grid of the instruction's 16 x 8 tiles."""

    def __init__(self, mma: Mma, shape: tuple[int, int]) -> None:
        self.mma, self.layout = mma, ACCUMULATOR.tiled(*shape)
        zero = constant(0, mma.total, ACCUMULATOR.elements)
        self.tiles = [
            [Variable(zero, "sum") for _ in range(shape[1] // 8)] for _ in range(shape[0] // 16)
        ]

    def add_product(self, lhs: Value, rhs: Value) -> None:
        """Multiply a column of A's fragments by a row of B's, each given end to end."""
        rows, columns = _cut(lhs, self.mma.a), list(enumerate(_cut(rhs, self.mma.b)))
        for tiles, a in zip(self.tiles, rows, strict=True):
            for j, b in columns:
                tiles[j].value = self.mma.add_product(a, b, tiles[j].value)
            # Going back and forth, each instruction shares an operand with the one before it.
            columns.reverse()

    @property
    def value(self) -> Value:
        """All the sums, in the order of `layout`."""
        return vector([tile.value for row in self.tiles for tile in row])


def _cut(fragments: Value, layout: FragmentLayout) -> list[Value]:
    size = layout.elements
    return [fragments[start : start + size] for start in range(0, fragments.lanes, size)]
