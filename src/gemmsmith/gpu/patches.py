"""A thread's small rectangle of a matrix in global memory, in the widest loads that it allows."""

from __future__ import annotations

import math
from functools import reduce
from operator import and_

from gemmsmith.tiles import Matrix
from gemmsmith.tracer import Value, vector

VECTOR_BYTES = 16
Ends = tuple[Value | None, Value | None]
"""The numbers of rows and of columns, or None for an axis that needs no check."""


def load_patch(
    matrix: Matrix, corner: tuple[Value, Value], size: tuple[int, int], end: Ends, run: int
) -> list[Value]:
    """The rows of a rectangle, with zeros from `end` on. `run` must divide the columns."""
    (top, left), (height, width) = corner, size
    run = math.gcd(run, width)

    def piece(*place: Value) -> Value:
        tests = [i < stop for i, stop in zip(place, end, strict=True) if stop is not None]
        return matrix.load(place[0], place[1], run, mask=reduce(and_, tests) if tests else None)

    return [vector([piece(top + i, left + j) for j in range(0, width, run)]) for i in range(height)]


def gather_patch(
    matrix: Matrix,
    corner: tuple[Value, Value],
    size: tuple[int, int],
    end: Ends,
    runs: tuple[int, int],
) -> list[Value]:
    """As `load_patch`, but loading along whichever axis is contiguous. Each has its run."""
    if not matrix.T.has_contiguous_rows:
        return load_patch(matrix, corner, size, end, runs[1])
    columns = load_patch(matrix.T, corner[::-1], size[::-1], end[::-1], runs[0])
    return [vector([column[i] for column in columns]) for i in range(size[0])]
