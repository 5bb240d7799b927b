"""PTX text to kernels: their parameters, declarations and statements, with operands as text."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from .errors import Invalid, PTXError

BITS = {
    "pred": 1,
    **{f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), 16),
    **dict.fromkeys(("f32", "tf32", "f16x2", "bf16x2"), 32),
    "f64": 64,
}
MAX_PARAMETER_BYTES = 32764

_NAME = r"[A-Za-z_$%][\w$]*"
_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?(?:\*/|\Z)', re.S)
_SPACE = re.compile(r"\s*")
_TOP_LEVEL = re.compile(
    rf"""\.version\s+(?P<version>\d+\.\d+)
    | \.target\s+sm_(?P<target>\d{{2,3}}[af]?)\b(?:\s*,\s*\w+)*
    | \.address_size\s+64\b | \.file\b[^\n]* | \.pragma\b[^;]*; | \.section\b[^{{]*\{{[^}}]*\}}
    | (?:\.(?:visible|weak|extern)\s+)?\.(?P<space>global|const)\b(?P<variable>[^;]*);
    | (?:\.(?:visible|weak)\s+)?\.entry\s+(?P<entry>{_NAME})\s*
      (?:\((?P<parameters>[^)]*)\))?(?P<directives>[^{{]*)\{{
    | (?P<shared>(?:\.extern\s+)?\.shared\b[^;]*);""",
    re.X | re.A,
)
_BODY = re.compile(
    rf"""\s*(?:(?P<brace>[{{}}]) | (?P<label>{_NAME})\s*:(?!:) | (?P<location>\.loc\b[^\n]*)
    | (?P<statement>(?:@(?P<guard>!?{_NAME})\s+)?(?P<opcode>[\w.:]++)(?P<operands>[^;]*);))""",
    re.X | re.A,
)
_VARIABLE = re.compile(
    rf"""\s*(?P<extern>\.extern\s+)?\.(?P<space>\w+)\s+(?:\.align\s+(?P<align>\d{{1,6}})\s+)?
    \.(?P<type>\w+)\s+(?:\.ptr\s*(?:\.(?:global|shared|const)\s*)?(?:\.align\s+\d+\s+)?)?
    (?P<name>{_NAME})\s*(?:\[\s*(?P<count>\d{{0,9}})\s*\]\s*)?""",
    re.X | re.A,
)
_DECLARED = re.compile(rf"(?<![.\w]){_NAME}", re.A)
_SPACES = {"const": "constant memory", "global": "a module-level variable"}
_REGISTER = re.compile(rf"\s*({_NAME})\s*(?:<(\d{{1,9}})>\s*)?", re.A)
_DIRECTIVE = re.compile(r"\.(\w+)((?:\s+\d{1,9}(?:\s*,\s*\d{1,9}){0,2})?)\s*|\.pragma[^;]*;", re.A)
_OPERAND = re.compile(r"\s*(\[[^\]]*\]|\{[^}]*\}|[^,\[{]*)\s*(,|\Z)")
_COUNTED_DIRECTIVES = {
    *("maxntid", "reqntid", "minnctapersm", "maxnreg", "reqnctapercluster", "maxclusterrank")
}


class Parameter(NamedTuple):
    """A kernel's parameter, and where it lies in the block of all of them."""

    name: str
    offset: int
    size: int
    type: str


class Variable(NamedTuple):
    name: str
    type: str
    size: int
    align: int
    extern: bool


@dataclass(eq=False)
class Scope:
    """The names declared between one pair of braces."""

    parent: "Scope | None" = None
    registers: dict[str, int] = field(default_factory=dict)  # name: bits
    families: dict[str, tuple[int, int]] = field(default_factory=dict)  # prefix: count, bits
    labels: dict[str, int] = field(default_factory=dict)  # name: index of the next statement

    def register_bits(self, name: str) -> int | None:
        if name in self.registers:
            return self.registers[name]
        prefix = name.rstrip("0123456789")
        if prefix in self.families and 0 < len(name) - len(prefix) < 10:
            count, bits = self.families[prefix]
            if int(name[len(prefix) :]) < count:
                return bits
        return None


class Statement(NamedTuple):
    line: int
    guard: str | None
    opcode: str
    operands: str
    scope: Scope


@dataclass(eq=False)
class Kernel:
    name: str
    line: int
    target: str  # "80", "90a"
    shared: list[Variable]
    unsupported: dict[str, str]  # name: what it is. Each is refused only where it is used
    parameters: list[Parameter] = field(default_factory=list)
    directives: dict[str, tuple[int, ...]] = field(default_factory=dict)
    statements: list[Statement] = field(default_factory=list)
    labelled: set[int] = field(default_factory=set)


def split_operands(text: str) -> list[str]:
    """Split at the commas that are outside brackets and braces."""
    if "[" not in text and "{" not in text:
        return [part.strip() for part in text.split(",")] if text.strip() else []
    operands, position = [], 0
    while match := _OPERAND.match(text, position):
        operands.append(match[1].strip())
        if not match[2]:
            return operands
        position = match.end()
    raise Invalid(f"cannot read the operands {_excerpt(text)}")


@lru_cache(maxsize=32)
def parse(text: str) -> dict[str, Kernel]:
    """A module's kernels by name."""
    parser = _Parser(text)
    try:
        return parser.module()
    except Invalid as error:
        raise PTXError(str(error), parser.line) from None


def find_kernel(text: str, entry: str | None) -> Kernel:
    if not isinstance(text, str):
        raise TypeError(f"ptx must be text, not {type(text).__name__}")
    kernels = parse(text)
    if entry is None and len(kernels) == 1:
        return next(iter(kernels.values()))
    if entry not in kernels:
        raise PTXError(f"entry must be one of {list(kernels)}, not {entry!r}", 1)
    return kernels[entry]


def _excerpt(text: str) -> str:
    return repr(text.strip().partition("\n")[0][:60])


def _blank(comment: re.Match[str]) -> str:
    return " " + "\n" * comment[0].count("\n")


def _variable(text: str, space: str) -> Variable:
    match = _VARIABLE.fullmatch(text)
    if not match or match["space"] != space or BITS.get(match["type"], 0) < 8:
        raise Invalid(f"cannot read the .{space} declaration {_excerpt(text)}")
    item = BITS[match["type"]] // 8
    align = int(match["align"] or item)
    if align.bit_count() != 1:
        raise Invalid(f"an alignment must be a power of two, not {align}")
    count = 1 if match["count"] is None else int(match["count"] or 0)
    return Variable(match["name"], match["type"], item * count, align, bool(match["extern"]))


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = _COMMENT.sub(_blank, text.removeprefix("\ufeff"))
        self.position = 0
        self.line = 1

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def skip_space(self) -> bool:
        """Move to the next word, if there is one."""
        space = _SPACE.match(self.text, self.position)
        assert space
        if space.end() == len(self.text):
            return False
        self.move_to(space.end())
        return True

    def unreadable(self) -> Invalid:
        if not self.skip_space():
            return Invalid("the text ends inside a kernel")
        rest = _excerpt(self.text[self.position :])
        if ".func" in rest:
            return Invalid(f"function calls are not supported; inline or remove {rest}")
        return Invalid(f"cannot read {rest}")

    def module(self) -> dict[str, Kernel]:
        kernels: dict[str, Kernel] = {}
        shared: list[Variable] = []
        unsupported: dict[str, str] = {}
        version = target = None
        while self.skip_space():
            match = _TOP_LEVEL.match(self.text, self.position)
            if not match:
                raise self.unreadable()
            version, target = match["version"] or version, match["target"] or target
            if match["shared"]:
                shared.append(_variable(match["shared"], "shared"))
            if match["space"]:
                names = _DECLARED.findall(match["variable"].partition("=")[0])
                unsupported |= dict.fromkeys(names, _SPACES[match["space"]])
            if not match["entry"]:
                self.move_to(match.end())
                continue
            if not (version and target):
                raise Invalid(".version and .target must come before the first kernel")
            if match["entry"] in kernels:
                raise Invalid(f"{match['entry']} is defined twice")
            kernel = Kernel(match["entry"], self.line, target, [*shared], unsupported)
            kernels[kernel.name] = kernel
            self.parameters(kernel, match)
            self.directives(kernel, match)
            self.body(kernel)
        if not kernels:
            raise Invalid("the text has no .entry")
        return kernels

    def parameters(self, kernel: Kernel, header: re.Match[str]) -> None:
        if not (header["parameters"] or "").strip():
            return
        end, start = 0, header.start("parameters")
        for text in header["parameters"].split(","):
            self.move_to(start + len(text) - len(text.lstrip()))
            variable = _variable(text, "param")
            offset = end + -end % variable.align
            kernel.parameters.append(Parameter(variable.name, offset, variable.size, variable.type))
            end, start = offset + variable.size, start + len(text) + 1
            if end > MAX_PARAMETER_BYTES:
                raise Invalid(f"parameters may take at most {MAX_PARAMETER_BYTES} bytes")

    def directives(self, kernel: Kernel, header: re.Match[str]) -> None:
        self.move_to(header.start("directives"))
        while self.skip_space() and self.position < header.end("directives"):
            match = _DIRECTIVE.match(self.text, self.position, header.end("directives"))
            if not match:
                raise self.unreadable()
            name, values = match[1], tuple(map(int, re.findall(r"\d+", match[2])))
            known = name in _COUNTED_DIRECTIVES if values else name == "explicitcluster"
            if not known or 0 in values:
                raise self.unreadable()
            kernel.directives[name] = values
            self.move_to(match.end())
        self.move_to(header.end())

    def body(self, kernel: Kernel) -> None:
        scope: Scope | None = Scope()
        while scope:
            match = _BODY.match(self.text, self.position)
            if not match:
                raise self.unreadable()
            self.move_to(match.start(match.lastgroup or 0))
            brace, label, _, _, guard, opcode, operands = match.groups()
            if opcode and (guard or opcode[0] != "."):
                kernel.statements.append(Statement(self.line, guard, opcode, operands, scope))
            elif opcode:
                _declare(kernel, scope, opcode, operands)
            elif label:
                if label in scope.labels:
                    raise Invalid(f"the label {label} is defined twice")
                scope.labels[label] = len(kernel.statements)
                kernel.labelled.add(len(kernel.statements))
            elif brace:
                scope = Scope(scope) if brace == "{" else scope.parent
            self.move_to(match.end())


def _declare(kernel: Kernel, scope: Scope, directive: str, rest: str) -> None:
    if directive in (".shared", ".extern"):
        kernel.shared.append(_variable(directive + rest, "shared"))
    elif match := re.fullmatch(r"\.reg\s*\.(\w+)\s(.*)", directive + rest, re.S):
        if match[1] not in BITS:
            raise Invalid(f"a register cannot have the type .{match[1]}")
        for text in match[2].split(","):
            register = _REGISTER.fullmatch(text)
            if not register:
                raise Invalid(f"cannot read the register name {_excerpt(text)}")
            if register[2]:
                scope.families[register[1]] = int(register[2]), BITS[match[1]]
            else:
                scope.registers[register[1]] = BITS[match[1]]
    elif directive != ".pragma":
        raise Invalid(f"the directive {directive} is not supported")
