"""What is compiled into `gathered`, what it is told at run time, and what it costs."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from gemmsmith.cpu.kernels import costs
from gemmsmith.cpu.kernels.division import padded, task_count
from gemmsmith.cpu.kernels.launch import Launch, Tasks, Words
from gemmsmith.cpu.kernels.packed import config as packed
from gemmsmith.cpu.kernels.packed import tiling
from gemmsmith.cpu.kernels.packed.blocking import LONGEST_BLOCK, MOST_ROWS
from gemmsmith.cpu.kernels.packed.strips import SHORT_TILE
from gemmsmith.cpu.kernels.task import CACHE_LINE
from gemmsmith.cpu.kernels.tensors import boxes, fetching, moves, parts, shaping, sweeping, traffic
from gemmsmith.cpu.kernels.tensors.boxes import Cut
from gemmsmith.cpu.kernels.tensors.gathered import (
    COLUMNS,
    DEPTH,
    ROWS,
    Buffer,
    Config,
    Sizes,
    Span,
    gathered,
)
from gemmsmith.cpu.kernels.tensors.moves import Move
from gemmsmith.cpu.kernels.tensors.shaping import Groups
from gemmsmith.cpu.target import Target
from gemmsmith.forks import cached_property
from gemmsmith.problem import OUT, A, B, Contraction, Problem, Unsupported
from gemmsmith.schedule import Schedule, axes
from gemmsmith.tracer import ceil_div, round_up

PER_LAUNCH, PER_BOX, PER_STRIP, PER_TILE = 1000, 600, 50, 40
"""Cycles of bookkeeping."""
SLACK = 1.15
"""Beside `packed`: buffers crowd the panels in L2, and no thread can join in another's unit."""
UNIT_ROWS = 256
"""With fewer, a thread spends much of its time on gathering `b`."""
_SIDES = {A: (ROWS, DEPTH), B: (DEPTH, COLUMNS), OUT: (ROWS, COLUMNS)}
"""The groups that are the rows and the columns of each array's matrix."""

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
    groups = shaping.choose(problem, inner, target)
    whole = _Plan(problem, inner, groups, target)
    units = whole.outer_boxes * ceil_div(whole.all_rows, UNIT_ROWS)
    if (count := parts.wanted(problem, units, whole.depth_boxes, whole.seconds)) == 1:
        return [whole.scheduled()]
    summing, step, adding = parts.split(problem, count)
    moved = dict(zip(problem.kept, summing.kept, strict=True))
    groups = [[Cut(moved.get(axis, axis), side) for axis, side in own] for own in groups]
    split = _Plan(summing, inner, groups, target, count, step)
    return [split.scheduled().then(*sweeping.schedules(adding, target))]


def _inner(problem: Contraction, target: Target) -> packed.Config:
    inner = tiling.configure(problem, _without_tiles(target))
    lhs = packed.Operand(inner.multiplier.lhs, along_k=True, holds_words=False)
    rhs = packed.Operand(inner.multiplier.rhs, along_k=False, holds_words=False)
    return replace(inner, lhs=lhs, rhs=rhs, group=inner.rows, rhs_prefetches=0)


@lru_cache(maxsize=8)
def _without_tiles(target: Target) -> Target:
    """AMX has a micro-kernel and buffers of its own."""
    return replace(target, features=tuple(x for x in target.features if "amx" not in x))


