"""The boxes of `gathered`: long enough runs of every array, and matrices that fit the cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from gemmsmith.cpu.kernels import costs
from gemmsmith.cpu.kernels.division import padded, task_count
from gemmsmith.cpu.kernels.launch import Launch, Tasks, Words
from gemmsmith.cpu.kernels.packed import config as packed
from gemmsmith.cpu.kernels.packed import tiling
from gemmsmith.cpu.kernels.packed.blocking import LONGEST_BLOCK, MOST_ROWS
from gemmsmith.cpu.kernels.packed.strips import SHORT_TILE
from gemmsmith.cpu.kernels.task import CACHE_LINE
from gemmsmith.cpu.kernels.tensors import boxes, fetching, moves, parts, sweeping, traffic
from gemmsmith.cpu.kernels.tensors.boxes import Cut
from gemmsmith.cpu.kernels.tensors.gathered import COLUMNS, DEPTH, ROWS, Buffer, Config, Sizes, Span, gathered
from gemmsmith.cpu.kernels.tensors.moves import Move
from gemmsmith.cpu.target import Target
from gemmsmith.dtypes import DType
from gemmsmith.problem import OUT, A, B, Contraction, Problem, Unsupported
from gemmsmith.schedule import Schedule, axes
from gemmsmith.tracer import ceil_div, round_up

LAYER, DEEPEST_LAYER = 256, 1024
"""The depth of a box of K: what the micro-kernel wants, and what long runs may need."""
BOX_ROWS, MOST_COLUMNS = 64, 1024
L2_SHARE = 0.75
"""Of the three matrices together."""
LONG_RUN = 1024
"""Bytes."""
FEW_ROWS = 64
"""So few make no use of a wide `b`, and do not repay making panels of it."""
PER_LAUNCH, PER_BOX, PER_STRIP, PER_TILE = 1000, 400, 50, 40
"""Cycles of bookkeeping."""
_SIDES = {A: (ROWS, DEPTH), B: (DEPTH, COLUMNS), OUT: (ROWS, COLUMNS)}
"""The groups that are the rows and the columns of each array's matrix."""

Groups = list[list[Cut]]
Place = tuple[int, int]
"""A group, and an axis within it."""


class Nest(NamedTuple):
    """How an array's box is moved: the axes, of which the tile's are last."""

    places: list[Place]
    move: Move
    cycles: float


def schedules(problem: Problem, target: Target) -> list[Schedule]:
    assert isinstance(problem, Contraction)
    if problem.is_unary or problem.k <= 1:
        raise Unsupported("it needs two operands and a sum")
    if problem.has_fixed_order:
        raise Unsupported("its order of summation depends on the layout")
    inner = _inner(problem, target)
    groups = _boxes(problem, inner, target)
    whole = _scheduled(problem, inner, groups, 1, 0, target)
    m = axes.count(cut.axis for cut in groups[ROWS])
    units = axes.count(axes.Roles.of(problem).batch) * boxes.count(groups[COLUMNS]) * ceil_div(m, 256)
    if (count := parts.wanted(problem, units, boxes.count(groups[DEPTH]), whole.seconds)) == 1:
        return [whole]
    summing, step, adding = parts.split(problem, count)
    moved = dict(zip(problem.kept, summing.kept, strict=True))
    groups = [[Cut(moved.get(axis, axis), side) for axis, side in own] for own in groups]
    return [_scheduled(summing, inner, groups, count, step, target).then(*sweeping.schedules(adding, target))]


def _inner(problem: Contraction, target: Target) -> packed.Config:
    inner = tiling.configure(problem, _without_tiles(target))
    lhs = packed.Operand(inner.multiplier.lhs, along_k=True, holds_words=False)
    rhs = packed.Operand(inner.multiplier.rhs, along_k=False, holds_words=False)
    return replace(inner, lhs=lhs, rhs=rhs, group=inner.rows, rhs_prefetches=0, stores_sums=False)


@lru_cache(maxsize=8)
def _without_tiles(target: Target) -> Target:
    """AMX has a micro-kernel and buffers of its own."""
    return replace(target, features=tuple(x for x in target.features if "amx" not in x))


