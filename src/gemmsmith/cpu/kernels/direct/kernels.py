"""Register tiles that read both operands where they lie.

A tile that overhangs the last row or column repeats it, so it needs no other kernel for edges.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gemmsmith.cpu.kernels.arithmetic import Arithmetic
from gemmsmith.cpu.kernels.division import share_of
from gemmsmith.cpu.kernels.product import Product
from gemmsmith.cpu.kernels.task import Task
from gemmsmith.cpu.kernels.vectors import fold_each
from gemmsmith.tiles import SUM_BLOCK, Matrix
from gemmsmith.tiles.matrix import lanes_below
from gemmsmith.tracer import (
    Index,
    Value,
    Variable,
    ceil_div,
    loop,
    maximum,
    minimum,
    select,
    stack,
    when,
)

SPAN = 128
"""The columns whose sums are written out together."""


@dataclass(frozen=True)
class Config:
    arithmetic: Arithmetic
    height: int
    width: int
    """The rows and columns of a tile."""
    stores_sums: bool = False
    """Whether sums go straight to `out`, since they are the result as they are."""


class Sizes(NamedTuple):
    tasks: Index


def by_rows(config: Config, sizes: Sizes, batch: Product, task: Task) -> None:
    """Vectors run along the rows of `b`. It sums in the reproducible order."""
    arithmetic, lanes = config.arithmetic, config.arithmetic.lanes

    with _blocks(config, sizes, batch, task) as (rows, b, sums, columns):

        def tile(j: Value, start: Value, width: int, count: Value | None) -> None:
            places = [(i, v) for i in range(config.height) for v in range(0, width, lanes)]
            totals = {place: Variable(arithmetic.zero()) for place in places}
            with loop(start, minimum(start + SUM_BLOCK, batch.k)) as k:
                b_row = {v: arithmetic.load(b, k, j + v, count) for v in range(0, width, lanes)}
                elements = [row[0, k].splat(lanes) for row in rows]
                for i, v in places:
                    arithmetic.accumulate(totals[i, v], elements[i], b_row[v])
            with when(start > 0):
                for (i, v), total in totals.items():
                    earlier = arithmetic.load(sums[i], 0, j + v, count)
                    total.value = arithmetic.add(earlier, total.value)
            for (i, v), total in totals.items():
                arithmetic.store(sums[i], 0, j + v, total.value, count)

        whole = columns - columns % config.width
        with loop(0, maximum(batch.k, 1), SUM_BLOCK) as start:
            with loop(0, whole, config.width) as j:
                tile(j, start, config.width, None)
            with loop(whole, columns, lanes) as j:
                lanes_below(columns - j, lanes)
                tile(j, start, lanes, columns - j)


def by_dots(config: Config, sizes: Sizes, batch: Product, task: Task) -> None:
    """Vectors run along K, and each sum's lanes are folded together at the end."""
    arithmetic, lanes = config.arithmetic, config.arithmetic.operand_lanes

    with _blocks(config, sizes, batch, task) as (rows, b, sums, columns):
        with loop(0, columns, config.width) as j:
            lines = [b.T.at(minimum(j + i, columns - 1), 0) for i in range(config.width)]
            totals = [[Variable(arithmetic.zero()) for _ in lines] for _ in rows]

            def step(k: Value, count: Value | None) -> None:
                xs = [arithmetic.load(row, 0, k, count) for row in rows]
                for index, line in enumerate(lines):
                    y = arithmetic.load(line, 0, k, count)
                    for x, row_totals in zip(xs, totals, strict=True):
                        arithmetic.accumulate(row_totals[index], x, y)

            whole = batch.k - batch.k % lanes
            with loop(0, whole, lanes) as k:
                step(k, None)
            with when(whole < batch.k):
                step(whole, batch.k - whole)
            for row_sums, row_totals in zip(sums, totals, strict=True):
                row_sums.store(
                    0, j, fold_each([total.value for total in row_totals], arithmetic.add)
                )


class _Block(NamedTuple):
    rows: list[Matrix]
    """Those of `a`, one for each of a tile's."""
    b: Matrix
    sums: list[Matrix]
    """Where those of each row go."""
    columns: Value


@contextmanager
def _blocks(config: Config, sizes: Sizes, batch: Product, task: Task) -> Iterator[_Block]:
    """Repeat the body for a tile's height by up to `SPAN` columns, and write what it sums."""
    arithmetic, height = config.arithmetic, config.height
    sums = Matrix.dense(stack(arithmetic.total, height * SPAN), SPAN)
    count, m = (batch.m, 1) if batch.groups else (batch.count, batch.m)
    down, across = ceil_div(m, height), ceil_div(batch.n, SPAN)

    # Division is slow, so only a task's first unit is found by it, and only if there are others.
    item, top, left = Variable(0), Variable(0), Variable(0)
    units = Variable(count * down * across)
    with when(sizes.tasks > 1):
        first, stop = share_of(task.index, sizes.tasks, units.value)
        item.value, units.value = first // (down * across), stop - first
        left.value, top.value = first // down % across * SPAN, first % down * height

    with loop(units.value):
        product = batch.grouped_row(item.value) if batch.groups else batch.item(item.value)
        i, j = top.value, left.value
        a, b = (x.to(arithmetic.operand) for x in product.operands)
        rows = [minimum(i + row, m - 1) for row in range(height)]
        block = partial(_Block, [a.at(row, 0) for row in rows], b.at(0, j))
        columns = minimum(batch.n - j, SPAN)
        if config.stores_sums:
            yield block([product.out.matrix.at(row, j) for row in rows], columns)
        else:
            yield block([sums.at(row, 0) for row in range(height)], columns)
            lanes = 1 if config.width == 1 else arithmetic.lanes
            finished, out = sums.to(batch.accumulator), product.out.at(i, j)
            out.write_block(finished, minimum(m - i, height), columns, lanes)

        is_last_row, is_last_span = i + height >= m, j + SPAN >= batch.n
        top.value = select(is_last_row, 0, i + height)
        left.value = select(is_last_row, select(is_last_span, 0, j + SPAN), j)
        item.value += (is_last_row & is_last_span).to(item.dtype)
