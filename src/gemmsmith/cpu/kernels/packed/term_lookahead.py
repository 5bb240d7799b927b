"""Prefetching for a part of a `Combined`, which reads several blocks where a product reads one."""

from __future__ import annotations

from typing import Any, NamedTuple

from gemmsmith.cpu.kernels.packed import lookahead
from gemmsmith.cpu.kernels.packed.config import UNROLL, Config
from gemmsmith.cpu.kernels.packed.lookahead import Lookahead
from gemmsmith.cpu.kernels.packed.sharing import Step
from gemmsmith.cpu.kernels.packed.terms import Terms
from gemmsmith.cpu.kernels.product import Product
from gemmsmith.cpu.kernels.task import CACHE_LINE
from gemmsmith.cpu.kernels.vectors import prefetch
from gemmsmith.dtypes import int64
from gemmsmith.tracer import Index, Pointer, Value, ceil_div, maximum, minimum, select, stack


class InTurn(NamedTuple):
    """A lookahead for every term of a side. They take turns, since a line lasts for several."""

    first: Lookahead
    offsets: Pointer
    entries: int
    per_turn: int
    ends: tuple[Index, ...] = ()
    """Places on a path, in bytes, whose lines the turns may pass by unless it is aligned."""

    def path(self, tile: Value) -> Pointer:
        path = self.first.path(tile)
        for entry in range(self.entries):
            for end in self.ends:
                prefetch(path.shifted(self.offsets[entry] + end), level=2)
        return path

    def fetch(self, path: Pointer, word: Value) -> None:
        turn = word >> (UNROLL.bit_length() - 1)
        entry = (turn * self.per_turn) & (self.entries - 1)
        for i in range(self.per_turn):
            self.first.fetch(path.shifted(self.offsets[entry + i]), word)


class Offsets:
    """Those of the terms, in memory, where the micro-kernel's loop can index them."""

    def __init__(self, a: Terms, b: Terms, out: Terms) -> None:
        self.entries = len(a.entries)
        self.a, self.b, self.out = tables = [stack(int64, self.entries) for _ in range(3)]
        for table, terms in zip(tables, (a, b, out), strict=True):
            for i, entry in enumerate(terms.entries):
                table[i] = entry.offset

    def lookaheads(
        self, config: Config, product: Product, step: Step, top: Value, row: Value
    ) -> tuple[Any, ...]:
        """A strip fetches the next rows of `a`. In the last layer it also fetches the rows of `out`
        that it will be added to, and in the others its share of the next layer of `b`."""
        rows, *_ = lookahead.for_strip(config, product, step, top, row)
        size = product.a.pointer.dtype.itemsize
        turn_bytes = UNROLL * size if config.lhs.along_k else CACHE_LINE
        a = self._in_turn(rows, self.a, turn_bytes, step.depth * rows.word_stride)
        if config.feeds_l1 and self.entries > 1:
            # The panels' prefetches leave no room in the queue of misses for so many more.
            return (a._replace(ends=()),)

        is_last, out = step.k + step.depth == product.k, product.out.matrix.at(row, 0)
        of_out = out.pointer.address, out.row_stride, product.n * out.column_stride
        choices = zip(
            (*of_out, self.out.address),
            (*_next_band(config, product, step, row), self.b.address),
            strict=True,
        )
        start, stride, length, offsets = (select(is_last, *x) for x in choices)
        # A block's real rows have about half as many lines as its layers have turns.
        turn_bytes = CACHE_LINE if out.dtype.is_complex else CACHE_LINE // 2
        word_stride = minimum(ceil_div(length, step.depth), turn_bytes // UNROLL)
        other = Lookahead(Pointer.at(start, int64), config.rows, stride, word_stride)
        return a, self._in_turn(other, Pointer.at(offsets, int64), turn_bytes, length)

    def _in_turn(
        self, first: Lookahead, offsets: Pointer, turn_bytes: int, length: Value
    ) -> InTurn:
        per_turn = ceil_div(self.entries * turn_bytes, CACHE_LINE)
        ends = 0, length - 1 - CACHE_LINE, length - 1
        return InTurn(first, offsets, self.entries, per_turn, ends)


def _next_band(config: Config, product: Product, step: Step, row: Value) -> tuple[Value, ...]:
    """The address, stride and length of the lines of `b` that a strip fetches, one for each row.

    They come as late as can be, since they crowd the panels in L2.
    """
    b, lines, length = product.b.at(step.k + step.depth, 0), step.depth, product.n
    if config.rhs.along_k:
        b, lines, length = b.T, length, lines
    line = row - maximum(product.m - lines, 0)
    is_due = (line >= 0).to(int64)
    first = b.address(line * is_due, 0)
    return first.address, b.row_stride * is_due, length * b.column_stride * is_due
