"""When the family tries fewer multiplications, and its launches for the parts of a `Combined`.

Each part is a stage of its own, so every element of `out` gets its terms in one order.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial, reduce

from gemmsmith.cpu.kernels import costs
from gemmsmith.cpu.kernels.division import padded
from gemmsmith.cpu.kernels.launch import Launch, Tasks
from gemmsmith.cpu.kernels.packed import planning
from gemmsmith.cpu.kernels.packed.combined import PartSizes, combined
from gemmsmith.cpu.kernels.packed.terms import Terms
from gemmsmith.cpu.kernels.packed.tiling import configure
from gemmsmith.cpu.kernels.task import CACHE_LINE
from gemmsmith.cpu.target import Target
from gemmsmith.precision import Precision
from gemmsmith.problem import Combined, Part, Problem
from gemmsmith.schedule import Schedule
from gemmsmith.schedule.rewrites.combining import temporary_for

SMALLEST_PART = 256
"""No product with a shorter side repays its sums, so none is estimated."""
MOST_LEVELS = 2
PER_LINE, PER_STAGE = 9, 200_000
"""Cycles to fetch and add a cache line of a term, and to begin and end a part."""
INTEGER_SLOWNESS = 2
"""Wide integers multiply about this much slower than estimated, so their sums weigh less."""


def levels(problem: Problem, target: Target) -> list[int]:
    side = min(problem.m, problem.n, problem.k)
    return [x for x in range(1, MOST_LEVELS + 1) if side >> x >= SMALLEST_PART]


def is_large(problem: Problem, target: Target) -> bool:
    return min(problem.m, problem.n, problem.k) >= SMALLEST_PART


def schedules(problem: Problem, target: Target) -> list[Schedule]:
    if not isinstance(problem, Combined):
        return planning.schedules(problem, target)
    parts = _Parts(problem, target)
    unwritten = set() if problem.adds else {x.offset for part in problem.parts for x in part.out}
    stages = []
    for part in problem.parts:
        stages.append(parts.launch(part, unwritten).scheduled())
        unwritten -= {x.offset for x in part.out}
    return [reduce(Schedule.then, stages)._replace(label="packed")]


class _Parts:
    """What the parts share. Each is planned as the ordinary product of one real block would be."""

    def __init__(self, problem: Combined, target: Target) -> None:
        dtype = problem.precision.acc.register.real
        self.real = real = replace(problem, precision=Precision.uniform(dtype))
        config, terms = configure(real, target), max(len(x) for part in real.parts for x in part)
        lhs, rhs = (replace(x, holds_words=False) for x in (config.lhs, config.rhs))
        self._config = replace(config, lhs=lhs, rhs=rhs, terms=terms)
        ordinary = planning.launch_with(replace(config, terms=terms), real, target)
        self._seconds, self._divide = ordinary.seconds, cache(ordinary.divide)
        totals = temporary_for(real, pitch=padded(real.n * dtype.itemsize))
        self._problem = replace(problem, inputs=(totals,))

    def launch(self, part: Part, unwritten: set[int]) -> Launch:
        terms = [Terms.of(side, self._config.terms, unwritten) for side in part]
        problem = replace(self._problem, parts=(part,))
        seconds = part_seconds(self.real, part, self._seconds)
        return Launch(problem, combined, self._config, seconds, partial(self.tasks, terms))

    def tasks(self, terms: list[Terms], threads: int) -> Tasks:
        """Panels are never shared, since each part's would take memory for the whole call."""
        tasks = self._divide(threads)
        sizes = tasks.sizes._replace(shares_rhs=False)  # type: ignore[attr-defined]
        return tasks._replace(
            sizes=PartSizes(sizes, *terms),
            scratch_bytes=sizes.places.totals,
            shared_bytes=0,
            counters=2 * sizes.division.open_blocks,
            details={**tasks.details, "panels": "private"},
        )


def part_seconds(block: Problem, part: Part, ordinary: float) -> float:
    m, n, k = block.m, block.n, block.k
    sides = zip(block.layouts, (m * k, k * n, m * n), part, strict=True)
    nbytes = sum(x.dtype.itemsize * count * len(terms) for x, count, terms in sides)
    cycles = block.batch_count * nbytes / CACHE_LINE * PER_LINE + PER_STAGE
    if block.precision.acc.register.is_integer:
        cycles /= INTEGER_SLOWNESS
    return ordinary + cycles * costs.CYCLE
