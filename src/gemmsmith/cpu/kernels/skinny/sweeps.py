"""The skinny kernel for one tile's height of `a` and a wide `b`.

A sweep adds a few whole rows of `b` to the sums, in one loop that the hardware can prefetch for.
Unless it `spreads`, it sums in the reproducible order.
"""

from __future__ import annotations

from dataclasses import replace

from gemmsmith.cpu.kernels.division import odd
from gemmsmith.cpu.kernels.product import Product
from gemmsmith.cpu.kernels.skinny.config import Config, Sizes
from gemmsmith.cpu.kernels.skinny.steps import Step, in_order, steps_of
from gemmsmith.cpu.kernels.skinny.strips import Strip
from gemmsmith.cpu.kernels.task import Task
from gemmsmith.tiles import SUM_BLOCK, Matrix
from gemmsmith.tracer import Value, Variable, loop, minimum, select, when

SWEEP_DEPTH = 8
"""How many rows of `b` a sweep reads side by side. With more, they evict each other from L1."""


def sweeps(config: Config, sizes: Sizes, batch: Product, task: Task) -> None:
    with steps_of(task, config, sizes, batch, _spread if config.spreads else in_order) as step:
        swept = select(step.depth == SWEEP_DEPTH, step.columns - step.columns % config.width, 0)
        with when(~step.continues):
            config.arithmetic.clear(step.sums, step.rows, swept)
        with when(swept > 0):
            _sweep(config, step, swept)
        # The right edge, and the last few rows of `b`, are left to strips.
        with loop(swept, step.columns, config.width) as j:
            strip = Strip(config, step, j)
            strip.fill_panel()
            strip.multiply(0, config.heights[0])


def _sweep(config: Config, step: Step, columns: Value) -> None:
    arithmetic, lanes, rows = config.arithmetic, config.arithmetic.lanes, range(config.heights[0])
    # Only one row's elements fit in registers.
    first_row = [step.a[0, k].splat(lanes) for k in range(SWEEP_DEPTH)]
    offsets = range(0, config.width, lanes)
    with loop(0, columns, config.width) as strip:
        b, sums = step.b.at(0, strip), step.sums.at(0, strip)
        totals = {(i, j): Variable(arithmetic.load(sums, i, j)) for j in offsets for i in rows}
        for k in range(SWEEP_DEPTH):
            b_row = {j: arithmetic.load(b, k, j) for j in offsets}
            for i in rows:
                element = first_row[k] if len(rows) == 1 else step.a[i, k].splat(lanes)
                for j in offsets:
                    arithmetic.accumulate(totals[i, j], element, b_row[j])
        for (i, j), total in totals.items():
            arithmetic.store(sums, i, j, total.value)


def _spread(block: Product, k: Value) -> tuple[Matrix, Matrix]:
    """The order in which a sweep takes one row from each part of a `SUM_BLOCK`."""
    start, step = k - k % SUM_BLOCK, k % SUM_BLOCK // SWEEP_DEPTH
    part = odd(minimum(block.k - start, SUM_BLOCK) // SWEEP_DEPTH - 1)
    first, spacing = select(step < part, start + step, k), select(step < part, part, 1)
    a, b = in_order(block, first)
    return (
        replace(a, column_stride=spacing * a.column_stride),
        replace(b, row_stride=spacing * b.row_stride),
    )
