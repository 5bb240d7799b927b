"""The micro-kernel for Intel's AMX, whose eight registers each hold 16 rows of 16 words.

Four hold a square of 32 by 32 sums, two hold rows of `a`, and two hold rows of a panel. Nothing
can be masked, so both operands are always packed, and filled with zeros to a multiple of 16 words.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from gemmsmith.cpu.kernels.packed.config import Config
from gemmsmith.cpu.kernels.packed.microkernel import Strip
from gemmsmith.cpu.kernels.packed.multipliers import TileDot
from gemmsmith.cpu.kernels.routine import routine
from gemmsmith.dtypes import bfloat16, int8, int64, uint8
from gemmsmith.tracer import Index, Pointer, Value, constant, loop, native, otherwise, stack, when

SIDE = TileDot.words_at_once
# The numbers of the registers, by where each starts in the square.
SUMS = {(0, 0): 0, (0, SIDE): 1, (SIDE, 0): 2, (SIDE, SIDE): 3}
LHS = {0: 4, SIDE: 5}
RHS = {0: 6, SIDE: 7}


@routine
def multiply_strip(config: Config, strip: Strip) -> None:
    totals, panel_row_bytes = strip.sums.totals, 4 * config.columns
    with loop(0, strip.columns, config.columns) as column:
        with when(strip.is_first):
            for register in SUMS.values():
                instruction("tilezero", register)
        with otherwise():
            for (i, j), register in SUMS.items():
                _move("tileloadd64", register, totals.address(i, column + j), totals.row_stride)

        panel = strip.b.address(0, column).cast(config.multiplier.word)
        next_rows = strip.ahead[0]
        paths = [next_rows.path(column // SIDE + half) for half in (0, 1)]
        with loop(0, strip.words, SIDE) as k:
            for path in paths:
                next_rows.fetch(path, k)
            for (i, j), register in SUMS.items():
                # Registers are not renamed, so each is loaded only just before it is needed.
                if j == 0:
                    _move("tileloadd64", LHS[i], strip.a.address(i, k), strip.a.row_stride)
                if i == 0:  # This form of the load leaves `a` in L1.
                    _move("tileloaddt164", RHS[j], panel + k * config.columns + j, panel_row_bytes)
                instruction(_product_name(config), register, LHS[i], RHS[j])

        for (i, j), register in SUMS.items():
            _move("tilestored64", register, totals.address(i, column + j), totals.row_stride)


@contextmanager
def registers(config: Config) -> Iterator[None]:
    """Shape the registers, if they are used, and free them again for cheap context switches."""
    if not config.uses_amx:
        yield
        return
    palette, row_bytes, rows = [1, *[0] * 15], [4 * SIDE, 0] * 8 + [0] * 16, [SIDE] * 8 + [0] * 8
    shapes = stack(uint8, 64)
    shapes.store(constant(palette + row_bytes + rows, uint8))
    instruction("ldtilecfg", shapes)
    yield
    instruction("tilerelease")


def instruction(name: str, *operands: int | Pointer | Value) -> None:
    """An integer operand is a register's number."""
    native(f"llvm.x86.{name}", *(constant(x, int8) if isinstance(x, int) else x for x in operands))


def _move(name: str, register: int, address: Pointer, row_stride: Index) -> None:
    instruction(name, register, address, constant(0, int64) + row_stride)


def _product_name(config: Config) -> str:
    types = config.multiplier.lhs, config.multiplier.rhs
    if bfloat16 in types:
        return "tdpbf16ps"
    return "tdpb{}{}d".format(*("s" if dtype is int8 else "u" for dtype in types))
