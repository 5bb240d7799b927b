"""Copying a tile between an array and a buffer whose rows are contiguous."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from gemmsmith.cpu.kernels.vectors import in_vectors, transposed
from gemmsmith.cpu.target import Target
from gemmsmith.dtypes import DType
from gemmsmith.tiles import Matrix
from gemmsmith.tracer import Index, Value, ceil_div, loop, minimum

Store = Callable[[Index, Index, Value, "Index | None"], None]
"""Takes a row, a column, a vector, and how many of its lanes are in range."""
PER_TILE, PER_ROW = 30, 3
"""Cycles of bookkeeping."""


class Move(NamedTuple):
    way: Literal["rows", "from columns", "to columns", "elements"]
    """The array runs along the tile's rows, or down its columns, or it is of no help."""
    lanes: int

    def cycles(self, rows: int, columns: int) -> float:
        vectors = ceil_div(columns, self.lanes)
        if self.way in ("rows", "elements"):
            return PER_TILE + rows * (PER_ROW + 1.5 * vectors)
        per_square = self.lanes * (self.lanes.bit_length() + 1.5) + 10
        return PER_TILE + ceil_div(rows, self.lanes) * vectors * per_square


def lanes_for(target: Target, *types: DType) -> int:
    return max(2, min(16, target.vector_bytes // max(dtype.itemsize for dtype in types)))


def move(how: Move, source: Matrix, store: Store, rows: Value, columns: Value) -> None:
    lanes = how.lanes
    if how.way == "elements":
        with loop(rows) as i:
            with loop(columns) as j:
                store(i, j, source[i, j], None)
    elif how.way == "rows":
        with loop(rows) as i:
            in_vectors(columns, lanes, lambda j, n: store(i, j, source.load(i, j, lanes, n), n))
    elif how.way == "from columns":
        with loop(0, columns, lanes) as left:
            with loop(0, rows, lanes) as top:
                _square(lanes, source.T, store, (left, top), (columns, rows))
    else:
        with loop(0, columns, lanes) as left:
            with loop(0, rows, lanes) as top:
                _square(lanes, source, store, (top, left), (rows, columns))


def _square(
    lanes: int,
    source: Matrix,
    store: Store,
    corner: tuple[Value, Value],
    shape: tuple[Value, Value],
) -> None:
    """Give `store` a square of the transpose of `source`.

    At an edge the last line stands in for those past it, so it is stored after them.
    """
    (top, left), (rows, columns) = corner, shape
    lines = [
        source.load(minimum(top + i, rows - 1), left, lanes, columns - left) for i in range(lanes)
    ]
    for j, line in reversed(list(enumerate(transposed(lines)))):
        store(minimum(left + j, columns - 1), top, line, rows - top)