class _Plan:
    def __init__(
        self,
        problem: Contraction,
        inner: packed.Config,
        groups: Groups,
        target: Target,
        parts: int = 1,
        part_stride: int = 0,
    ) -> None:
        self.problem, self.groups, self.target = problem, groups, target
        self.parts, self.part_stride = parts, part_stride
        self.inner = replace(inner, stores_sums=self._out_is_a_matrix())
        self.held = inner.multiplier.lhs, inner.multiplier.rhs, problem.epilogue.accumulator
        batch = list(map(Cut, axes.Roles.of(problem).batch))
        self.walks = [batch + groups[COLUMNS], groups[ROWS], groups[DEPTH]]
        self.cuts = [cut for own in self.walks for cut in own]
        self.outer_boxes, self.row_boxes, self.depth_boxes = map(boxes.count, self.walks)
        self.all_rows = axes.count(cut.axis for cut in groups[ROWS])
        self.n, self.m, self.k = map(boxes.volume, groups)
        self.words = ceil_div(self.k, inner.multiplier.depth)
        self.nests = [self._nest(array) for array in (A, B, OUT)]

    def scheduled(self) -> Schedule:
        tiles = [[self.groups[g][i].axis for g, i in nest.places[-2:]] for nest in self.nests]
        problem = boxes.launched(self.problem, tiles)
        launch = Launch(problem, gathered, self.config, self.seconds, self._divide)
        return Schedule.of(launch, self.seconds, "gathered")

    @cached_property
    def config(self) -> Config:
        inner, multiplier = self.inner, self.inner.multiplier
        are_words = multiplier.depth == 1 and not multiplier.word.is_complex
        tiles = ceil_div(self.m, inner.rows) * ceil_div(self.n, inner.columns)
        needed = sum(map(len, self._lines)) / max(tiles * (self.words // packed.UNROLL), 1)
        # So few lines cost less to wait for than to fetch.
        fetches = 0 if needed < 0.5 else next((x for x in (1, 2, 4) if x >= 0.8 * needed), 8)
        packs_rhs = not are_words or self.all_rows > shaping.FEW_ROWS
        inner = replace(inner, feeds_l1=inner.feeds_l1 and packs_rhs)
        return Config(inner, tuple(nest.move for nest in self.nests), packs_rhs, fetches)

    @cached_property
    def seconds(self) -> float:
        inner, (a, b, out) = self.inner, (nest.cycles for nest in self.nests)
        n, m, k = (axes.count(x.axis for x in own) / boxes.count(own) for own in self.groups)
        rows = m // inner.rows * inner.rows + round_up(math.ceil(m % inner.rows), SHORT_TILE)
        vectors = max(math.ceil(n / inner.lanes), inner.vectors - 1)
        box = rows * vectors * math.ceil(k / inner.multiplier.depth) * inner.multiplier.cycles
        box += m / inner.rows * (PER_STRIP + PER_TILE * vectors / inner.vectors) + PER_BOX
        packing = self.config.packs_rhs * 2 * k * vectors + PER_BOX
        runs = ceil_div(self.all_rows, MOST_ROWS)
        layer = self.row_boxes * (SLACK * box + a) + runs * (b + packing)
        cycles = self.outer_boxes * (self.depth_boxes * layer + self.row_boxes * out)

        visits = boxes.count(self.groups[COLUMNS]), runs, 1
        waiting = sum(self._traffic(array) * times for array, times in enumerate(visits))
        hidden = min(cycles, waiting) / 2 if self.config.fetches or inner.stores_sums else 0
        return (PER_LAUNCH + cycles + waiting - hidden) * costs.CYCLE

    def _traffic(self, array: int) -> float:
        return traffic.cycles(self.problem, array, self.cuts, self.target)

    @cached_property
    def _lines(self) -> list[list[int]]:
        """Those to prefetch, of a box of each array."""
        is_rare = self.depth_boxes > self.parts and self.row_boxes > 2
        wanted = True, not is_rare, not (is_rare or self.inner.stores_sums)
        return [
            fetching.lines_of(self.cuts, array, layout.dtype.itemsize)
            if wanted[array] and self.words >= packed.UNROLL and self._traffic(array)
            else []
            for array, layout in enumerate(self.problem.layouts)
        ]

    def _out_is_a_matrix(self) -> bool:
        """Whether the micro-kernel can keep its sums in each box of `out`."""
        for own in (self.groups[ROWS], self.groups[COLUMNS]):
            for index, ((outer, _), (inner, side)) in enumerate(pairwise(own), 1):
                continues = side == inner.size and outer.strides[OUT] == side * inner.strides[OUT]
                if boxes.volume(own[:index]) > 1 and not continues:
                    return False
        out, step = self.problem.out, self.groups[COLUMNS][-1].axis.strides[OUT]
        return self.problem.epilogue.is_identity and out.is_plain and step == out.dtype.itemsize

    def _nest(self, array: int) -> Nest:
        first, last = ((group, len(self.groups[group]) - 1) for group in _SIDES[array])
        if array == OUT and self.inner.stores_sums:
            return Nest([first, last], Move("rows", self.inner.lanes), 0)
        cuts = {(g, i): cut for g in _SIDES[array] for i, cut in enumerate(self.groups[g])}
        sides = {x: cut.side for x, cut in cuts.items() if cut.side > 1 or x in (first, last)}
        strides = {x: cuts[x].axis.strides[array] for x in sides}
        nearest_first = sorted(sides, key=lambda x: abs(strides[x]) or math.inf)
        dtype = self.problem.layouts[array].dtype
        lanes = moves.lanes_for(self.target, dtype, self.held[array])

        def nest(row: Place, column: Place, how: Move) -> Nest:
            outer = [x for x in reversed(nearest_first) if x not in (row, column)]
            cycles = math.prod(sides[x] for x in outer) * how.cycles(sides[row], sides[column])
            return Nest([*outer, row, column], how, cycles)

        def beside(column: Place) -> Place:
            return max((x for x in nearest_first if x != column), key=lambda x: min(sides[x], 4))

        longest = max(nearest_first, key=sides.__getitem__)
        found = [nest(beside(longest), longest, Move("elements", 1))]
        if strides[last] in (dtype.itemsize, 0):
            found.append(nest(beside(last), last, Move("rows", lanes)))
        elif strides[nearest_first[0]] == dtype.itemsize:
            how = Move("to columns" if array == OUT else "from columns", lanes)
            found.append(nest(nearest_first[0], last, how))
        return min(found, key=lambda x: x.cycles)

    def _divide(self, threads: int) -> Tasks:
        others = self.parts * self.outer_boxes
        wanted = max(math.ceil(self.seconds / LONGEST_BLOCK), threads)
        runs = max(ceil_div(self.row_boxes, max(MOST_ROWS // self.m, 1)), ceil_div(wanted, others))
        if others * runs < 4 * threads:
            runs = round_up(runs, threads // math.gcd(threads, others))
        runs = min(runs, self.row_boxes)
        units = others * runs
        tasks = task_count(units, self.seconds, threads)
        tasks = units if units <= 2 * tasks else tasks
        kept = ceil_div(self.row_boxes, runs) if self.depth_boxes > self.parts else 1
        buffers, scratch = self._buffers(kept)

        firsts = list(accumulate(map(len, self.walks), initial=0))
        table = boxes.records(self.cuts)
        nests, lines = [], []
        for nest in self.nests:
            nests.append(Span(len(table), len(nest.places)))
            table += (firsts[g + 1] - len(self.groups[g]) + i for g, i in nest.places)
        per_tile = max(self.words // packed.UNROLL * self.config.fetches, 1)
        for own in self._lines:
            lines.append(Span(len(table), ceil_div(len(own), per_tile)))
            table += *own, *[0] * (2 * per_tile)

        sizes = Sizes(
            tasks=tasks,
            units=units,
            outer_boxes=self.outer_boxes,
            runs=runs,
            row_boxes=self.row_boxes,
            parts=self.parts,
            part_stride=self.part_stride,
            depth_boxes=self.depth_boxes,
            totals_step=self.m * buffers[OUT].pitch if kept > 1 else 0,
            groups=tuple(Span(first, stop - first) for first, stop in pairwise(firsts)),
            nests=tuple(nests),
            lines=tuple(lines),
            lines_per_tile=per_tile,
            buffers=buffers,
            table=Words(table),
        )
        sides = ("*".join(str(x.side) for x in self.groups[g]) for g in (ROWS, COLUMNS, DEPTH))
        details = {"box": " x ".join(sides), "moves": ", ".join(x.way for x in self.config.moves)}
        return Tasks(sizes, tasks, scratch, details={**details, "parts": str(self.parts)})

    def _buffers(self, kept: int) -> tuple[tuple[Buffer, ...], int]:
        """Those of a thread that keeps the totals of so many boxes, and their bytes."""
        inner, word = self.inner, self.inner.multiplier.word.itemsize
        width = round_up(self.n, inner.columns)
        # If sums are kept in `out`, only a tile that overhangs its edge needs totals.
        totals = inner.columns if inner.stores_sums else width
        shapes = [
            (self.m, self.k * self.held[A].itemsize),
            (self.k, width * self.held[B].itemsize),
            (kept * self.m, totals * self.held[OUT].itemsize),
            (inner.rows, round_up(self.words, inner.lanes) * word),
            (self.config.packs_rhs * width // inner.columns, self.words * inner.columns * word),
        ]
        *starts, end = accumulate((rows * padded(x) for rows, x in shapes), initial=CACHE_LINE)
        return tuple(map(Buffer, starts, (padded(x) for _, x in shapes))), end
