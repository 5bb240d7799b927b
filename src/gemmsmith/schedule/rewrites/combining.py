"""What `Strassen` and `ThreeReal` share: when they may be used, and where their totals build up."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from itertools import pairwise

from gemmsmith.epilogue import Epilogue
from gemmsmith.precision import Levels
from gemmsmith.problem import MAX_ALIGNMENT, B, Layout, Place, Problem, Sum, Temporary
from gemmsmith.schedule.protocols import Solver
from gemmsmith.schedule.steps import Schedule
from gemmsmith.tracer import ceil_div, round_up

METHOD = "fewer products"
"""The key, among a schedule's details, that says what was used."""

Totals = Callable[[Problem], Schedule]
"""Schedules a problem that has no epilogue, and whose `out` may be added to."""


def may_combine(problem: Problem) -> bool:
    precision, total = problem.precision, problem.precision.acc.register
    # Integers that wrap form a ring, in which the identities hold exactly.
    if problem.reproducible or not (problem.mode == "fast" or total.is_integer):
        return False
    # A sum of narrower operands would not fit their type.
    if total.bits < 32 or not precision.lhs.register is precision.rhs.register is total:
        return False
    # The two triangles of a symmetric product would round differently.
    return not (problem.groups or problem.encoding or problem.is_symmetric)


def one_band(problem: Problem) -> Problem:
    """A problem of the least size that `finished` asks the totals of."""
    return replace(problem, m=problem.m // _bands(problem))


def finished(problem: Problem, solver: Solver, totals: Totals) -> Schedule:
    """The totals build up in `out` if they can, and otherwise in a temporary, band by band."""
    bands = _bands(problem)
    if bands == 1:
        if problem.epilogue.is_identity:
            return totals(problem)
        return _by_way_of(problem.out, problem, solver, totals)
    tops = [problem.m * i // bands for i in range(bands + 1)]
    parts = (_rows(problem, top, bottom) for top, bottom in pairwise(tops))
    schedules = (_by_way_of(temporary_for(x), x, solver, totals) for x in parts)
    return reduce(Schedule.then, schedules)


def named(schedule: Schedule, suffix: str, method: str) -> Schedule:
    methods = filter(None, (method, schedule.details.get(METHOD)))
    return schedule.noting(suffix, {METHOD: "; ".join(methods)})


def temporary_for(problem: Problem, pitch: int = 0) -> Layout:
    """Room for its totals, in rows that are `pitch` bytes apart, or as near as they can be."""
    dtype, batch = problem.precision.acc.register, problem.batch
    pitch = pitch or round_up(problem.n * dtype.itemsize, MAX_ALIGNMENT)
    nbytes, *strides = (problem.m * pitch * math.prod(batch[i:]) for i in range(len(batch) + 1))
    return Layout(Place(Temporary("totals", nbytes)), dtype, tuple(strides), pitch, dtype.itemsize)


def _bands(problem: Problem) -> int:
    """So many that the totals of one take half of the result's bytes, or 1 if they need none."""
    total, out = problem.precision.acc.register, problem.out
    # Only an input with the strides of `out` can be `out`, whose values the totals would replace.
    steps = [(x.row_stride, x.column_stride) for x in problem.inputs]
    may_be_read = (out.row_stride, out.column_stride) in steps
    if out.dtype is total and out.is_plain and out.has_contiguous_rows and not may_be_read:
        return 1
    return 2 * ceil_div(total.itemsize, out.dtype.itemsize)


def _rows(problem: Problem, top: int, bottom: int) -> Problem:
    layouts = [x.shifted(top * x.row_stride) for x in problem.layouts]
    layouts[B] = problem.b
    return replace(problem, m=bottom - top).with_layouts(layouts)


def _by_way_of(place: Layout, problem: Problem, solver: Solver, totals: Totals) -> Schedule:
    total = problem.precision.acc.register
    precision = replace(problem.precision, acc=Levels(total, total, total))
    bare = replace(problem, out=place, inputs=(), epilogue=Epilogue(total), precision=precision)
    shape = (problem.batch, problem.m, problem.n, 1)
    last = Sum(*shape, place, problem.out, problem.inputs, problem.epilogue)
    return totals(bare).then(solver.backend.add(last))._replace(precision=problem.precision)
