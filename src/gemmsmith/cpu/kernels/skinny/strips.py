"""The skinny kernel whose vectors run along the rows of `b` and of the result.

A tile adds outer products: elements of `a`, each repeated in all lanes, times a strip of `b` a few
vectors wide. It sums in the reproducible order, whatever its block sizes.
"""

from __future__ import annotations

from gemmsmith.cpu.kernels.product import Product
from gemmsmith.cpu.kernels.skinny.blocks import for_each_tile
from gemmsmith.cpu.kernels.skinny.config import Config, Sizes
from gemmsmith.cpu.kernels.skinny.lookahead import UNROLL, Lookahead
from gemmsmith.cpu.kernels.skinny.staging import stage
from gemmsmith.cpu.kernels.skinny.steps import Step, in_order, steps_of
from gemmsmith.cpu.kernels.task import Task
from gemmsmith.cpu.kernels.vectors import in_turns
from gemmsmith.tracer import Index, Value, Variable, loop, minimum, when


def strips(config: Config, sizes: Sizes, batch: Product, task: Task) -> None:
    with steps_of(task, config, sizes, batch, in_order) as step:
        with loop(0, step.columns, config.width) as j:
            strip, rows_done = Strip(config, step, j), Variable(0)
            # The first tile reads `b` from memory, and leaves it in the panel for the others.
            if step.b.has_contiguous_rows:
                with when(strip.columns >= config.width):
                    strip.multiply(0, config.heights[0], from_memory=True)
                    rows_done.value = config.heights[0]
            with when(rows_done.value == 0):
                strip.fill_panel()
            for_each_tile(config, step.rows, strip.multiply, rows_done.value)


class Strip:
    """A tile's width of a step, from column `j`."""

    def __init__(self, config: Config, step: Step, j: Value) -> None:
        self.config, self.step = config, step
        self.ahead = Lookahead(config, step.b, j, step.columns, step.depth)
        self.sums, self.b, self.columns = step.sums.at(0, j), step.b.at(0, j), step.columns - j

    def fill_panel(self) -> None:
        columns = minimum(self.columns, self.config.width)
        stage(self.b, self.step.panel, self.step.depth, columns, self.config.arithmetic.lanes)

    def multiply(self, row: Index, height: int, from_memory: bool = False) -> None:
        """Add the step's products to the tile at `row`."""
        arithmetic, lanes = self.config.arithmetic, self.config.arithmetic.lanes
        a, sums, panel = self.step.a.at(row, 0), self.sums.at(row, 0), self.step.panel
        columns = range(0, self.config.width, lanes)
        totals = {(i, j): Variable(arithmetic.zero()) for i in range(height) for j in columns}
        with when(self.step.continues):
            for (i, j), total in totals.items():
                total.value = arithmetic.load(sums, i, j)

        def add_outer_product(k: Value) -> None:
            b_row = {j: arithmetic.load(self.b if from_memory else panel, k, j) for j in columns}
            if from_memory and len(self.config.heights) > 1:
                for j in columns:
                    arithmetic.store(panel, k, j, b_row[j])
            for i in range(height):
                element = a[i, k].splat(lanes)
                for j in columns:
                    arithmetic.accumulate(totals[i, j], element, b_row[j])

        pace = self.ahead.pace()
        in_turns(self.step.depth, UNROLL, lambda k: self.ahead.fetch(pace), add_outer_product)
        for (i, j), total in totals.items():
            arithmetic.store(sums, i, j, total.value)
