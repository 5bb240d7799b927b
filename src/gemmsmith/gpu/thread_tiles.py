"""A thread's share of a block's sums, and how it adds to that the factors read from panels."""

from __future__ import annotations

from abc import ABC, abstractmethod

from gemmsmith.gpu.panels import PanelForm
from gemmsmith.gpu.threads import lane_id, warp_id
from gemmsmith.tiles import Output
from gemmsmith.tracer import Value, Variable, constant, fma, vector


class ThreadTile(ABC):
    """It lies in pieces a vector wide, between those of the warp's other threads."""

    rows: range
    columns: range
    """Where its pieces start, from its first row and column."""
    row: Value
    column: Value
    depths: list[int]
    """The K position of each of a step's products."""
    first_factors: tuple[Value, Value]
    """Where in the two panels its factors start."""
    instruction = "multiply-add"
    columns_per_factor = 1
    """How many of its columns of sums each factor of `b` that it holds stands for."""

    def __init__(self, a: PanelForm, b: PanelForm, shape: tuple[int, int], blocked: bool) -> None:
        def zeros() -> list[Variable]:
            return [Variable(constant(0, a.dtype, shape[1]), "sum") for _ in range(shape[0])]

        self.lanes, self.sums, self.totals = a.lanes, zeros(), zeros() if blocked else []

    @abstractmethod
    def add_product(self, xs: Value, ys: Value) -> None: ...

    def close_block(self) -> None:
        """Move the sums into the totals, so that the next block of K starts from zero."""
        for total, sums in zip(self.totals, self.sums, strict=True):
            total.value += sums.value
            sums.value = 0

    def write(self, output: Output, top: Value, left: Value) -> None:
        if self.totals:
            self.close_block()
        rows = (first + i for first in self.rows for i in range(self.lanes))
        for row, sums in zip(rows, self.totals or self.sums, strict=True):
            results = sums.value.to(output.epilogue.accumulator)
            width = results.lanes // len(self.columns)
            for j, column in enumerate(self.columns):
                piece = results[j * width : (j + 1) * width]
                output.write(top + self.row + row, left + self.column + column, piece)

    def _warp_corner(self, b: PanelForm) -> tuple[Value, Value]:
        across = b.side // self.columns.stop
        return warp_id() // across * self.rows.stop, warp_id() % across * self.columns.stop


class OuterProducts(ThreadTile):
    """FMAs, one K position at a time. A warp is 4 threads down and 8 across."""

    def __init__(self, a: PanelForm, b: PanelForm, shape: tuple[int, int], blocked: bool) -> None:
        super().__init__(a, b, shape, blocked)
        self.rows = range(0, 4 * shape[0], 4 * a.lanes)
        self.columns = range(0, 8 * shape[1], 8 * a.lanes)
        # Shared memory serves a 16-byte load in half the passes if lanes one or two apart read
        # the same address. Rows take bits 0 and 4 of the lane and columns the rest, so both do.
        lane, (top, left) = lane_id(), self._warp_corner(b)
        self.row = top + (lane // 16 * 2 + lane % 2) * a.lanes
        self.column = left + lane // 2 % 8 * a.lanes
        self.depths, self.first_factors = list(range(a.depth)), (self.row, self.column)

    def add_product(self, xs: Value, ys: Value) -> None:
        for i, (x, sums) in enumerate(zip(xs, self.sums, strict=True)):
            # Going back and forth, each FMA shares a factor with the last, in the reuse cache.
            order = range(ys.lanes)[:: -1 if i % 2 else 1]
            before = sums.value
            after = {j: fma(x, ys[j], before[j]) for j in order}
            sums.value = vector([after[j] for j in range(ys.lanes)])
