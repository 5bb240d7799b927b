"""How the skinny kernels cut a result into blocks, and a block's rows into tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gemmsmith.cpu.kernels.division import share_of
from gemmsmith.cpu.kernels.product import Product
from gemmsmith.cpu.kernels.skinny.config import Config, Sizes
from gemmsmith.cpu.kernels.task import Task
from gemmsmith.dtypes import int64
from gemmsmith.tiles import Matrix
from gemmsmith.tracer import (
    Index,
    Value,
    Variable,
    ceil_div,
    loop,
    loop_while,
    minimum,
    round_up,
    select,
)


@contextmanager
def blocks_of(task: Task, config: Config, sizes: Sizes, batch: Product) -> Iterator[Product]:
    """Repeat the body for each block of a task."""
    # The grid was planned for the widest of a range, whose units are shared out evenly here.
    grid = sizes.grid
    unit_columns = round_up(ceil_div(batch.n, grid.units_per_row), math.lcm(config.width, 16))
    grid = grid._replace(unit_columns=unit_columns, units_per_row=ceil_div(batch.n, unit_columns))
    units = batch.count * grid.row_blocks * grid.units_per_row
    first, stop = share_of(task.index, sizes.tasks, units)
    unit = Variable(first)
    with loop_while(lambda: unit.value < stop):
        band, across = unit.value // grid.units_per_row, unit.value % grid.units_per_row
        units = minimum(grid.units_per_row - across, grid.units_per_block)
        units = minimum(units, stop - unit.value)
        unit.value += units

        product, row_block = batch.item(band // grid.row_blocks), band % grid.row_blocks
        row, next_row = (product.m * (row_block + i) // grid.row_blocks for i in (0, 1))
        shift = columns_to_line(product.b, sizes)
        column = select(across > 0, across * grid.unit_columns + shift, 0)
        next_column = minimum((across + units) * grid.unit_columns + shift, product.n)
        block = product.part(row, column, next_row - row, next_column - column)
        yield block.to(config.arithmetic.operand)


def columns_to_line(b: Matrix, sizes: Sizes) -> Value:
    """How many columns come before the first that starts a cache line, where that matters."""
    return (-b.pointer.address.to(int64) & sizes.line_mask) // b.pointer.dtype.itemsize


def for_each_tile(
    config: Config, rows: Value, body: Callable[[Value, int], None], first: Index = 0
) -> None:
    """Call `body(row, height)` for tiles that cover `rows` exactly, the taller ones first."""
    height = config.heights[0]
    short_rows = (round_up(rows, height) - rows) * (height - 1)
    with loop(first, rows - short_rows, height) as row:
        body(row, height)
    if len(config.heights) > 1:
        with loop(rows - short_rows, rows, height - 1) as row:
            body(row, height - 1)
