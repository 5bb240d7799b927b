"""How the `pipelined` kernel reaches each operand: where it lies, or through a copy."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gemmsmith.cuda.gpus import Gpu
from gemmsmith.cuda.parts.loaders import Copying
from gemmsmith.cuda.parts.staging import Staging
from gemmsmith.cuda.parts.tiles import CHUNK
from gemmsmith.dtypes import DType, bfloat16, float16, float32, tf32
from gemmsmith.precision import Levels
from gemmsmith.problem import Layout, Problem
from gemmsmith.quant import Format
from gemmsmith.quant.orientation import format_of
from gemmsmith.schedule.rewrites import Wanted
from gemmsmith.schedule.rewrites.copy import Copies, is_copy
from gemmsmith.tiles import Form

NARROWEST_COPY = 4
"""The fewest bytes that `cp.async` moves."""
NARROWED_ON_LOADING = ((float32, float16), (float32, bfloat16))
"""The conversions that a load makes on its way to the stage. Others take a copy."""


@dataclass(frozen=True)
class Operand:
    """A, or the transpose of B: a matrix of `rows` x K."""

    layout: Layout
    levels: Levels
    rows: int
    k: int
    gpu: Gpu

    @property
    def format(self) -> Format | None:
        return format_of(self.layout)

    @property
    def column_major(self) -> bool:
        return is_column_major(self.layout) and not self.format

    @property
    def stage(self) -> DType:
        return float32 if self.levels.stage is tf32 else self.levels.stage

    @property
    def through_registers(self) -> bool:
        return (
            not self.gpu.has("cp.async")
            or self.layout.dtype is not self.stage
            or self.format is not None
        )

    @property
    def line_bytes(self) -> int:
        """The length of a line in memory. A copy's lines are filled with zeros to whole chunks."""
        length = (self.rows if self.column_major else self.k) * self.layout.dtype.itemsize
        return length + (-length % CHUNK if is_copy(self.layout) else 0)

    @property
    def width(self) -> int:
        """The bytes that one access moves. Only `cp.async` can stop short at a line's end."""
        if self.format:
            return CHUNK
        return math.gcd(Form.aligned(self.layout).align, self.line_bytes * self.through_registers)

    @property
    def is_loadable(self) -> bool:
        layout, types = self.layout, (self.levels.memory, self.levels.stage)
        return self.format is not None or (
            layout.is_plain
            and layout.dtype.itemsize in (layout.row_stride, layout.column_stride)
            and (self.width >= NARROWEST_COPY or self.through_registers)
            and (types[0] is types[1] or types in NARROWED_ON_LOADING)
        )

    @property
    def loads_slowly(self) -> bool:
        return not self.format and (self.width < CHUNK or self.layout.dtype is not self.stage)

    def staging(self, shape: tuple[int, int], threads: int, *, wide: bool) -> Staging:
        run, ragged = self.width // self.layout.dtype.itemsize, self.line_bytes % self.width != 0
        return Staging(
            form=Form.aligned(self.layout),
            dtype=self.stage,
            shape=shape,
            column_major=self.column_major,
            copying=Copying(threads, run, ragged),
            through_registers=self.through_registers,
            wide=wide and self.stage.itemsize == 4,
            format=self.format,
        )


def copies(problem: Problem, gpu: Gpu) -> list[Copies]:
    """The fewest copies and, if that differs, every copy that speeds up the loads."""
    needed, helpful = [], []
    for operand in operands_of(problem, gpu):
        wanted = Wanted(_along_k(problem, operand), operand.levels.stage)
        is_needed = not operand.is_loadable or (operand.column_major and wanted.k_contiguous)
        needed.append(wanted if is_needed else None)
        helpful.append(wanted if is_needed or operand.loads_slowly else None)
    return list(dict.fromkeys((a, b) for a, b in (needed, helpful)))


def _along_k(problem: Problem, operand: Operand) -> bool:
    """Whether the kernel must have the operand with K contiguous."""
    return (
        not operand.column_major
        # `ldmatrix` cannot transpose 8-bit elements.
        or operand.stage.itemsize == 1
        # A group starts at any row, which would misalign the chunks of a column.
        or (operand.layout is problem.a and problem.groups is not None)
        # The narrow warps for quantised weights have too few rows to interleave.
        or (operand.stage.itemsize == 4 and bool(problem.encoding))
    )


def storing_along_rows(problem: Problem, gpu: Gpu) -> tuple[bool]:
    """The kernel stores along rows, so it computes a column-major result as its transpose."""
    return (is_column_major(problem.out) and problem.n > 1,)


def operands_of(problem: Problem, gpu: Gpu) -> tuple[Operand, Operand]:
    lhs, rhs, k = problem.precision.lhs, problem.precision.rhs, problem.k
    return (
        Operand(problem.a, lhs, problem.m, k, gpu),
        Operand(problem.b.transposed(), rhs, problem.n, k, gpu),
    )


def is_column_major(layout: Layout) -> bool:
    return layout.row_stride == layout.dtype.itemsize != layout.column_stride
