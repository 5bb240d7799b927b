"""Which products are *brief*: too short to repay the planning and compiling of a closer fit.

The fast path asks these questions of symbols, so sizes are only compared, added and multiplied.
"""

from __future__ import annotations

import math
from dataclasses import replace

from gemmsmith.cpu.kernels.arithmetic import Arithmetic
from gemmsmith.cpu.kernels.costs import SHALLOW
from gemmsmith.cpu.kernels.direct import planning
from gemmsmith.cpu.kernels.direct.planning import FEW_ROWS
from gemmsmith.cpu.kernels.rounding import EXACT
from gemmsmith.cpu.target import Target
from gemmsmith.problem import Layout, Problem
from gemmsmith.tiles import Form

TINY_VOLUME = 80_000
"""A product this small, with an edge tile added to each side, takes about as long as its call."""
CLASSES = (16_000, 40_000, 80_000, 160_000)
"""The most cycles of each class of brief products of a few rows. The first runs on one thread."""
TALL_CYCLES = 27_000
"""With more rows there is only the first, as a product worth two threads is worth packing too."""
WASTED_CYCLES, WASTE_SHARE = 2000, 5
"""Beyond the least possible work, it may take so many cycles and one part in so many."""
MANY_ROWS = 160
"""So many repay a kernel that has their length compiled in."""
MANY_STEPS = 5000
"""Multiply-adds of vectors that are half idle."""
SHORT_DOT = 64
"""Up to this K, folding a sum takes longer than its multiply-adds."""
MOST_GROUPED_ROWS = 32
"""Each is multiplied alone, so a group of several reads its matrix again, from L2."""


def has_few_grouped_rows(problem: Problem, target: Target) -> bool:
    has_few_rows = problem.m <= min(problem.batch_count, MOST_GROUPED_ROWS)
    return has_few_rows and _b_bytes(problem) <= target.caches.l2 and not problem.encoding


def standing_for(problem: Problem, target: Target) -> Problem | None:
    """The problem that stands for every brief one with its types, forms, tile and class."""
    if (index := _class_of(problem, target)) is None:
        return None
    one = _smallest_like(problem, target)
    if not index:
        return one
    count = math.ceil(0.75 * CLASSES[index] / planning.cycles(planning.turned(one, target), target))
    return replace(one, batch=(count, *one.batch[1:]))


def _class_of(problem: Problem, target: Target) -> int | None:
    if problem.encoding or _has_many_tiny_rows(problem):
        return None
    if _is_tiny(problem):
        return 0
    way = planning.turned(problem, target)
    # A sum of booleans can stop at its first true term, as `logical` does.
    if way.out.dtype.kind == "bool" or _fits_badly(way, target):
        return None
    work, is_flat = planning.work(way, target), way.m <= FEW_ROWS
    wasted = WASTE_SHARE * (work.actual - work.least - WASTED_CYCLES * work.cycle)
    # Tiles go down the columns of `b`, which no prefetcher follows.
    if wasted > work.least or (is_flat and _b_bytes(way) > target.caches.l2 // 4):
        return None
    classes = enumerate(CLASSES if is_flat else (TALL_CYCLES,))
    index = next((i for i, cycles in classes if work.actual < cycles * work.cycle), None)
    return None if index and not work.divides else index


def _is_tiny(problem: Problem) -> bool:
    m, n, k, size = problem.m, problem.n, problem.k, max(4, problem.a.dtype.itemsize)
    tiles = 4 if m == 1 and n == 1 else (m + 8) * (n + 16)
    return problem.batch_count * tiles * (k + 4) < TINY_VOLUME * 4 // size


def _has_many_tiny_rows(problem: Problem) -> bool:
    m, n, k, count = problem.m, problem.n, problem.k, problem.batch_count
    return count * m >= MANY_ROWS and n <= EXACT and k <= EXACT


def _fits_badly(way: Problem, target: Target) -> bool:
    """Whether half of its time would go to idle lanes, repeated rows and columns, or folding."""
    m, n, k = way.m, way.n, way.k
    if not planning.takes_dots(way):
        return m == 2 or (planning.is_narrow(way, target) and (m + 8) * k >= MANY_STEPS)
    if m == 1:
        return n >= 2 * MANY_ROWS and k <= SHORT_DOT
    return m == 2 or n == 2 or (m > 4 * FEW_ROWS and n > 4 * FEW_ROWS)


def _b_bytes(problem: Problem) -> int:
    return problem.k * problem.n * problem.b.dtype.itemsize


def _smallest_like(problem: Problem, target: Target) -> Problem:
    rank, is_vector = max(len(problem.batch), 1), problem.m == 1 or problem.n == 1
    lanes = Arithmetic.of(problem.epilogue.accumulator, target).lanes

    def side(size: int) -> int:
        """It keeps to the same side of every bound that `planning` has."""
        if is_vector:
            return 1 if size == 1 else FEW_ROWS
        bounds = sorted((max(lanes // 2, 2), FEW_ROWS, 2 * FEW_ROWS, 2 * lanes))
        return next((x for x in bounds if size <= x), 2 * bounds[-1])

    def plain(layout: Layout) -> Layout:
        form, other = Form.anywhere(layout), 3 * layout.dtype.itemsize
        row, column = (other if x is None else x for x in (form.row_stride, form.column_stride))
        return replace(layout, batch_strides=(other,) * rank, row_stride=row, column_stride=column)

    k = 2 if is_vector or problem.k <= SHALLOW else SHALLOW + 1
    sized = replace(problem, batch=(1,) * rank, m=side(problem.m), n=side(problem.n), k=k)
    return sized.with_layouts([plain(layout) for layout in problem.layouts])
