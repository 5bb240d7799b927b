"""The nine types of a product, and every rule that chooses them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from gemmsmith import dtypes
from gemmsmith.dtypes import DType

MODES = ("strict", "tf32", "tf32x3", "flex32", "int8", "fast")


@dataclass(frozen=True, init=False)
class Levels:
    """The type of one operand in memory, in the stage and in registers.

    The stage is shared memory on a GPU, and the packed panel on a CPU. Each type may be given by
    name, or as a NumPy or PyTorch type.
    """

    memory: DType
    stage: DType
    register: DType

    def __init__(self, memory: Any, stage: Any, register: Any) -> None:
        object.__setattr__(self, "memory", dtypes.of(memory))
        object.__setattr__(self, "stage", dtypes.of(stage))
        object.__setattr__(self, "register", dtypes.of(register))
        if self.memory is dtypes.tf32:
            raise ValueError("no array holds tf32: give float32 as the memory type")

    def __str__(self) -> str:
        return f"{self.memory} -> {self.stage} -> {self.register}"


@dataclass(frozen=True)
class Precision:
    """The types of both operands and of the accumulator, each at three levels.

    An operand is converted from `memory` to `stage` to `register`. Products are summed in
    `acc.register`; `acc.stage` holds only finished results, on their way to `acc.memory`.
    """

    lhs: Levels
    rhs: Levels
    acc: Levels

    def __post_init__(self) -> None:
        for name in ("lhs", "rhs", "acc"):
            if not isinstance(levels := getattr(self, name), Levels):
                raise TypeError(f"{name} must be Levels(memory, stage, register), not {levels!r}")
        total = self.acc.register
        if total in (dtypes.e4m3, dtypes.e5m2, dtypes.tf32):
            raise ValueError(f"nothing accumulates in {total}: make acc.register float32")
        for name, operand in (("lhs", self.lhs.register), ("rhs", self.rhs.register)):
            if _family(operand) != _family(total):
                raise ValueError(
                    f"{name}.register is {operand}, whose products cannot be summed in {total}: "
                    "both must be bool, integer, floating or complex"
                )
            if operand.bits > total.bits or (total.is_float and not holds(total, operand)):
                raise ValueError(
                    f"acc.register ({total}) is narrower than {name}.register ({operand}): "
                    "widen the accumulator, or narrow the operand"
                )
        if not (holds(self.acc.stage, self.acc.memory) or holds(self.acc.stage, total)):
            raise ValueError(
                f"acc.stage ({self.acc.stage}) would lose bits of finished results: "
                f"make it {self.acc.memory} or {total}"
            )

    @classmethod
    def from_memory(cls, lhs: Any, rhs: Any, out: Any, *, dtype: Any = None) -> Precision:
        """The strict precision for arrays of these types. `dtype` means what it does in matmul."""
        lhs, rhs, out = dtypes.of(lhs), dtypes.of(rhs), dtypes.of(out)
        common = promote(lhs, rhs) if dtype is None else dtypes.of(dtype)
        left, right = _multiplied_as(lhs, rhs, common)
        total = _accumulator(left, right, common, out)
        return cls(Levels(lhs, left, left), Levels(rhs, right, right), Levels(out, out, total))

    @classmethod
    def uniform(cls, dtype: Any) -> Precision:
        """One type for all nine."""
        levels = Levels(dtype, dtype, dtype)
        return cls(levels, levels, levels)

    def staged_as_memory(self) -> Precision:
        """Give each stage its memory's type, as TMA and stmatrix want."""
        return Precision(*(replace(x, stage=x.memory) for x in (self.lhs, self.rhs, self.acc)))

    def swapped(self) -> Precision:
        """The precision of the transposed product."""
        return self if self.lhs == self.rhs else Precision(self.rhs, self.lhs, self.acc)

    def __str__(self) -> str:
        acc = self.acc
        return f"lhs {self.lhs}; rhs {self.rhs}; acc {acc.register} -> {acc.stage} -> {acc.memory}"


