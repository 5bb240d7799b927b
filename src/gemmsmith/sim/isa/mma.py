"""mma.sync: one warp multiplies matrices that are in its registers."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from ..instruction import Array, Instruction, Opcode, Role, Step
from ..lanes import Lanes
from ..tensor_core import FLOAT8, INTEGERS, Unit, multiply_add
from ..wave import Wave
from . import fragments
from .fragments import ACCUMULATORS, ELEMENT_BITS
from .table import INSTRUCTIONS, defines

# For each type of A: its shapes, each with the first architecture that has it.
_SHAPES = {
    "f16": {"m16n8k8": 75, "m16n8k16": 80},
    "bf16": {"m16n8k8": 80, "m16n8k16": 80},
    "tf32": {"m16n8k4": 80, "m16n8k8": 80},
    "f64": {"m8n8k4": 80, "m16n8k4": 90, "m16n8k8": 90, "m16n8k16": 90},
    **{name: {"m8n8k16": 75, "m16n8k16": 80, "m16n8k32": 80} for name in INTEGERS},
    **{name: {"m16n8k16": 89, "m16n8k32": 89} for name in FLOAT8},
}


class Types(NamedTuple):
    result: str
    a: str
    b: str
    saturate: bool

    @classmethod
    def take(cls, op: Opcode) -> Types:
        result, a = op.need(*ACCUMULATORS), op.need(*ELEMENT_BITS)
        b = op.need(*(INTEGERS if a in INTEGERS else FLOAT8 if a in FLOAT8 else (a,)))
        floating = ("f32", "f16") if a in ("f16", *FLOAT8) else ("f32",)
        if result not in (("s32",) if a in INTEGERS else ("f64",) if a == "f64" else floating):
            raise op.unknown()
        return cls(result, a, b, a in INTEGERS and bool(op.take("satfinite")))

    def unit(self, wave: Wave, *, wgmma: bool = False) -> Unit:
        unit = Unit.of(wave.threads.geometry.sm, self.result, self.a, self.b, wgmma=wgmma)
        return unit._replace(saturate=True) if self.saturate else unit


@lru_cache(maxsize=64)
def _form(text: str, target: str) -> tuple[Types, int, int]:
    op = Opcode(text, target)
    op.need_all("sync", "aligned", "row", "col")
    types = Types.take(op)
    op.need(types.result)
    if types.a == "f64":
        op.take("rn")
    shape = op.need(*_SHAPES[types.a])
    op.since(_SHAPES[types.a][shape])
    op.finish()
    rows, depth = map(int, shape[1:].split("n8k"))
    return types, rows, depth


@defines(INSTRUCTIONS, "mma")
def _multiply(ins: Instruction) -> Step:
    types, rows, depth = _form(ins.text, ins.target_name)
    ins.modifiers.clear()
    register, bits = ("f64", 64) if types.a == "f64" else ("b32", 32)
    b_count = 8 * depth * ELEMENT_BITS[types.a] // (32 * bits)
    a_count, c_count = b_count * rows // 8, rows // (8 if types.result == "f16" else 4)
    d_text, a_text, b_text, c_text = ins.operands(4)

    def run(wave: Wave, lanes: Lanes, *values: Array) -> Array:
        lanes.require_whole_warps()
        # The instructions of a batch are laid side by side, as if they were further warps.
        batch = lanes.stack(values).reshape(-1, len(reads), lanes.count)
        registers = batch.transpose(1, 0, 2).reshape(len(reads), -1)
        a = fragments.operand(registers[:a_count], types.a, rows)
        b = fragments.operand(registers[a_count:-c_count], types.b, 8).transpose(0, 2, 1)
        c = fragments.accumulator(registers[-c_count:], types.result, rows)
        d = fragments.accumulator_registers(multiply_add(types.unit(wave), a, b, c))
        d = d.reshape(c_count, -1, lanes.count).transpose(1, 0, 2)
        return lanes.spread(d.reshape(-1, lanes.count))

    reads = ins.sources(a_text, register, a_count) + ins.sources(b_text, register, b_count)
    reads += ins.sources(c_text, register, c_count)
    writes = ins.targets(d_text, register, c_count)
    return ins.step(Role.FUNCTION, run, reads, writes, together=32, batch=ins.text)