def _boxes(problem: Contraction, inner: packed.Config, target: Target) -> Groups:
    _, rows, columns = axes.Roles.of(problem)
    every = (*problem.kept, *problem.summed)
    # Vectors run along the last axis of the columns, and of K.
    leaders = sorted((B, OUT), key=lambda x: (axes.fastest(every, x) not in columns, -x))
    ordered = axes.slowest_first(columns, leaders[0]), axes.slowest_first(rows, A)
    depth = axes.slowest_first(problem.summed, A if axes.fastest(every, A) in problem.summed else B)
    groups = [[Cut(axis) for axis in own or [axes.UNIT]] for own in (*ordered, depth)]
    multiplier, total = inner.multiplier, problem.epilogue.accumulator
    # Few rows pass by a box of `b` only once, which should then be no larger than its runs need.
    room = target.caches.l2 * L2_SHARE / (4 if axes.count(rows) <= FEW_ROWS else 1)
    numbers = min(multiplier.depth, 4)

    def grow(group: int, index: int) -> bool:
        axis, side = old = groups[group][index]
        for new in (axis.size, 2 * side) if axis.size <= 3 * side else (2 * side,):
            groups[group][index] = Cut(axis, min(new, axis.size))
            n, m, k = map(boxes.volume, groups)
            nbytes = k * (m * multiplier.lhs.itemsize + n * multiplier.rhs.itemsize) + m * n * total.itemsize
            if side < axis.size and nbytes <= room and k <= DEEPEST_LAYER * numbers and max(m, n) <= MOST_COLUMNS:
                return True
        groups[group][index] = old
        return False

    def fill(group: int, wanted: int) -> None:
        for index in reversed(range(len(groups[group]))):
            while boxes.volume(groups[group]) < wanted and grow(group, index):
                pass

    def lengthen_runs(wanted: int) -> None:
        """The array that loses the most to its short runs goes first."""
        growing = [A, B, OUT]
        while growing:
            cuts = [cut for own in groups for cut in own]
            runs = {x: traffic.run_of(cuts, x, problem.layouts[x].dtype.itemsize) for x in growing}
            array = max(growing, key=lambda x: axes.nbytes(problem, (x,)) / runs[x][0])
            run, last = runs[array]
            place = next(((g, own.index(last)) for g, own in enumerate(groups) if last in own), None)
            if run >= wanted or place is None or not grow(*place):
                growing.remove(array)

    lengthen_runs(CACHE_LINE)
    for group, wanted in ((COLUMNS, 4 * inner.columns), (DEPTH, LAYER * numbers * 3 // 4), (ROWS, BOX_ROWS // 2)):
        fill(group, wanted)
    lengthen_runs(2 * CACHE_LINE)
    fill(COLUMNS, MOST_COLUMNS // 3)
    lengthen_runs(LONG_RUN)
    fill(ROWS, BOX_ROWS)
    fill(COLUMNS, MOST_COLUMNS)
    return [
        [Cut(axis, boxes.evened(axis.size, side, inner.lanes if side >= inner.lanes else 1)) for axis, side in own]
        for own in groups
    ]


def _nest(problem: Contraction, groups: Groups, array: int, held: DType, target: Target) -> Nest:
    down, across = _SIDES[array]
    cuts = {(g, i): cut for g in (down, across) for i, cut in enumerate(groups[g])}
    dtype, last = problem.layouts[array].dtype, (across, len(groups[across]) - 1)
    lanes = moves.lanes_for(target, dtype, held)
    places = sorted(cuts, key=lambda x: -abs(cuts[x].axis.strides[array]) or -math.inf)
    places = [x for x in places if cuts[x].side > 1 or x in (last, (down, 0))]
    strides = {x: cuts[x].axis.strides[array] for x in places}

    def nest(row: Place, column: Place, how: Move) -> Nest:
        outer = [x for x in places if x not in (row, column)]
        tiles = boxes.volume(cuts[x] for x in outer)
        return Nest([*outer, row, column], how, tiles * how.cycles(cuts[row].side, cuts[column].side))

    def beside(column: Place) -> Place:
        others = [x for x in reversed(places) if x != column]
        return next((x for x in others if cuts[x].side >= 4), max(others, key=lambda x: cuts[x].side))

    longest = max(reversed(places), key=lambda x: cuts[x].side)
    found = [nest(beside(longest), longest, Move("elements", 1))]
    if strides[last] in (dtype.itemsize, 0):
        found.append(nest(beside(last), last, Move("rows", lanes)))
    elif nearest := [x for x in places if strides[x] == dtype.itemsize]:
        found.append(nest(nearest[0], last, Move("to columns" if array == OUT else "from columns", lanes)))
    return min(found, key=lambda x: x.cycles)


def _cycles(problem: Contraction, config: Config, groups: Groups, nests: Sequence[Nest], target: Target) -> float:
    inner, (n, m, k) = config.packed, (axes.count(x.axis for x in own) / boxes.count(own) for own in groups)
    across, down, deep = map(boxes.count, groups)
    batch = axes.Roles.of(problem).batch
    runs = math.ceil(down * m / MOST_ROWS)
    rows = m // inner.rows * inner.rows + round_up(math.ceil(m % inner.rows), SHORT_TILE)
    vectors = max(math.ceil(n / inner.lanes), inner.vectors - 1)
    multiplying = rows * vectors * math.ceil(k / inner.multiplier.depth) * inner.multiplier.cycles
    multiplying += m / inner.rows * (PER_STRIP + PER_TILE * vectors / inner.vectors) + PER_BOX
    packing = config.packs_rhs * 2 * k * vectors + PER_BOX
    each = deep * (down * (multiplying + nests[A].cycles) + runs * (nests[B].cycles + packing))
    cycles = axes.count(batch) * across * (each + down * nests[OUT].cycles)
    cuts = [*map(Cut, batch), *(cut for own in groups for cut in own)]
    visits = (traffic.cycles(problem, x, cuts, target) * times for x, times in enumerate((across, runs, 1)))
    waiting = sum(visits)
    # Prefetching hides about half of the lesser.
    return PER_LAUNCH + cycles + waiting - bool(config.fetches) * min(cycles, waiting) / 2


def _scheduled(
    problem: Contraction, inner: packed.Config, groups: Groups, count: int, step: int, target: Target
) -> Schedule:
    multiplier, (n, m, k) = inner.multiplier, map(boxes.volume, groups)
    held = multiplier.lhs, multiplier.rhs, problem.epilogue.accumulator
    nests = [_nest(problem, groups, array, dtype, target) for array, dtype in enumerate(held)]
    are_words = multiplier.depth == 1 and not multiplier.word.is_complex
    width, words = round_up(n, inner.columns), ceil_div(k, multiplier.depth)
    cuts, turns = [cut for own in groups for cut in own], words // packed.UNROLL
    lines = [
        fetching.lines_of(cuts, array, layout.dtype.itemsize) if traffic.cycles(problem, array, cuts, target) and turns else []
        for array, layout in enumerate(problem.layouts)
    ]
    if boxes.count(groups[DEPTH]) > count and boxes.count(groups[ROWS]) > 2:
        lines[B] = lines[OUT] = []
    all_turns = max(ceil_div(m, inner.rows) * width // inner.columns * turns, 1)
    needed = sum(map(len, lines)) / all_turns
    fetches = 0 if needed < 0.5 else next((x for x in (1, 2, 4) if x >= 0.8 * needed), 8)
    packs_rhs = not are_words or axes.count(x.axis for x in groups[ROWS]) > FEW_ROWS
    config = Config(inner, (nests[A].move, nests[B].move, nests[OUT].move), packs_rhs, fetches)
    seconds = _cycles(problem, config, groups, nests, target) * costs.CYCLE

    batch = list(map(Cut, axes.Roles.of(problem).batch))
    walks = [batch + groups[COLUMNS], groups[ROWS], groups[DEPTH]]
    firsts = list(accumulate(map(len, walks), initial=0))
    table = boxes.records(cut for own in walks for cut in own)
    lists = []
    for nest in nests:
        lists.append(Span(len(table), len(nest.places)))
        table += (firsts[g + 1] - len(groups[g]) + i for g, i in nest.places)
    outer, row_boxes, depth_boxes = map(boxes.count, walks)
    per_tile, streams = max(turns * fetches, 1), []
    for own in lines:
        streams.append(Span(len(table), ceil_div(len(own), per_tile)))
        table += *own, *[0] * (2 * per_tile)

    def divide(threads: int) -> Tasks:
        wanted = max(math.ceil(seconds / LONGEST_BLOCK), threads)
        wanted = round_up(wanted, threads) if count * outer < 4 * threads else wanted
        runs = max(ceil_div(row_boxes, max(MOST_ROWS // m, 1)), ceil_div(wanted, count * outer))
        if count * outer * runs < 4 * threads:
            runs = round_up(runs, threads // math.gcd(threads, count * outer))
        runs = min(runs, row_boxes)
        kept = ceil_div(row_boxes, runs) if depth_boxes > count else 1
        shapes = [
            (m, padded(k * held[A].itemsize)),
            (k, padded(width * held[B].itemsize)),
            (kept * m, padded(width * held[OUT].itemsize)),
            (inner.rows, padded(round_up(words, inner.lanes) * multiplier.word.itemsize)),
            (config.packs_rhs * width // inner.columns, padded(words * inner.columns * multiplier.word.itemsize)),
        ]
        *starts, scratch = accumulate((rows * pitch for rows, pitch in shapes), initial=CACHE_LINE)
        buffers = tuple(Buffer(start, pitch) for start, (_, pitch) in zip(starts, shapes, strict=True))
        units = count * outer * runs
        tasks = units if units <= 16 * threads else task_count(units, seconds, threads)
        sizes = Sizes(
            *(tasks, units, outer, runs, row_boxes, count, step, depth_boxes),
            totals_step=m * buffers[OUT].pitch if kept > 1 else 0,
            groups=tuple(Span(first, len(own)) for first, own in zip(firsts, walks, strict=False)),
            nests=tuple(lists),
            lines=tuple(streams),
            lines_per_tile=per_tile,
            buffers=buffers,
            table=Words(table),
        )
        sides = ("*".join(str(cut.side) for cut in groups[g]) for g in (ROWS, COLUMNS, DEPTH))
        details = {"box": " x ".join(sides), "moves": ", ".join(x.way for x in config.moves)}
        return Tasks(sizes, tasks, scratch, details={**details, "parts": f"{count} f{fetches}"})

    tiles = [tuple(groups[g][i].axis for g, i in nest.places[-2:]) for nest in nests]
    launch = Launch(boxes.launched(problem, tiles), gathered, config, seconds, divide)
    return Schedule.of(launch, seconds, "gathered")