def permitted_by(mode: str, strict: Precision) -> Precision | None:
    """What a named mode allows in place of `strict`, if anything.

    "tf32x3" has the types of "tf32", and differs in making three products of them.
    """
    if not strict.lhs.register is strict.rhs.register is dtypes.float32:
        return None
    if mode in ("tf32", "tf32x3"):
        lhs, rhs = (replace(x, register=dtypes.tf32) for x in (strict.lhs, strict.rhs))
    elif mode == "flex32":
        half = dtypes.float16
        lhs, rhs = (Levels(x.memory, half, half) for x in (strict.lhs, strict.rhs))
    else:
        return None
    return Precision(lhs, rhs, strict.acc)


def greatest(operand: Levels) -> int:
    """The greatest magnitude that an integer operand can have in its registers."""
    dtype = operand.memory if holds(operand.register, operand.memory) else operand.register
    return 1 if dtype is dtypes.bool_ else max(map(abs, dtype.bounds))


def exact_over(k: int, precision: Precision) -> Precision:
    """Widen an integer accumulator to 64 bits if a sum of `k` products could overflow it.

    Those 64 bits are signed, so that an epilogue may subtract, unless the operands are uint64.
    """
    total = precision.acc.register
    if not total.is_integer:
        return precision
    if total.bits < 64 and k * greatest(precision.lhs) * greatest(precision.rhs) <= total.bounds[1]:
        return precision
    wide = dtypes.uint64 if precision.lhs.register is dtypes.uint64 else dtypes.int64
    return replace(precision, acc=replace(precision.acc, register=wide))


@cache
def holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is a value of `wide`."""
    if wide is narrow or narrow is dtypes.bool_:
        return True
    if wide is dtypes.bool_ or (narrow.is_complex and not wide.is_complex):
        return False
    if wide.is_integer:
        if not narrow.is_integer:
            return False
        return wide.bounds[0] <= narrow.bounds[0] and narrow.bounds[1] <= wide.bounds[1]
    mantissa, exponent = _float_format(wide.real)
    if narrow.is_integer:
        return narrow.bits - (narrow.kind == "int") <= mantissa + 1
    needed = _float_format(narrow.real)
    return needed[0] <= mantissa and needed[1] <= exponent


def promote(left: DType, right: DType) -> DType:
    """NumPy's promotion, completed for the small floats that NumPy does not know."""
    small = (dtypes.e4m3, dtypes.e5m2, dtypes.bfloat16)
    if left not in small and right not in small:
        return dtypes.of(np.promote_types(left.numpy, right.numpy))
    for wide, narrow in ((left, right), (right, left)):
        if wide.bits > 8 and _family(wide) in ("float", "complex") and holds(wide, narrow):
            return wide
    return promote(*(dtypes.float32 if x in small else x for x in (left, right)))


def _float_format(dtype: DType) -> tuple[int, int]:
    """The bits of the mantissa and of the exponent."""
    unknown_to_numpy = {
        dtypes.e4m3: (3, 4),
        dtypes.e5m2: (2, 5),
        dtypes.bfloat16: (7, 8),
        dtypes.tf32: (10, 8),
    }
    return unknown_to_numpy.get(dtype) or (int(dtype.finfo.nmant), int(dtype.finfo.nexp))


def _family(dtype: DType) -> str:
    return "int" if dtype.is_integer else dtype.kind


def _multiplied_as(lhs: DType, rhs: DType, common: DType) -> tuple[DType, DType]:
    """Narrow operands stay narrow wherever casting them to `common` would change no value."""
    if common.is_integer:
        lhs, rhs = (dtypes.int8 if x is dtypes.bool_ else x for x in (lhs, rhs))
        if all(x.bits <= 16 and holds(common, x) for x in (lhs, rhs)):
            return lhs, rhs
    elif common.is_float and common.bits <= 32:
        if not all(x.is_float and holds(common, x) for x in (lhs, rhs)):
            return common, common
        if lhs is rhs or lhs.bits == rhs.bits == 8:
            return lhs, rhs
        common = promote(lhs, rhs)
    return common, common


def _accumulator(left: DType, right: DType, common: DType, out: DType) -> DType:
    if common.is_float:
        return dtypes.float64 if common is dtypes.float64 else dtypes.float32
    if not common.is_integer:
        return common
    size = 8 if common.bits == 64 or (out.is_integer and out.bits == 64) else 4
    return (dtypes.UNSIGNED if left.kind == right.kind == "uint" else dtypes.SIGNED)[size]
