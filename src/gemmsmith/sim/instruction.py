"""What an instruction's definition is given (Opcode, Instruction), and what it gives back."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from .errors import Invalid
from .parser import BITS, Scope, Statement, split_operands
from .slots import STORAGE, Slots, integer

Array = np.ndarray
_ADDRESS = re.compile(r"\[\s*([\w$%]+)\s*(?:\+([^\]]*)|(-[^\]]*))?\]")


class Role(Enum):
    FORMULA = auto()  # run(*values) gives one result, and does nothing else
    FUNCTION = auto()  # run(wave, lanes, *values) gives a list of results, and does nothing else
    EFFECT = auto()  # the same, but it may change the machine
    CONTROL = auto()  # the same, and it decides where and when its lanes go on
    RETRY = auto()  # control that may send its lanes back to itself


@dataclass(slots=True, eq=False)
class Step:
    """A compiled instruction."""

    role: Role
    run: Callable[..., Any]
    reads: Sequence[int]
    writes: Sequence[int]
    line: int
    guard: int | None = None
    negated: bool = False
    together: int = 0  # this many neighbouring threads must reach it before any goes on
    payload: int = 0  # this many of the last reads are only moved, and may hold garbage
    aligned_barrier: bool = False
    jumps: tuple[int, ...] | None = None  # where a branch leads; a return leads nowhere
    batch: str | None = None  # functions that share it can take each other's operands in one call
    wgmma_registers: frozenset[int] = frozenset()  # those it uses in the background
    # Filled in once the whole kernel is known.
    index: int = 0
    watched: bool = False  # it touches a register that some wgmma uses
    plain: bool = False  # a formula with no guard and no watch
    private: bool = False  # no inactive lane will ever read what it writes
    dead: tuple[int, ...] = ()  # the slots that it is the last to use


class Formula(NamedTuple):
    """An instruction that maps each thread's operands, as unsigned bits, to one result."""

    run: Callable[..., Array]
    result: str
    sources: tuple[str, ...]


def number_type(type_: str) -> np.dtype:
    """The NumPy type that reads a slot's bits as the PTX type does, where there is one."""
    if type_ in ("f16", "f32", "f64") or type_[0] == "s":
        return np.dtype(f"{'f' if type_[0] == 'f' else 'i'}{BITS[type_] // 8}")
    return STORAGE[BITS[type_]]


def typed(function: Callable[..., Array], result: str, *sources: str) -> Formula:
    """The formula for a function of numbers, not of bits."""
    views = [number_type(source) for source in sources]
    storage = STORAGE[BITS[result]]
    if number_type(result) == storage and all(view.kind in "ub" for view in views):
        return Formula(function, result, sources)

    def run(*values: Array) -> Array:
        return function(*map(np.ndarray.view, values, views)).view(storage)

    return Formula(run, result, sources)


class Opcode:
    """An opcode whose modifiers are taken one by one. Any that are left make it unknown."""

    def __init__(self, text: str, target: str) -> None:
        self.text, self.target_name = text, target
        self.name, *self.modifiers = text.split(".")

    def unknown(self) -> Invalid:
        return Invalid(f"unknown instruction {self.text[:120]}")

    def take(self, *options: str) -> str | None:
        """Remove and return the first modifier that is one of the options."""
        for modifier in self.modifiers:
            if modifier in options:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def need(self, *options: str) -> str:
        if modifier := self.take(*options):
            return modifier
        raise self.unknown()

    def need_all(self, *modifiers: str) -> None:
        for modifier in modifiers:
            self.need(modifier)

    def ignore(self, *options: str) -> None:
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in options]

    def since(self, sm: int) -> None:
        if int(self.target_name.rstrip("af")) < sm:
            raise Invalid(f"{self.text} needs sm_{sm}, and the target is sm_{self.target_name}")

    def only_sm_90a(self) -> None:
        if self.target_name != "90a":
            raise Invalid(f"{self.text} needs sm_90a, and the target is sm_{self.target_name}")

    def finish(self) -> None:
        if self.modifiers:
            raise self.unknown()


