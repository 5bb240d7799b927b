"""The boxes of `gathered`: long runs of every array, in matrices that fit the cache together."""

from __future__ import annotations

from gemmsmith.cpu.kernels.packed.config import Config
from gemmsmith.cpu.kernels.task import CACHE_LINE
from gemmsmith.cpu.kernels.tensors import boxes, parts, traffic
from gemmsmith.cpu.kernels.tensors.boxes import Cut
from gemmsmith.cpu.kernels.tensors.gathered import COLUMNS, DEPTH, ROWS
from gemmsmith.cpu.target import Target
from gemmsmith.problem import OUT, A, B, Contraction
from gemmsmith.schedule import axes

LAYER, DEEPEST_LAYER = 192, 1024
"""The words in a box of K: the least that the micro-kernel wants, and what long runs may need."""
BOX_ROWS, LONGEST_SIDE = 64, 1024
SHALLOW, WIDEST = 64, 4096
"""With so shallow a K the time goes into writing, which is fastest in whole rows."""
L2_SHARE = 0.75
LONG_RUN = 1024
"""Bytes."""
FEW_ROWS = 64
"""So few make no use of a wide `b`, and do not repay making panels of it."""
FEWEST_BOXES = 16
"""Of a result that threads are to share."""

Groups = list[list[Cut]]
"""The columns, the rows and K, each with its slowest axis first."""


def choose(problem: Contraction, inner: Config, target: Target) -> Groups:
    """They depend on no number of threads, since those of K decide the result's bits."""
    shape = _Shape(problem, inner, target)
    if problem.k <= SHALLOW and axes.nbytes(problem, (OUT,)) > 2 * axes.nbytes(problem, (A, B)):
        shape.fill(DEPTH, SHALLOW)
        shape.fill(ROWS, 2 * inner.rows)
        shape.fill(COLUMNS, WIDEST, longest=WIDEST)
    shape.lengthen_runs(CACHE_LINE)
    shape.fill(COLUMNS, 4 * inner.columns)
    shape.fill(DEPTH, LAYER * shape.numbers)
    shape.fill(ROWS, BOX_ROWS // 2)
    shape.lengthen_runs(2 * CACHE_LINE)
    shape.fill(COLUMNS, LONGEST_SIDE // 3)
    shape.lengthen_runs(LONG_RUN)
    shape.fill(ROWS, BOX_ROWS)
    shape.fill(COLUMNS, LONGEST_SIDE)
    if problem.k < 8 * parts.FEWEST_TERMS:  # A deeper one is split.
        shape.divide(ROWS, inner.rows)
        shape.divide(COLUMNS, 2 * inner.columns, FEWEST_BOXES // 4)

    def evened(cut: Cut) -> Cut:
        step = next(x for x in (inner.lanes, inner.rows, 1) if cut.side >= x)
        return Cut(cut.axis, boxes.evened(cut.axis.size, cut.side, step))

    return [list(map(evened, group)) for group in shape.groups]


class _Shape:
    """Boxes that start as one element, and grow."""

    def __init__(self, problem: Contraction, inner: Config, target: Target) -> None:
        batch, rows, columns = axes.Roles.of(problem)
        nearest = [axes.fastest((*problem.kept, *problem.summed), x) for x in (A, B, OUT)]
        # Vectors run along the last axis of the columns, and of K.
        if nearest[B] in columns and nearest[OUT] not in columns:
            columns = axes.slowest_first(columns, B)
        depth = axes.slowest_first(problem.summed, A if nearest[A] in problem.summed else B)
        self.groups = [list(map(Cut, own or [axes.UNIT])) for own in (columns, rows, depth)]
        self.numbers = min(inner.multiplier.depth, 4)
        self._problem, self._batch = problem, axes.count(batch)
        self._types = inner.multiplier.lhs, inner.multiplier.rhs, problem.epilogue.accumulator
        self._room = target.caches.l2 * L2_SHARE / (4 if axes.count(rows) <= FEW_ROWS else 1)

    def fill(self, group: int, wanted: int, longest: int = LONGEST_SIDE) -> None:
        for index in reversed(range(len(self.groups[group]))):
            while boxes.volume(self.groups[group]) < wanted and self._grow(group, index, longest):
                pass

    def lengthen_runs(self, wanted: int) -> None:
        """The array that loses the most to its short runs goes first."""
        problem, growing = self._problem, {x: axes.nbytes(self._problem, (x,)) for x in (A, B, OUT)}
        while growing:
            places = {x: (g, i) for g, own in enumerate(self.groups) for i, x in enumerate(own)}
            runs = {
                x: traffic.run_of(places, x, problem.layouts[x].dtype.itemsize) for x in growing
            }
            array = max(growing, key=lambda x: growing[x] / runs[x][0])
            run, last = runs[array]
            if run >= wanted or last is None or not self._grow(*places[last]):
                del growing[array]

    def divide(self, group: int, least: int, wanted: int = FEWEST_BOXES) -> None:
        """Halve a group's boxes until the result has enough of them."""
        own = self.groups[group]
        while boxes.volume(own) >= 2 * least:
            if self._batch * boxes.count((*self.groups[COLUMNS], *self.groups[ROWS])) >= wanted:
                return
            index = next(i for i, cut in enumerate(own) if cut.side > 1)
            own[index] = Cut(own[index].axis, (own[index].side + 1) // 2)

    def _grow(self, group: int, index: int, longest: int = LONGEST_SIDE) -> bool:
        own = self.groups[group]
        axis, side = old = own[index]
        longest = DEEPEST_LAYER * self.numbers if group == DEPTH else longest
        for new in (axis.size, 2 * side) if axis.size <= 3 * side else (2 * side,):
            own[index] = Cut(axis, min(new, axis.size))
            n, m, k = map(boxes.volume, self.groups)
            counts = zip((m * k, k * n, m * n), self._types, strict=True)
            fits = sum(count * dtype.itemsize for count, dtype in counts) <= self._room
            if side < axis.size and fits and boxes.volume(own) <= longest:
                return True
        own[index] = old
        return False
