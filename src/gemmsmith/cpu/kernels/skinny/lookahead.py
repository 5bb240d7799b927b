"""Prefetching for a wide `b`, of which more rows are in use than the hardware can follow."""

from __future__ import annotations

from gemmsmith.cpu.kernels.skinny.config import Config
from gemmsmith.cpu.kernels.vectors import prefetch
from gemmsmith.tiles import Matrix
from gemmsmith.tracer import Cursor, Index, Value, Variable, ceil_div, minimum, round_up, select

UNROLL = 4
"""Rows of `b` in one turn of a tile's loop."""
DISTANCE = 128
"""How many bytes further along the rows the fetched strip lies."""


class Lookahead:
    """Fetches a later strip from within the loops of the tiles that multiply the one at `j`."""

    def __init__(self, config: Config, b: Matrix, j: Value, columns: Value, depth: Value) -> None:
        self._rows_per_turn, self._stride = config.prefetches, b.row_stride
        self._row_bytes = config.width * b.pointer.dtype.itemsize
        span = round_up(columns, config.width)
        column = j + minimum(ceil_div(DISTANCE, self._row_bytes) * config.width, span)
        wraps = column >= span
        self._row = Cursor(b.address(select(wraps, depth, 0), column - select(wraps, span, 0)))
        self._tiles_left = Variable(UNROLL // max(self._rows_per_turn, 1))

    def pace(self) -> Index:
        """Begin a tile. Once the whole strip has been asked for, later tiles stand still."""
        self._tiles_left.value -= 1
        return (self._tiles_left.value >= 0).to(self._tiles_left.dtype) * self._stride

    def fetch(self, pace: Index) -> None:
        for _ in range(self._rows_per_turn):
            prefetch(self._row.pointer, self._row_bytes, level=2)
            self._row.pointer = self._row.pointer.shifted(pace)
