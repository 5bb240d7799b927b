"""Which tile of the result a block computes."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith.gpu.arguments import batch_position
from gemmsmith.tracer import Index, Value, ceil_div, minimum


class Tile(NamedTuple):
    position: list[Value]
    """Its matrix's place in the batch."""
    row: Value
    column: Value


def grouped_order(
    index: Value,
    size: tuple[Value, Value],
    tile: tuple[int, int],
    batch_rank: int,
    group: Index = 8,
) -> Tile:
    """The `index`-th tile, walking `group` rows of tiles at a time, column by column.

    Tiles that run at the same time then share their rows of A and columns of B in L2. The last
    group of a matrix may be short.
    """
    rows, columns = ceil_div(size[0], tile[0]), ceil_div(size[1], tile[1])
    position = []
    if batch_rank:
        position = batch_position(index // (rows * columns), batch_rank)
        index = index % (rows * columns)
    group = minimum(group, rows)
    first_row = index // (group * columns) * group
    height = minimum(rows - first_row, group)
    within = index - first_row * columns
    column = within // height
    return Tile(position, (first_row + within - column * height) * tile[0], column * tile[1])
