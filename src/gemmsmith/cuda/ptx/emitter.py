"""Walk a traced function, and list the PTX instructions for each operation."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from gemmsmith.cuda.ptx import scalars
from gemmsmith.cuda.ptx.listing import Line, Listing, identifier, register_class
from gemmsmith.cuda.ptx.vectors import Lanes, Packer
from gemmsmith.dtypes import UNSIGNED, DType, bool_, uint64
from gemmsmith.tracer import TraceError, Type
from gemmsmith.tracer.folding import known
from gemmsmith.tracer.ir import Op

TENSOR_MAP = Type(uint64, lanes=16)
"""The type of a parameter that holds a TMA descriptor. Its value is its own address."""
_OF_THREADS = {
    "thread_id": "mov.u32 $out, %tid.x",
    "block_id": "mov.u32 $out, %ctaid.x",
    "block_count": "mov.u32 $out, %nctaid.x",
    "shared": "mov.u32 $out, shared_memory",
    "barrier": "bar.sync 0",
    "exchange_xor": "shfl.sync.bfly.b32 $out, $0, $1, 31, 0xffffffff",
    "exchange_index": "shfl.sync.idx.b32 $out, $0, $1, 31, 0xffffffff",
}


def parameter_name(op: Op) -> str:
    return f"param_{identifier(op.attrs['name'])}"


class _Cut(NamedTuple):
    """A load or store, cut into the widest accesses that its alignment allows. Sizes in bytes."""

    instruction: str
    total: int
    width: int
    word: int

    @staticmethod
    def of(op: Op, type: Type, mask: Lanes) -> _Cut:
        size = type.dtype.itemsize
        total = size * type.lanes
        width = math.gcd(max(op.attrs["align"], size), 16, size if len(mask) > 1 else total)
        word = min(width, max(size, 4))
        vector = f".v{width // word}" if width > word else ""
        name = _memory_type(type.dtype if word == size else UNSIGNED[word])
        return _Cut(f"{op.args[0].type.space}{op.attrs['hint']}{vector}.{name}", total, width, word)

    @property
    def kind(self) -> str:
        return register_class(UNSIGNED[self.word])


class Emitter:
    def __init__(self, arch: int) -> None:
        self.code = Listing(arch)
        self.packer = Packer(self.code)
        self.values: dict[Op, Lanes] = {}

    def block(self, ops: list[Op]) -> None:
        for op in ops:
            usual = self._native if op.opcode in _OF_THREADS else self._arithmetic
            emit = getattr(self, f"_{op.opcode}", usual)
            start = len(self.code.lines)
            self.values[op] = emit(op, *(self.values[arg] for arg in op.args)) or ()
            for line in self.code.lines[start:] if op.origin else ():
                line.origin = line.origin or op.origin

    # Values

    def _parameter(self, op: Op) -> Lanes:
        code, name, dtype = self.code, parameter_name(op), op.type.dtype
        if op.type == TENSOR_MAP:
            return [code.compute("mov.u64", "b64", name)]
        kind = "b16" if dtype is bool_ else register_class(dtype)
        x = code.register(kind, op.attrs["name"])
        code.lines.append(Line(f"ld.param.{_memory_type(dtype)} {x}, [{name}]", (x,), True))
        if dtype is bool_:
            return [code.compute("setp.ne.b16", "pred", x, "0")]
        return [code.compute("cvta.to.global.u64", "b64", x) if op.type.space else x]

    def _constant(self, op: Op) -> Lanes:
        value = op.attrs["value"]
        numbers = value if isinstance(value, tuple) else [value] * op.type.lanes
        if op.type.dtype is bool_:
            return [self.code.compute("setp.ne.b32", "pred", str(x), "0") for x in numbers]
        return [scalars.literal(x, op.type.dtype) for x in numbers]

    def _arithmetic(self, op: Op, *args: Lanes) -> Lanes:
        if op.opcode in ("stack", "call"):
            raise TraceError(f"`{op.opcode}` is for CPU kernels; a GPU kernel cannot use it")
        dtype = op.args[-1].type.dtype
        return [
            scalars.operation(self.code, op.opcode, dtype, *lane)
            for lane in zip(*args, strict=True)
        ]

    def _convert(self, op: Op, x: Lanes) -> Lanes:
        return self.packer.convert(x, op.args[0].type.dtype, op.type.dtype)

    def _bitcast(self, op: Op, x: Lanes) -> Lanes:
        source, dtype = op.args[0].type.dtype, op.type.dtype
        x = [self.code.held(lane, register_class(source)) for lane in x]
        if source.itemsize == dtype.itemsize and (source.kind == "int") != (dtype.kind == "int"):
            return [scalars.extended(self.code, lane, dtype) for lane in x]
        return self.packer.resized(x, source.itemsize, dtype.itemsize, dtype.kind == "int")

    def _vector(self, op: Op, *lanes: Lanes) -> Lanes:
        return [lane for (lane,) in lanes]

    def _splat(self, op: Op, x: Lanes) -> Lanes:
        return list(x) * op.type.lanes

    def _extract(self, op: Op, x: Lanes) -> Lanes:
        return [x[op.attrs["lane"]]]

    def _shuffle(self, op: Op, x: Lanes, y: Lanes) -> Lanes:
        both = [*x, *y]
        return [both[lane] for lane in op.attrs["lanes"]]

    # Memory

    def _offset(self, op: Op, base: Lanes, distance: Lanes) -> Lanes:
        bits = op.type.dtype.bits
        return [self.code.compute(f"add.s{bits}", f"b{bits}", base[0], distance[0])]

    def _load(self, op: Op, base: Lanes, mask: Lanes = ()) -> Lanes:
        dtype, cut = op.type.dtype, _Cut.of(op, op.type, mask)
        words = [self.code.register(cut.kind) for _ in range(cut.total // cut.word)]
        for guard, address, part in self._accesses(op, cut, words, mask):
            text = f"{guard}ld.{cut.instruction} {_braced(part)}, {address}"
            if guard:
                self.code.lines += [Line(f"mov.{cut.kind} {x}, 0", (x,), True) for x in part]
            self.code.lines.append(Line(text, changes=part) if guard else Line(text, part))
        return self.packer.resized(words, cut.word, dtype.itemsize, dtype.kind == "int")

    def _store(self, op: Op, base: Lanes, x: Lanes, mask: Lanes = ()) -> None:
        type = op.args[1].type
        cut = _Cut.of(op, type, mask)
        packed = self.packer.resized(x, type.dtype.itemsize, cut.word)
        words = [self.code.held(word, cut.kind) for word in packed]
        for guard, address, part in self._accesses(op, cut, words, mask):
            self.code.lines.append(Line(f"{guard}st.{cut.instruction} {address}, {_braced(part)}"))

    def _accesses(
        self, op: Op, cut: _Cut, words: Lanes, mask: Lanes
    ) -> Iterator[tuple[str, str, tuple[str, ...]]]:
        """The guard, address and registers of each instruction of a load or store."""
        for start in range(0, cut.total, cut.width):
            guard = f"@{mask[start * len(mask) // cut.total]} " if mask else ""
            address = self._address(op.args[0], op.attrs["offset"] + start)
            part = words[start // cut.word : (start + cut.width) // cut.word]
            yield guard, f"[{address}]", tuple(part)

    def _address(self, base: Op, offset: int = 0) -> str:
        if base.opcode == "offset" and (more := known(base.args[1])) is not None:
            return self._address(base.args[0], offset + more)
        (register,) = self.values[base]
        if abs(offset) >= 2**31:
            return self.code.compute("add.s64", "b64", register, str(offset))
        return f"{register}+{offset}" if offset else register

    def _variable(self, op: Op) -> Lanes:
        kind = register_class(op.type.dtype)
        return [self.code.variable(kind, op.attrs["name"]) for _ in range(op.type.lanes)]

    def _read(self, op: Op, variable: Lanes) -> Lanes:
        copies = [self.code.register(register_class(op.type.dtype)) for _ in variable]
        self._write(op, copies, variable)
        return copies

    def _write(self, op: Op, variable: Lanes, x: Lanes) -> None:
        for destination, source in zip(variable, x, strict=True):
            self.code.copy(destination, source)

    def _native(self, op: Op, *args: Lanes) -> Lanes:
        kind = register_class(op.type.dtype)
        results = tuple(self.code.register(kind) for _ in range(op.type.lanes))

        def operand(match: re.Match[str]) -> str:
            bracket, name = match.groups()
            if name == "out":
                return bracket + ", ".join(results)
            arg, lanes = op.args[int(name)], args[int(name)]
            if bracket == "[" and arg.type.space:
                return "[" + self._address(arg)
            if bracket or len(lanes) > 1:
                lanes = [self.code.held(x, register_class(arg.type.dtype)) for x in lanes]
            return bracket + ", ".join(lanes)

        template = _OF_THREADS.get(op.opcode) or op.attrs["name"].rstrip("; ")
        text = re.sub(r"([\[{]?)\$(out|\d+)", operand, template)
        variables = (arg for arg in op.args if arg.opcode == "variable")
        changes = tuple(register for arg in variables for register in self.values[arg])
        self.code.lines.append(Line(text, results, not op.has_effect, changes=changes))
        return results

    def _await_previous(self, op: Op) -> None:
        """It also lets the next kernel set itself up while this one runs."""
        if self.code.arch >= 90:
            self.code.lines += map(
                Line, ("griddepcontrol.wait", "griddepcontrol.launch_dependents")
            )

    # Control

    def _label(self, op: Op) -> str:
        return self.code.unique(f"${identifier(op.attrs['name'] or op.opcode)}_")

    def _loop(self, op: Op, start: Lanes, stop: Lanes, step: Lanes) -> None:
        code, dtype, label = self.code, op.type.dtype, self._label(op)
        index = code.variable(register_class(dtype), op.attrs["name"] or "i")
        code.copy(index, start[0])
        code.branch(f"{label}_done", scalars.operation(code, "ge", dtype, index, stop[0]))
        code.label(label)
        if op.attrs["unroll"] == 1:
            code.lines.append(Line('.pragma "nounroll"'))
        self.values[op] = [index]
        self.block(op.blocks[0])
        code.copy(index, scalars.operation(code, "add", dtype, index, step[0]))
        code.branch(label, scalars.operation(code, "lt", dtype, index, stop[0]))
        code.label(f"{label}_done")

    def _while(self, op: Op) -> None:
        label, (head, body) = self._label(op), op.blocks
        self.code.label(label)
        self.block(head[:-1])
        (condition,) = self.values[head[-1].args[0]]
        if not body:
            self.code.branch(label, condition)
            return
        self.code.branch(f"{label}_done", f"!{condition}")
        self.block(body)
        self.code.branch(label)
        self.code.label(f"{label}_done")

    def _if(self, op: Op, condition: Lanes) -> None:
        label, (then, otherwise) = self._label(op), op.blocks
        if (settled := known(op.args[0])) is not None:
            self.block(then if settled else otherwise)
            return
        self.code.branch(f"{label}_else" if otherwise else f"{label}_done", f"!{condition[0]}")
        self.block(then)
        if otherwise:
            self.code.branch(f"{label}_done")
            self.code.label(f"{label}_else")
            self.block(otherwise)
        self.code.label(f"{label}_done")


def _memory_type(dtype: DType) -> str:
    if dtype.itemsize == 1:
        return "s8" if dtype.kind == "int" else "u8"
    return f"b{dtype.bits}"


def _braced(registers: Lanes) -> str:
    return registers[0] if len(registers) == 1 else f"{{{', '.join(registers)}}}"
