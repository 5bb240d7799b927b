"""Prefetching of what is multiplied next, spread thinly over the tiles that are multiplied now.

A burst of prefetches would fill the queue of misses, and stall the multiplying behind it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gemmsmith.cpu.kernels.packed.config import UNROLL, Config
from gemmsmith.cpu.kernels.packed.sharing import Step
from gemmsmith.cpu.kernels.product import Product
from gemmsmith.cpu.kernels.task import CACHE_LINE
from gemmsmith.cpu.kernels.vectors import prefetch
from gemmsmith.dtypes import int64
from gemmsmith.tiles import Matrix
from gemmsmith.tracer import Index, Pointer, Value, ceil_div, maximum, minimum, select


class Lookahead(NamedTuple):
    """Paths through memory. Each tile of a strip follows one, as it goes along K."""

    pointer: Pointer
    paths: Index
    path_stride: Index
    word_stride: Index
    lines: int = 1
    """How many adjacent lines each turn of the tile's loop fetches."""

    def path(self, tile: Value) -> Pointer:
        return self.pointer.shifted(minimum(tile, self.paths - 1) * self.path_stride)

    def fetch(self, path: Pointer, word: Value) -> None:
        prefetch(path.shifted(word * self.word_stride), self.lines * CACHE_LINE, level=2)


def for_strip(
    config: Config, product: Product, step: Step, top: Value, row: Value
) -> tuple[Lookahead, ...]:
    """The share of the strip at `row` in fetching the next group of rows and the next layer."""
    if config.panels_at_once > 1:
        return ()  # The hardware follows a few long streams better by itself.
    a = product.a.at((row if config.lhs.along_k else top) + config.group, step.k)
    rows = _next_rows(config, a, (row - top) // config.rows)
    if not config.rhs_prefetches:
        return (rows,)
    # After the last layer there is nothing to fetch, and fetching this one again does no harm.
    k = select(step.k + step.depth < product.k, step.k + step.depth, step.k)
    layer = replace(
        product, operands=(product.a, product.b.at(k, 0)), k=product.k - step.k - step.depth
    )
    next_layer = _next_columns if config.packs_rhs else _next_panels
    return rows, next_layer(config, layer, row // config.rows, ceil_div(product.m, config.rows))


def _next_rows(config: Config, a: Matrix, strip: Value) -> Lookahead:
    numbers = config.multiplier.depth
    word_stride = a.column_stride * numbers
    if config.lhs.along_k:
        return Lookahead(a.address(0, 0), config.rows, a.row_stride, word_stride)
    # Each column is in other lines, and a turn of the loop passes several columns.
    first = a.address(0, strip % (UNROLL * numbers))
    lines = config.group * first.dtype.itemsize // CACHE_LINE + 1
    return Lookahead(first, lines, CACHE_LINE, word_stride)


def _next_columns(config: Config, layer: Product, strip: Value, strips: Value) -> Lookahead:
    """A column for each tile. They come as late as can be, since they crowd these panels in L2."""
    b, tiles = layer.b, ceil_div(layer.n, config.columns)
    column = (strip - maximum(strips - config.columns, 0)) * tiles
    is_due = ((column >= 0) & (column < layer.n) & (layer.k > 0)).to(int64)
    word_stride = b.row_stride * config.multiplier.depth
    first = b.address(0, column * is_due)
    return Lookahead(first, tiles, b.column_stride * is_due, word_stride * is_due)


def _next_panels(config: Config, layer: Product, strip: Value, strips: Value) -> Lookahead:
    """Of a packed weight, each strip fetches its share of every panel."""
    first, second = layer.b.address(0, 0), layer.b.address(0, config.columns)
    panels = ceil_div(layer.n, config.columns)
    panel_bytes = (second.address - first.address).to(int64)
    word_bytes = config.columns * config.multiplier.depth * first.dtype.itemsize
    start = first.shifted(strip * panel_bytes // strips)
    return Lookahead(
        start, panels, panel_bytes, ceil_div(word_bytes, strips), config.rhs_prefetches
    )
