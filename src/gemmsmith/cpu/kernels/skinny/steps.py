"""How `strips` and `sweeps` go along K, and where their sums are kept from step to step.

A step continues the chain of its `SUM_BLOCK`, so the size of a step changes no bit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gemmsmith.cpu.kernels.product import Product
from gemmsmith.cpu.kernels.skinny.blocks import blocks_of, columns_to_line
from gemmsmith.cpu.kernels.skinny.config import Config, Sizes
from gemmsmith.cpu.kernels.skinny.staging import Buffers, rows_of_a
from gemmsmith.cpu.kernels.task import Task
from gemmsmith.tiles import SUM_BLOCK, Matrix
from gemmsmith.tracer import Value, Variable, loop, loop_while, maximum, minimum, select, when

Order = Callable[[Product, Value], tuple[Matrix, Matrix]]
"""Gives the columns of `a` and the rows of `b` for the step at `k`."""


class Step(NamedTuple):
    """Add `a @ b` to `sums`, which has room for whole tiles."""

    a: Matrix
    b: Matrix
    sums: Matrix
    panel: Matrix
    rows: Value
    columns: Value
    depth: Value
    continues: Value
    """Whether the sums go on from what `sums` holds, rather than from zero."""


def in_order(block: Product, k: Value) -> tuple[Matrix, Matrix]:
    return block.a.at(0, k), block.b.at(k, 0)


@contextmanager
def steps_of(
    task: Task, config: Config, sizes: Sizes, batch: Product, order: Order
) -> Iterator[Step]:
    """Repeat the body for each step of each of a task's blocks."""
    buffers = Buffers.of(task, config, sizes)
    with blocks_of(task, config, sizes, batch) as whole, _parts_of(config, sizes, whole) as block:
        in_out = (block.n % config.width == 0) & (sizes.sums_in_out != 0)
        sums = buffers.sums
        if config.stores_sums:
            sums = Matrix.either(in_out, block.out.matrix, sums)

        with loop(0, maximum(block.k, 1), sizes.depth) as k:
            (a, b), depth = order(block, k), minimum(block.k - k, sizes.depth)
            a = rows_of_a(config, a, buffers, block.m, depth)
            chain = Matrix.either(k < SUM_BLOCK, sums, buffers.partial)
            yield Step(a, b, chain, buffers.panel, block.m, block.n, depth, k % SUM_BLOCK != 0)

            ends_chain = ((k + depth) % SUM_BLOCK == 0) | (k + depth == block.k)
            with when(ends_chain & (k >= SUM_BLOCK)):
                config.arithmetic.add_block(sums, buffers.partial, block.m, block.n)

        with when(~in_out):
            finished = sums.to(batch.accumulator)
            block.out.write_block(finished, block.m, block.n, config.arithmetic.lanes)


@contextmanager
def _parts_of(config: Config, sizes: Sizes, block: Product) -> Iterator[Product]:
    """Columns before a cache line, and those past the last whole tile, are parts of their own."""
    done = Variable(0)
    with loop_while(lambda: done.value < block.n):
        first = done.value
        columns, head = block.n - first, columns_to_line(block.b.at(0, first), sizes)
        has_whole_tiles = (sizes.sums_in_out != 0) & (columns > config.width)
        columns = select(has_whole_tiles, columns - columns % config.width, columns)
        columns = select(head > 0, minimum(head, columns), columns)
        done.value += columns
        yield block.part(0, first, block.m, columns)
