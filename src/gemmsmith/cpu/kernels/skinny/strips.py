"""The skinny kernel whose vectors run along the rows of `b` and of the result.

A tile adds outer products: elements of `a`, each repeated in all lanes, times a strip of `b` a few
vectors wide. Unless it `spreads`, it sums in the reproducible order, whatever its block sizes.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gemmsmith.cpu.kernels.product import Product
from gemmsmith.cpu.kernels.skinny.blocks import Block, blocks_of, columns_to_line, for_each_tile
from gemmsmith.cpu.kernels.skinny.config import Config, Sizes
from gemmsmith.cpu.kernels.skinny.lookahead import UNROLL, Lookahead
from gemmsmith.cpu.kernels.skinny.staging import Buffers, rows_of_a, stage
from gemmsmith.cpu.kernels.task import Task
from gemmsmith.tiles import SUM_BLOCK, Matrix
from gemmsmith.tracer import (
    Index,
    Pointer,
    Value,
    Variable,
    loop,
    loop_while,
    maximum,
    minimum,
    select,
    when,
)

SWEEP_DEPTH = 8
"""How many rows of `b` a sweep reads side by side. With more, they evict each other from L1."""


def strips(config: Config, sizes: Sizes, batch: Product, task: Task) -> None:
    buffers = Buffers.of(task, config, sizes)
    with blocks_of(task, config, sizes, batch) as block:
        done = Variable(0)
        with loop_while(lambda: done.value < block.columns):
            part = _next_part(config, sizes, block, done.value)
            done.value += part.columns
            in_out = (part.columns % config.width == 0) & (sizes.sums_in_out != 0)
            sums = buffers.sums
            if config.stores_sums:
                sums = _either(in_out, part.out.matrix, sums)
            _multiply(config, sizes, part, buffers._replace(sums=sums))
            with when(~in_out):
                finished = sums.to(batch.accumulator)
                part.out.write_block(finished, part.rows, part.columns, config.arithmetic.lanes)


def _multiply(config: Config, sizes: Sizes, block: Block, buffers: Buffers) -> None:
    """Put a block's sums in `buffers.sums`, which has room for whole tiles."""
    with loop(0, maximum(block.k, 1), sizes.depth) as k:
        a, b = _spread_step(block, k) if config.spreads else (block.a.at(0, k), block.b.at(k, 0))
        depth = minimum(block.k - k, sizes.depth)
        a = rows_of_a(config, a, buffers, block.rows, depth)
        chain, continues = _either(k < SUM_BLOCK, buffers.sums, buffers.partial), k % SUM_BLOCK != 0

        swept: Index = 0
        if config.sweeps:
            swept = select(depth == SWEEP_DEPTH, block.columns - block.columns % config.width, 0)
            with when(~continues):
                config.arithmetic.clear(chain, block.rows, swept)
            with when(swept > 0):
                _sweep(config, a, b, chain, swept)
        with loop(swept, block.columns, config.width) as j:
            ahead = Lookahead(config, b, j, block.columns, depth)
            strip = _Strip(config, a, chain.at(0, j), depth, continues, ahead)
            strip.multiply(b.at(0, j), buffers.panel, block.rows, block.columns - j)

        ends_chain = ((k + depth) % SUM_BLOCK == 0) | (k + depth == block.k)
        with when(ends_chain & (k >= SUM_BLOCK)):
            config.arithmetic.add_block(buffers.sums, buffers.partial, block.rows, block.columns)


