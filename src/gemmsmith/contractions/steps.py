"""A back end's answer to each step. One that takes no `Contraction` is given plain products."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gemmsmith import backends
from gemmsmith.arrays import View
from gemmsmith.contractions.arithmetic import of_parts
from gemmsmith.dtypes import DType
from gemmsmith.epilogue import Epilogue
from gemmsmith.planning import estimation
from gemmsmith.precision import Precision
from gemmsmith.problem import HOST, B, Contraction, Layout, Place, Problem
from gemmsmith.schedule import Executable, axes


class Served(NamedTuple):
    executable: Executable
    run: estimation.Run
    places: tuple[Place | DType, ...]
    """Of a, b and out. A type stands for the number 1."""


def serve(step: Contraction, device: str, home: str) -> Iterator[Served]:
    # Only a product has the order of reproducible sums, and an estimate of its own.
    needs_product = step.epilogue.needs_estimate or (
        step.is_unary and step.has_fixed_order and step.k > 1
    )
    if backends.named(device).serves_contractions and not needs_product:
        yield _served(step, device, home)
        return
    needed, order = axes.to_copy(step)
    copies, step = axes.with_copies(step, axes.to_join(step, needed), order)
    for copy in copies:
        yield from serve(copy, device, home)
    for part in _real_parts(step):
        plain = axes.as_product(part, *axes.sides(part))
        if not part.is_unary:
            yield _served(plain, device, home)
            continue
        served = _served(_times_one(plain), device, home)
        a, _, out = served.places
        yield served._replace(places=(a, plain.precision.lhs.stage, out))


def _served(problem: Problem, device: str, home: str) -> Served:
    places = tuple(layout.place for layout in problem.layouts)
    problem = problem.with_layouts(
        [replace(x, place=Place(i)) for i, x in enumerate(problem.layouts)]
    )

    def prepare(problem: Problem, kernel: str | None) -> Executable:
        if problem.epilogue.needs_estimate:
            return estimation.Estimated(problem, prepare, kernel, home)
        return backends.prepare(problem, device, kernel, home == HOST)

    def view(x: Layout, *sides: int) -> View:
        strides = (*x.batch_strides, x.row_stride, x.column_stride)
        return View(0, (*problem.batch, *sides), strides, x.dtype, home, x.swapped)

    executable = prepare(problem, None)
    views = view(problem.a, problem.m, problem.k), view(problem.b, problem.k, problem.n)
    return Served(executable, estimation.checking(executable.run, problem, views), places)


def _real_parts(step: Contraction) -> list[Contraction]:
    """A complex 1 would turn an infinite part into NaN, so the parts are summed apart."""
    types = (step.a.dtype, step.precision.lhs.stage, step.out.dtype)
    if not (step.is_unary and all(dtype.is_complex for dtype in types)):
        return [step]

    def part(x: Layout, index: int) -> Layout:
        negated = x.negated != (x.conjugated and index == 1)
        real = replace(x, dtype=x.dtype.real, conjugated=False, negated=negated)
        return real.shifted(index * real.dtype.itemsize)

    cast = Epilogue.cast(step.epilogue.accumulator.real, step.out.dtype.real)
    real = replace(step, precision=of_parts(step.precision), epilogue=cast)
    return [real.with_layouts([part(x, index) for x in step.layouts]) for index in (0, 1)]


def _times_one(problem: Problem) -> Problem:
    lhs = problem.precision.lhs
    one = Layout(Place(B), lhs.stage, (0,) * len(problem.batch), 0, 0)
    precision = Precision(lhs, replace(lhs, memory=lhs.stage), problem.precision.acc)
    return replace(problem, b=one, precision=precision, shares_address=False)