class Address(NamedTuple):
    slot: int
    offset: int

    def of(self, base: Array) -> Array:
        """The addresses, given the slot's values."""
        if self.offset:
            base = base + base.dtype.type(self.offset)
        return base.astype(np.int64)


@dataclass
class Needs:
    """What a kernel asks of the machine, so that it pays for no more."""

    smallest_shared_write: int = 16
    async_proxy: bool = False


class Instruction(Opcode):
    """A statement being compiled: its opcode, and its operands resolved to slots."""

    def __init__(self, statement: Statement, target: str, slots: Slots, needs: Needs) -> None:
        super().__init__(statement.opcode, target)
        self.line, self.scope = statement.line, statement.scope
        self.slots, self.needs = slots, needs
        self.texts = split_operands(statement.operands)

    def operands(self, least: int, most: int | None = None) -> list[str]:
        """The operands, padded with empty text to `most`."""
        most = most or least
        if not least <= len(self.texts) <= most or "" in self.texts:
            count = least if least == most else f"{least} to {most}"
            raise Invalid(f"{self.text} takes {count} operands, separated by commas")
        return self.texts + [""] * (most - len(self.texts))

    def source(self, text: str, type_: str, *, wider: bool = False) -> int:
        return self._fitted(self.slots.value(text, type_, self.scope), text, type_, wider)

    def target(self, text: str, type_: str, *, wider: bool = False) -> int:
        if text == "_":
            return self.slots.new(BITS[type_])
        slot = self.slots.register(text, self.scope)
        if slot is None:
            raise Invalid(f"{text[:60]!r} is not a declared register")
        return self._fitted(slot, text, type_, wider)

    def _fitted(self, slot: int, text: str, type_: str, wider: bool) -> int:
        bits = self.slots.bits[slot]
        if bits != BITS[type_] and not (wider and bits > BITS[type_]):
            raise Invalid(f"{text} has {bits} bits, where {self.text} needs a .{type_}")
        return slot

    def vector(self, text: str, count: int | None = None) -> list[str]:
        """The elements of `{a, b}`. A lone operand counts as a vector of one."""
        braced = text.startswith("{") and text.endswith("}")
        elements = [part.strip() for part in text[1:-1].split(",")] if braced else [text]
        if count is not None and len(elements) != count:
            raise Invalid(f"{self.text} needs a vector of {count}, not of {len(elements)}")
        return elements

    def sources(self, text: str, type_: str, count: int, *, wider: bool = False) -> list[int]:
        return [self.source(part, type_, wider=wider) for part in self.vector(text, count)]

    def targets(self, text: str, type_: str, count: int, *, wider: bool = False) -> list[int]:
        return [self.target(part, type_, wider=wider) for part in self.vector(text, count)]

    def constant(self, text: str, allowed: Sequence[int]) -> int:
        value = integer(text)
        if value not in allowed:
            raise Invalid(f"{self.text} cannot take the constant {value}")
        return value

    def address(self, text: str) -> Address:
        match = _ADDRESS.fullmatch(text)
        if not match:
            raise Invalid(f"expected an address such as [base+4], not {text[:60]!r}")
        slot = self.slots.value(match[1], "u64", self.scope)
        if self.slots.bits[slot] < 32:
            raise Invalid(f"{match[1]} is too narrow for an address")
        offset = 0 if match.lastindex == 1 else integer((match[2] or match[3] or "").strip())
        return Address(slot, offset % 2 ** self.slots.bits[slot])

    def label(self, name: str) -> int:
        scope: Scope | None = self.scope
        while scope:
            if name in scope.labels:
                return scope.labels[name]
            scope = scope.parent
        raise Invalid(f"there is no label {name[:60]!r}")

    def writes_shared(self, size: int) -> None:
        self.needs.smallest_shared_write = min(self.needs.smallest_shared_write, size)

    def step(
        self,
        role: Role,
        run: Callable[..., Any],
        reads: Sequence[int] = (),
        writes: Sequence[int] = (),
        **options: Any,
    ) -> Step:
        return Step(role, run, reads, writes, self.line, **options)

    def nothing(self) -> Step:
        """The step for a hint, or for an ordering that the simulator always keeps."""
        return self.step(Role.FUNCTION, lambda wave, lanes: ())
