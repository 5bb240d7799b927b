"""A kernel's instructions and registers, and the clean-ups that make them read well."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gemmsmith.dtypes import DType, bool_

_REGISTER = re.compile(r"%\w+")
_PREFIXES = {"pred": "%p", "b16": "%h", "b32": "%r", "b64": "%rd"}


def register_class(dtype: DType) -> str:
    """PTX has no 8-bit arithmetic, so bytes are kept extended in 16-bit registers."""
    return "pred" if dtype is bool_ else f"b{max(dtype.bits, 16)}"


def identifier(text: str) -> str:
    return re.sub(r"\W", "_", text, flags=re.ASCII)


@dataclass(slots=True)
class Line:
    text: str
    writes: tuple[str, ...] = ()
    """The registers that it replaces outright. It may read any other that it mentions."""
    pure: bool = False
    copies: str | None = None
    """The source, if it only copies a variable to a temporary or back."""
    boundary: bool = False
    """It is a label or a branch."""
    changes: tuple[str, ...] = ()
    """The registers that it may update in place."""
    origin: str = ""

    @property
    def reads(self) -> list[str]:
        mentioned = _REGISTER.findall(self.text)
        for register in self.writes:
            mentioned.remove(register)
        return mentioned

    def rename(self, old: str, new: str) -> None:
        self.text = re.sub(re.escape(old) + r"\b", new, self.text)
        self.writes = tuple(new if register == old else register for register in self.writes)
        self.copies = new if self.copies == old else self.copies


class Listing:
    def __init__(self, arch: int) -> None:
        self.arch = arch
        self.lines: list[Line] = []
        self._counts: Counter[str] = Counter()
        self._classes: dict[str, str] = {}
        self._variables: set[str] = set()

    def register(self, kind: str, name: str = "") -> str:
        prefix = f"%{identifier(name)}_" if name else _PREFIXES[kind]
        register = self.unique(prefix)
        self._classes[register] = kind
        return register

    def variable(self, kind: str, name: str) -> str:
        """A register that is written more than once."""
        register = self.register(kind, f"v_{name}" if name[:1].isdigit() else name or "v")
        self._variables.add(register)
        return register

    def unique(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def compute(self, instruction: str, kind: str, *operands: str) -> str:
        """Add a pure instruction, and give the new register that holds its result."""
        result = self.register(kind)
        self.lines.append(Line(f"{instruction} {', '.join((result, *operands))}", (result,), True))
        return result

    def copy(self, destination: str, source: str) -> None:
        text = f"mov.{self._classes[destination]} {destination}, {source}"
        self.lines.append(Line(text, (destination,), pure=True, copies=source))

    def held(self, operand: str, kind: str) -> str:
        """The operand in a register, for the instructions that take no immediate."""
        return operand if operand.startswith("%") else self.compute(f"mov.{kind}", kind, operand)

    def label(self, name: str) -> None:
        self.lines.append(Line(f"{name}:", boundary=True))

    def branch(self, label: str, guard: str = "") -> None:
        self.lines.append(Line(f"@{guard} bra {label}" if guard else f"bra {label}", boundary=True))

    def text(self) -> str:
        self._drop_dead()
        self._read_variables_in_place()
        self._write_variables_in_place()
        lines = (
            line.text if line.text.endswith(":") else f"    {line.text};" for line in self.lines
        )
        return "\n".join((*self._declarations(), "", *lines))

    def _declarations(self) -> Iterator[str]:
        kinds = {register.rstrip("0123456789"): kind for register, kind in self._classes.items()}
        named: dict[str, list[str]] = {}
        for register, kind in self._classes.items():
            if register.rstrip("0123456789") not in _PREFIXES.values():
                named.setdefault(kind, []).append(register)
        for prefix in _PREFIXES.values():
            if prefix in kinds:
                yield f"    .reg .{kinds[prefix]} {prefix}<{self._counts[prefix]}>;"
        for kind, registers in named.items():
            for start in range(0, len(registers), 8):
                yield f"    .reg .{kind} {', '.join(registers[start : start + 8])};"

    def _drop_dead(self) -> None:
        needed, kept = set(self._variables), []
        for line in reversed(self.lines):
            if not line.pure or not needed.isdisjoint(line.writes):
                needed.update(line.reads)
                kept.append(line)
        self.lines = kept[::-1]

    def _uses(self) -> dict[str, list[int]]:
        uses: dict[str, list[int]] = {}
        for index, line in enumerate(self.lines):
            for register in line.reads:
                uses.setdefault(register, []).append(index)
        return uses

    def _read_variables_in_place(self) -> None:
        """Use a variable itself, not a copy, while nothing can have changed it."""
        uses = self._uses()
        for index, line in enumerate(self.lines):
            if line.copies in self._variables and line.writes[0] not in self._variables:
                variable, temporary = line.copies, line.writes[0]
                between = self.lines[index + 1 : uses[temporary][-1]]
                if not any(_disturbs(other, variable) for other in between):
                    for use in uses[temporary]:
                        self.lines[use].rename(temporary, variable)
        self._drop_dead()

    def _write_variables_in_place(self) -> None:
        """Compute straight into a variable what would only be copied there."""
        uses = self._uses()
        made = {register: i for i, line in enumerate(self.lines) for register in line.writes}
        dropped = set()
        for index, line in enumerate(self.lines):
            source = line.copies
            if source not in made or source in self._variables or uses[source] != [index]:
                continue
            variable, start = line.writes[0], made[source]
            if variable in self._variables and not self._touched(variable, start, index, uses):
                self.lines[start].rename(source, variable)
                dropped.add(index)
        self.lines = [line for index, line in enumerate(self.lines) if index not in dropped]

    def _touched(self, variable: str, start: int, stop: int, uses: dict[str, list[int]]) -> bool:
        between: Sequence[Line] = self.lines[start:stop]
        return any(start < use < stop for use in uses.get(variable, ())) or any(
            _disturbs(line, variable) for line in between
        )


def _disturbs(line: Line, variable: str) -> bool:
    return line.boundary or variable in line.writes or variable in line.changes
