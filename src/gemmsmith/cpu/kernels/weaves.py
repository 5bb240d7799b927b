"""Matrices of a few long rows that are interleaved in memory, as the coordinates of points are.

They move in whole vectors, which are parted or interleaved in registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gemmsmith.cpu.kernels import costs
from gemmsmith.cpu.kernels.arithmetic import Arithmetic
from gemmsmith.cpu.kernels.rounding import EXACT
from gemmsmith.cpu.kernels.vectors import interleaved, parted, shuffles_to_part
from gemmsmith.problem import Layout, Problem
from gemmsmith.tiles import Matrix, Output
from gemmsmith.tracer import Value


class Weave(NamedTuple):
    """The strides are in elements."""

    rows: int
    row_stride: int
    column_stride: int

    @staticmethod
    def of(layout: Layout, rows: int, arithmetic: Arithmetic) -> Weave | None:
        size = layout.dtype.itemsize
        if layout.row_stride % size or layout.column_stride % size:
            return None
        row, column = layout.row_stride // size, layout.column_stride // size
        is_within = (row > 0 or rows == 1) and 0 <= (rows - 1) * row < column
        has_cheap_shuffles = arithmetic.operand.itemsize >= 4
        is_woven = is_within and 1 < column <= EXACT and has_cheap_shuffles
        return Weave(rows, row, column) if is_woven else None

    @property
    def has_gaps(self) -> bool:
        return self.column_stride > self.rows

    def load(self, matrix: Matrix, lanes: int, count: Value | None) -> list[Value]:
        """The first vector of each row. Without a `count`, any gap after it is read too."""
        depth = (self.rows - 1) * self.row_stride + 1
        reach = None if count is None else (count - 1) * self.column_stride + depth
        starts = range(0, self.column_stride * lanes, lanes)
        rows = parted([_flat(matrix).load(0, i, lanes, _less(reach, i)) for i in starts])
        return [rows[i * self.row_stride] for i in range(self.rows)]

    def cycles(self, arithmetic: Arithmetic) -> float:
        """For a vector of every row."""
        step = self.column_stride
        return (step + shuffles_to_part(step) / 2) * arithmetic.registers


def has_woven_result(problem: Problem, arithmetic: Arithmetic) -> bool:
    weave = Weave.of(problem.out, problem.m, arithmetic)
    return weave is not None and not weave.has_gaps


def write_woven(out: Output, totals: Sequence[Value], count: Value | None) -> None:
    """Finish the first vector of every row of a result that has no gaps."""
    lanes, reach = totals[0].lanes, None if count is None else count * len(totals)
    results = [out.results(i, 0, x, count) for i, x in enumerate(totals)]
    for i, values in enumerate(interleaved(results)):
        _flat(out.matrix).store(0, i * lanes, values, _less(reach, i * lanes))


def writing_cycles(problem: Problem, arithmetic: Arithmetic, lanes: int) -> float:
    """The cost of finishing a vector of every row, woven or not."""
    cycles = problem.m * costs.writing_cycles(problem, lanes)
    if has_woven_result(problem, arithmetic):
        cycles -= problem.m * costs.vector_cycles(problem.out, lanes)
        cycles += Weave(problem.m, 1, problem.m).cycles(arithmetic)
    return cycles


def _flat(matrix: Matrix) -> Matrix:
    """Its first row is then all the memory that follows."""
    return replace(matrix, column_stride=matrix.pointer.dtype.itemsize)


def _less(count: Value | None, used: int) -> Value | None:
    return None if count is None else count - used
