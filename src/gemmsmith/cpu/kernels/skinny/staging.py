"""Copies of small blocks in a thread's scratch, converted and with contiguous rows."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith.cpu.kernels.routine import routine
from gemmsmith.cpu.kernels.skinny.config import Config, Sizes
from gemmsmith.cpu.kernels.task import CACHE_LINE, Task
from gemmsmith.cpu.kernels.vectors import in_vectors, transposed
from gemmsmith.dtypes import DType
from gemmsmith.tiles import Matrix
from gemmsmith.tracer import Index, Value, loop, minimum

LARGEST_SQUARE = 8
"""The side of the squares that `stage` transposes. Larger ones are slow to compile."""


class Buffers(NamedTuple):
    panel: Matrix
    """A strip of `b`."""
    staged: Matrix
    """A block of `a`."""
    sums: Matrix
    partial: Matrix
    """The sums of one `SUM_BLOCK`, until it is complete."""

    @classmethod
    def of(cls, task: Task, config: Config, sizes: Sizes) -> Buffers:
        def matrix(offset: Index, stride: Index, dtype: DType) -> Matrix:
            return Matrix(task.scratch.shifted(offset).cast(dtype), stride, dtype.itemsize)

        operand, total = config.arithmetic.operand, config.arithmetic.total
        return cls(
            panel=matrix(CACHE_LINE, config.width * operand.itemsize, operand),
            staged=matrix(sizes.staged_offset, config.staged_stride, operand),
            sums=matrix(sizes.sums_offset, sizes.sums_stride, total),
            partial=matrix(sizes.partial_offset, sizes.sums_stride, total),
        )


def rows_of_a(config: Config, a: Matrix, buffers: Buffers, rows: Value, depth: Value) -> Matrix:
    """A block of `a` where tiles are to read it: staged, or in place."""
    if not config.staged_stride:
        return a
    stage(a, buffers.staged, rows, depth, config.arithmetic.operand_lanes)
    return buffers.staged


@routine
def stage(source: Matrix, copy: Matrix, rows: Value, columns: Value, lanes: int) -> None:
    """Copy a block to a buffer that has room for whole vectors and whole squares."""
    if source.T.has_contiguous_rows and not source.has_contiguous_rows:
        _stage_by_squares(source.T, copy, rows, columns, min(lanes, LARGEST_SQUARE))
        return
    with loop(rows) as i:
        in_vectors(columns, lanes, lambda j, n: copy.store(i, j, source.load(i, j, lanes, n)))


def _stage_by_squares(source: Matrix, copy: Matrix, rows: Value, columns: Value, side: int) -> None:
    """`source` holds the block's transpose. Columns past the last one repeat it."""
    with loop(0, columns, side) as j:
        lines = [source.at(minimum(j + lane, columns - 1), 0) for lane in range(side)]

        def copy_square(i: Value, count: Value | None) -> None:
            square = [line.load(0, i, side, count) for line in lines]
            for row, values in enumerate(transposed(square)):
                copy.store(i + row, j, values)

        in_vectors(rows, side, copy_square)
