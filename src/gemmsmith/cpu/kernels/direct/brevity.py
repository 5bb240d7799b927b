"""Which products are *brief*: too short to repay the planning and compiling of a closer fit.

The fast path asks these questions of symbols, so sizes are only compared, added and multiplied.
"""

from __future__ import annotations

import math
from dataclasses import replace

from gemmsmith.cpu.kernels.costs import SHALLOW
from gemmsmith.cpu.kernels.direct import planning
from gemmsmith.cpu.kernels.direct.planning import FEW_ROWS
from gemmsmith.cpu.kernels.rounding import EXACT
from gemmsmith.cpu.target import Target
from gemmsmith.problem import Layout, Problem
from gemmsmith.tiles import Form

TINY_VOLUME = 80_000
"""A product this small, with an edge tile added to each side, takes about as long as its call."""
CLASSES = (27_000, 50_000, 90_000, 160_000)
"""The most cycles of each class of brief products. The first runs on one thread."""
WASTED_PERCENT, WASTED_CYCLES = 20, 2500
"""How much more than the least possible work a product that is not tiny may take."""
MANY_ROWS, MANY_STEPS, FOLDED_DEPTH = 256, 8000, 64
MOST_GROUPED_ROWS = 32
"""Each is multiplied alone, so a group of several reads its matrix again, from L2."""


def has_few_grouped_rows(problem: Problem, target: Target) -> bool:
    has_few_rows = problem.m <= min(problem.batch_count, MOST_GROUPED_ROWS)
    return has_few_rows and _b_bytes(problem) <= target.caches.l2 and not problem.encoding


def standing_for(problem: Problem, target: Target) -> Problem | None:
    """The problem that stands for every brief one with its types, forms, tile and class."""
    if (index := _class_of(problem, target)) is None:
        return None
    one = _smallest_like(problem)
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
    if _wastes_lanes(way, target):
        return None
    work = planning.work(way, target)
    index = next((i for i, cycles in enumerate(CLASSES) if work.actual < cycles * work.cycle), None)
    # A sum of booleans can stop at its first true term, as `logical` does.
    is_wasteful = (
        100 * work.actual > (100 + WASTED_PERCENT) * work.least + 100 * WASTED_CYCLES * work.cycle
    )
    if index is None or is_wasteful or way.out.dtype.kind == "bool":
        return None
    # Tiles go down the columns of `b`, which no prefetcher follows, and take whole sums.
    streams = way.m <= FEW_ROWS and _b_bytes(way) > target.caches.l2 // 4
    would_mirror = index > 1 and problem.may_mirror
    return None if streams or would_mirror or (index and not work.divides) else index


def _is_tiny(problem: Problem) -> bool:
    m, n, k, size = problem.m, problem.n, problem.k, max(4, problem.a.dtype.itemsize)
    tiles = 4 if m == 1 and n == 1 else (m + 8) * (n + 16)
    return problem.batch_count * tiles * (k + 4) < TINY_VOLUME * 4 // size


def _has_many_tiny_rows(problem: Problem) -> bool:
    """Those are for a kernel that has their sizes compiled in."""
    m, n, k, count = problem.m, problem.n, problem.k, problem.batch_count
    return count * m >= MANY_ROWS and n <= EXACT and k <= EXACT


def _wastes_lanes(way: Problem, target: Target) -> bool:
    """Whether most of its time would go to idle lanes, repeated columns or folding."""
    if not planning.takes_dots(way):
        return planning.is_narrow(way, target) and (way.m + 8) * way.k >= MANY_STEPS
    if way.m == 1:
        return way.n >= MANY_ROWS and way.k <= FOLDED_DEPTH
    return way.m <= 2 or way.n <= 2 or (way.m > 4 * FEW_ROWS and way.n > 4 * FEW_ROWS)


def _b_bytes(problem: Problem) -> int:
    return problem.k * problem.n * problem.b.dtype.itemsize


def _smallest_like(problem: Problem) -> Problem:
    rank, is_vector = max(len(problem.batch), 1), problem.m == 1 or problem.n == 1

    def side(size: int) -> int:
        if size == 1 or is_vector:
            return 1 if size == 1 else FEW_ROWS
        return (
            FEW_ROWS if size <= FEW_ROWS else 2 * FEW_ROWS if size <= 2 * FEW_ROWS else 4 * FEW_ROWS
        )

    def plain(layout: Layout) -> Layout:
        form, other = Form.anywhere(layout), 3 * layout.dtype.itemsize
        row, column = (other if x is None else x for x in (form.row_stride, form.column_stride))
        return replace(layout, batch_strides=(other,) * rank, row_stride=row, column_stride=column)

    k = 2 if is_vector or problem.k <= SHALLOW else SHALLOW + 1
    sized = replace(problem, batch=(1,) * rank, m=side(problem.m), n=side(problem.n), k=k)
    return sized.with_layouts([plain(layout) for layout in problem.layouts])
