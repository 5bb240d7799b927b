"""Integers that record how they were computed, and every question that was asked about them."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum, auto
from typing import Any, NamedTuple

LARGEST = 2**61
"""A product of this magnitude ends the fast path, so nothing that it computes can wrap."""
MOST_INSTRUCTIONS = 1024


class Op(IntEnum):
    """Instruction n leaves its result in register n. Below, y stands for `y + constant`."""

    CHECK = 0
    """Go on if `0 <= x - y < span`, in unsigned words, and otherwise try the alternative."""
    LOAD = auto()
    """The word at `x + y`."""
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    """Of a number that is not negative, by one that is positive."""
    AND = auto()
    MAXIMUM = auto()
    SUMMARY = auto()
    """The address of a copy of the bytes that the Python function `y` makes of `x`."""
    FINISH = auto()


class Instruction(NamedTuple):
    op: Op
    x: int
    y: int
    """Both are registers. Register 0 holds zero, and register 1 the address of the arguments."""
    constant: int
    span: int = 0


class TooLarge(Exception):
    """A call that cannot be recorded, as native code could not follow it."""


class Record:
    """The checks made so far, and the arithmetic that they needed."""

    FIRST_REGISTER = 2

    def __init__(self, arguments: int) -> None:
        self.instructions: list[Instruction] = []
        self._registers: dict[Instruction, int] = {}
        self.arguments = Symbol(self, arguments, register=1)

    def add(self, op: Op, x: Symbol, y: Symbol | int, constant: int = 0, span: int = 0) -> int:
        """The register of an instruction, which is added unless it is there already."""
        other, offset = operand(y)
        instruction = Instruction(op, x.register, other, offset + constant, span)
        if instruction not in self._registers:
            self._registers[instruction] = len(self.instructions) + self.FIRST_REGISTER
            self.instructions.append(instruction)
            if len(self.instructions) > MOST_INSTRUCTIONS:
                raise TooLarge
        return self._registers[instruction]


def operand(x: Symbol | int) -> tuple[int, int]:
    """A register, and a constant to add to it."""
    return (x.register, 0) if isinstance(x, Symbol) else (0, x)


def value_of(x: Symbol | int) -> int:
    return x.value if isinstance(x, Symbol) else x


class Symbol:
    """It is no `int` and has no hash, so nothing can learn its value without leaving a check.

    Its arithmetic is recorded only once a check or the result needs it.
    """

    __slots__ = ("_register", "_source", "record", "value")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, record: Record, value: int, source: Any = None, register: int = 0) -> None:
        self.record, self.value, self._source, self._register = record, value, source, register

    @property
    def register(self) -> int:
        if not self._register:
            self._register = self.record.add(*self._source)
        return self._register

    def derived(self, op: Op, other: Symbol | int, value: int) -> Symbol:
        return Symbol(self.record, value, (op, self, other))

    def check_within(self, low: int, high: int, origin: Symbol | int = 0) -> None:
        """Note that `low <= self - origin < high`."""
        self.record.add(Op.CHECK, self, origin, low, high - low)

    def __index__(self) -> int:
        """Its plain value. The record then holds for that value alone."""
        self.check_within(self.value, self.value + 1)
        return self.value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Symbol | int):
            return NotImplemented
        is_equal = self.value == value_of(other)
        if other is not self:
            self.check_within(*((0, 1) if is_equal else (1, 2**64)), other)
        return is_equal

    def _is_below(self, other: Symbol | int, margin: int) -> bool:
        is_below = self.value - value_of(other) < margin
        self.check_within(*((-(2**63), margin) if is_below else (margin, 2**63)), other)
        return is_below

    def __lt__(self, other: Symbol | int) -> bool:
        return self._is_below(other, 0)

    def __le__(self, other: Symbol | int) -> bool:
        return self._is_below(other, 1)

    def __gt__(self, other: Symbol | int) -> bool:
        return not self._is_below(other, 1)

    def __ge__(self, other: Symbol | int) -> bool:
        return not self._is_below(other, 0)

    def __bool__(self) -> bool:
        return self != 0

    def __add__(self, other: Symbol | int) -> Symbol:
        if isinstance(other, int) and other == 0:
            return self
        return self.derived(Op.ADD, other, self.value + value_of(other))

    def __sub__(self, other: Symbol | int) -> Symbol:
        return self.derived(Op.SUBTRACT, other, self.value - value_of(other))

    def __rsub__(self, other: int) -> Symbol:
        return -self + other

    def __mul__(self, other: Symbol | int) -> Any:
        if isinstance(other, int) and other in (0, 1):
            return self if other else 0
        if abs(product := self.value * value_of(other)) >= LARGEST // 2:
            raise TooLarge
        return self.derived(Op.MULTIPLY, other, product)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Symbol | int) -> Symbol:
        if self < 0 or other <= 0:
            raise TooLarge
        return self.derived(Op.DIVIDE, other, self.value // value_of(other))

    def __neg__(self) -> Symbol:
        return self * -1

    def __abs__(self) -> Symbol:
        return self if self >= 0 else -self

    def __and__(self, mask: int) -> Symbol:
        return self.derived(Op.AND, mask, self.value & mask)

    def __mod__(self, modulus: int) -> Symbol | int:
        return self & modulus - 1 if modulus.bit_count() == 1 else int(self) % modulus

    def maximum(self, other: Symbol | int) -> Symbol:
        """Unlike `max`, it leaves no check."""
        return self.derived(Op.MAXIMUM, other, max(self.value, value_of(other)))

    def classified(self, range_of: Callable[[int], range]) -> range:
        """The range that holds it, of some that do not overlap."""
        found = range_of(self.value)
        self.check_within(found.start, found.stop)
        return found

    def __repr__(self) -> str:
        return repr(self.value)