class _Strip(NamedTuple):
    """A tile's width of a block, for one step along K."""

    config: Config
    a: Matrix
    sums: Matrix
    depth: Value
    continues: Value
    """Whether the sums go on from what `sums` holds, rather than from zero."""
    ahead: Lookahead

    def multiply(self, b: Matrix, panel: Matrix, rows: Value, columns: Value) -> None:
        """The first tile reads `b` from memory, and leaves it in the panel for the others."""
        config, done = self.config, Variable(0)
        if b.has_contiguous_rows and not config.sweeps:
            with when(columns >= config.width):
                self._tile(0, config.heights[0], b, keep=panel if len(config.heights) > 1 else None)
                done.value = config.heights[0]
        with when(done.value == 0):
            stage(b, panel, self.depth, minimum(columns, config.width), config.arithmetic.lanes)
        for_each_tile(config, rows, lambda row, height: self._tile(row, height, panel), done.value)

    def _tile(self, row: Index, height: int, b: Matrix, keep: Matrix | None = None) -> None:
        arithmetic, lanes = self.config.arithmetic, self.config.arithmetic.lanes
        a, sums = self.a.at(row, 0), self.sums.at(row, 0)
        columns = range(0, self.config.width, lanes)
        totals = {(i, j): Variable(arithmetic.zero()) for i in range(height) for j in columns}
        with when(self.continues):
            for (i, j), total in totals.items():
                total.value = arithmetic.load(sums, i, j)

        def step(k: Value) -> None:
            b_row = {j: arithmetic.load(b, k, j) for j in columns}
            if keep is not None:
                for j in columns:
                    arithmetic.store(keep, k, j, b_row[j])
            for i in range(height):
                element = a[i, k].splat(lanes)
                for j in columns:
                    arithmetic.accumulate(totals[i, j], element, b_row[j])

        unrolled, pace = self.depth - self.depth % UNROLL, self.ahead.pace()
        with loop(0, unrolled, UNROLL) as k:
            self.ahead.fetch(pace)
            for offset in range(UNROLL):
                step(k + offset)
        with loop(unrolled, self.depth) as k:
            step(k)
        for (i, j), total in totals.items():
            arithmetic.store(sums, i, j, total.value)


def _sweep(config: Config, a: Matrix, b: Matrix, sums: Matrix, columns: Value) -> None:
    """Add a few whole rows of `b` to the sums, in one loop that the hardware can prefetch for."""
    arithmetic, lanes, rows = config.arithmetic, config.arithmetic.lanes, range(config.heights[0])
    # Only one row's elements fit in registers.
    first_row = [a[0, k].splat(lanes) for k in range(SWEEP_DEPTH)]
    with loop(0, columns, config.width) as strip:
        offsets = [strip + offset for offset in range(0, config.width, lanes)]
        totals = [[Variable(arithmetic.load(sums, i, j)) for i in rows] for j in offsets]
        for k in range(SWEEP_DEPTH):
            b_row = [arithmetic.load(b, k, j) for j in offsets]
            for i in rows:
                element = first_row[k] if len(rows) == 1 else a[i, k].splat(lanes)
                for column_totals, b_vector in zip(totals, b_row, strict=True):
                    arithmetic.accumulate(column_totals[i], element, b_vector)
        for j, column_totals in zip(offsets, totals, strict=True):
            for i in rows:
                arithmetic.store(sums, i, j, column_totals[i].value)


def _spread_step(block: Block, k: Value) -> tuple[Matrix, Matrix]:
    """The operands of a sweep that takes one row from each part of a `SUM_BLOCK`."""
    start, step = k - k % SUM_BLOCK, k % SUM_BLOCK // SWEEP_DEPTH
    part = (minimum(block.k - start, SUM_BLOCK) // SWEEP_DEPTH - 1) | 1
    first, spacing = select(step < part, start + step, k), select(step < part, part, 1)
    a, b = block.a.at(0, first), block.b.at(first, 0)
    return (
        replace(a, column_stride=spacing * a.column_stride),
        replace(b, row_stride=spacing * b.row_stride),
    )


def _next_part(config: Config, sizes: Sizes, block: Block, column: Value) -> Block:
    """Columns before a cache line, and those past the last whole tile, are parts of their own."""
    b, columns = block.b.at(0, column), block.columns - column
    has_whole_tiles = (sizes.sums_in_out != 0) & (columns > config.width)
    columns = select(has_whole_tiles, columns - columns % config.width, columns)
    head = columns_to_line(b, sizes)
    columns = select(head > 0, minimum(head, columns), columns)
    return block._replace(b=b, out=block.out.at(0, column), columns=columns)


def _either(condition: Value, first: Matrix, second: Matrix) -> Matrix:
    address = select(condition, first.pointer.address, second.pointer.address)
    row_stride = select(condition, first.row_stride, second.row_stride)
    return replace(second, pointer=Pointer.at(address, second.dtype), row_stride=row_stride)
