"""How types, constants and instructions are spelled in LLVM IR."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from gemmsmith.cpu.target import Target
from gemmsmith.dtypes import DType, bool_, float32, float64
from gemmsmith.tracer.ir import Function, Type

FLOATS = {float32: "float", float64: "double"}


class Typed(NamedTuple):
    """A register or a constant. It prints with its type, as most instructions want it."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def element(dtype: DType) -> str:
    """Narrow floats are held as integers, so that LLVM never calls a library to convert one."""
    return "i1" if dtype is bool_ else FLOATS.get(dtype, f"i{dtype.bits}")


def spell(type: Type) -> str:
    if type.space or not type.lanes:
        return "ptr" if type.space else "void"
    return vector_of(element(type.dtype), type.lanes)


def suffix(type: Type) -> str:
    """The ending that picks one overload of an intrinsic."""
    scalar = f"f{type.dtype.bits}" if type.dtype in FLOATS else element(type.dtype)
    return scalar if type.lanes == 1 else f"v{type.lanes}{scalar}"


def literal(value: Any, type: Type) -> Typed:
    """A number in every lane, or a tuple with a number for each."""

    def number(item: Any) -> str:
        if type.dtype in FLOATS:
            return "0x" + struct.pack(">d", item).hex()
        return str(int(item))

    scalar = element(type.dtype)
    if type.lanes == 1:
        return Typed(scalar, number(value))
    if not isinstance(value, tuple):
        return Typed(spell(type), f"splat ({scalar} {number(value)})")
    return Typed(spell(type), "<" + ", ".join(f"{scalar} {number(item)}" for item in value) + ">")


@dataclass
class Module:
    """What the functions of one kernel share."""

    target: Target
    globals: dict[str, str] = field(default_factory=dict)
    """Declarations and helper functions, by name."""
    functions: dict[Function, str] = field(default_factory=dict)


class Writer:
    """The instructions of one function."""

    def __init__(self, module: Module) -> None:
        self.module, self.target = module, module.target
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.block = "entry"
        self._numbers = count()

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def let(self, type: str, instruction: str) -> Typed:
        result = Typed(type, self.fresh("%v"))
        self.lines.append(instruction if type == "void" else f"{result.name} = {instruction}")
        return result

    def begin(self, label: str) -> None:
        self.block = label
        self.lines.append(f"{label}:")

    def allocate(self, type: str) -> Typed:
        slot = Typed("ptr", self.fresh("%slot"))
        self.entry.append(f"{slot.name} = alloca {type}")
        return slot

    def cast(self, instruction: str, x: Typed, type: str) -> Typed:
        return x if x.type == type else self.let(type, f"{instruction} {x} to {type}")

    def binary(self, instruction: str, x: Typed, y: Typed) -> Typed:
        return self.let(x.type, f"{instruction} {x}, {y.name}")

    def compare(self, instruction: str, x: Typed, y: Typed, lanes: int) -> Typed:
        return self.let(vector_of("i1", lanes), f"{instruction} {x}, {y.name}")

    def select(self, mask: Typed, x: Typed, y: Typed) -> Typed:
        return self.let(x.type, f"select {mask}, {x}, {y}")

    def call(self, type: str, name: str, *args: Typed) -> Typed:
        """Call an intrinsic or a C function, and declare it unless the module defines it."""
        types = ", ".join(arg.type for arg in args)
        self.module.globals.setdefault(name, f'declare {type} @"{name}"({types})')
        return self.let(type, f'call {type} @"{name}"({", ".join(map(str, args))})')
