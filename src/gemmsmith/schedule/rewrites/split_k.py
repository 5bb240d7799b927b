"""Split K, for a small result and a deep K, where K alone has enough work for the whole machine.

The parts are multiplied as a batch, into a temporary of the accumulator's type. A last step adds
them in a fixed order, and applies the epilogue.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gemmsmith.epilogue import Epilogue
from gemmsmith.precision import Levels, Precision
from gemmsmith.problem import MAX_ALIGNMENT, Layout, Place, Problem, Sum, Temporary, Unsupported
from gemmsmith.schedule.protocols import Machine, Solver
from gemmsmith.schedule.steps import Schedule
from gemmsmith.tracer import round_up


class Cut(NamedTuple):
    """So many equal parts of K. What they leave is one more."""

    parts: int
    depth: int
    """A multiple of `MAX_ALIGNMENT`, which keeps the alignment of every type."""


@dataclass(frozen=True)
class SplitK:
    cuts: Callable[[Problem, Machine], Sequence[Cut]]
    """Those that are worth trying. They depend on the shape alone, and so do the result's bits."""
    keeps_whole: bool = True
    """Whether the problem is also offered uncut."""

    def __call__(self, problem: Problem, solver: Solver) -> list[Schedule]:
        found = solver.every(problem) if self.keeps_whole else []
        try:
            check_splits(problem)
            found += [
                _split(problem, x, solver) for x in self.cuts(problem, solver.backend.machine)
            ]
        except Unsupported:
            if not found:
                raise
        return found


def check_splits(problem: Problem) -> None:
    if problem.has_fixed_order:
        raise Unsupported("its order of summation depends on the shape, so it is not reproducible")
    if problem.groups or problem.encoding:
        raise Unsupported("only an ordinary product of plain arrays is split")


def _split(problem: Problem, cut: Cut, solver: Solver) -> Schedule:
    dtype, batch, (parts, depth) = problem.precision.acc.register, problem.batch, cut
    rest = problem.k - parts * depth
    pitch = round_up(problem.n * dtype.itemsize, MAX_ALIGNMENT)
    part_bytes, *strides = (problem.m * pitch * math.prod(batch[i:]) for i in range(len(batch) + 1))
    place = Place(Temporary("sums", (parts + bool(rest)) * part_bytes))
    sums = Layout(place, dtype, tuple(strides), pitch, dtype.itemsize)

    summing = replace(
        problem,
        inputs=(),
        epilogue=Epilogue(dtype),
        precision=_unfinished(problem.precision),
        permitted=problem.permitted and _unfinished(problem.permitted),
    )
    layouts = (problem.a, problem.b, sums)
    steps = (depth * problem.a.column_stride, depth * problem.b.row_stride, part_bytes)
    a, b, out = (
        replace(x, batch_strides=(step, *x.batch_strides))
        for x, step in zip(layouts, steps, strict=True)
    )
    schedule = solver.best(replace(summing, batch=(parts, *batch), k=depth, a=a, b=b, out=out))
    if rest:
        a, b, out = (x.shifted(parts * step) for x, step in zip(layouts, steps, strict=True))
        schedule = schedule.beside(solver.best(replace(summing, k=rest, a=a, b=b, out=out)))

    shape = (batch, problem.m, problem.n, parts + bool(rest))
    adding = Sum(*shape, sums, problem.out, problem.inputs, problem.epilogue, part_bytes)
    details = {"split K": f"{parts} parts of {depth}, and {rest} left over"}
    schedule = schedule.then(solver.backend.add(adding)).noting(f" split {parts}", details)
    return schedule._replace(precision=replace(schedule.precision, acc=problem.precision.acc))


def _unfinished(precision: Precision) -> Precision:
    dtype = precision.acc.register
    return replace(precision, acc=Levels(dtype, dtype, dtype))
