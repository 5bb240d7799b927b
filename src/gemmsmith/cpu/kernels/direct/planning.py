"""Which of the two kernels suits a product, and what it costs.

The fast path asks these questions of symbols, so sizes are only compared, added and multiplied.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gemmsmith.cpu.kernels import costs
from gemmsmith.cpu.kernels.arithmetic import Arithmetic
from gemmsmith.cpu.kernels.direct.kernels import SPAN, Config, by_dots, by_rows
from gemmsmith.cpu.kernels.division import shares_for
from gemmsmith.cpu.kernels.launch import Launch, Tasks
from gemmsmith.cpu.target import Target
from gemmsmith.problem import Problem
from gemmsmith.schedule import Schedule
from gemmsmith.schedule.rewrites.transpose import may_transpose
from gemmsmith.tracer import ceil_div

FEW_ROWS = 4
"""So many take a flat tile."""
_TENTHS, _BYTES_PER_CYCLE = 10, 20


class Work(NamedTuple):
    actual: int
    least: int
    """If no lane idled, and no load or store took any time but memory's."""
    cycle: int
    """The unit of both, which keeps them whole numbers."""
    divides: bool
    """Whether there are tiles enough for a few threads."""


def turned(problem: Problem, target: Target) -> Problem:
    return problem.transposed() if better_way(problem, target)[0] else problem


def better_way(problem: Problem, target: Target) -> tuple[bool]:
    """For `Transpose`. Vectors should meet contiguous numbers, and fill with a long side."""
    a, b, out = problem.a, problem.b, problem.out
    if not may_transpose(problem):
        return (False,)
    if problem.n == 1 or problem.m == 1:
        return (problem.m != 1,)
    if b.has_contiguous_rows != (a_runs_down := a.row_stride == a.dtype.itemsize):
        return (a_runs_down,)
    if a_runs_down and is_narrow(problem, target) and problem.m > 2 * FEW_ROWS:
        return (True,)
    return (out.row_stride == out.dtype.itemsize,)


def is_narrow(problem: Problem, target: Target) -> bool:
    """Whether a row of the result would leave half of a vector idle."""
    return 2 * problem.n <= Arithmetic.of(problem.epilogue.accumulator, target).lanes


def schedules(whole: Problem, target: Target) -> list[Schedule]:
    problem = replace(whole, batch=(whole.m,), m=1) if whole.groups else whole
    config, kernel = _configure(problem, target), by_dots if takes_dots(problem) else by_rows
    if kernel is by_rows and problem.out.dtype is config.arithmetic.total:
        config = replace(config, stores_sums=problem.out_can_hold_sums)
    return [launch(whole, kernel, config, cycles(problem, target) * costs.CYCLE).scheduled()]


def launch(problem: Problem, kernel: Callable[..., None], config: Config, seconds: float) -> Launch:
    bands = (
        problem.m if problem.groups else problem.batch_count * ceil_div(problem.m, config.height)
    )

    def divide(threads: int) -> Tasks:
        shares = shares_for(bands * ceil_div(problem.n, config.width), seconds, threads)
        return Tasks(shares, shares.tasks, details={"tile": f"{config.height} x {config.width}"})

    return Launch(problem, kernel, config, seconds, divide)


def takes_dots(problem: Problem) -> bool:
    b = problem.b
    is_along_k = b.row_stride == b.dtype.itemsize and not b.has_contiguous_rows
    if problem.m > FEW_ROWS and problem.k <= costs.SHALLOW:
        return False  # Folding each sum would cost more than gathering `b` for a tile's rows.
    return not problem.has_fixed_order and (is_along_k or problem.n == 1)


def _configure(problem: Problem, target: Target) -> Config:
    is_one_row = problem.m == 1
    if takes_dots(problem):
        arithmetic = Arithmetic.along_k(problem.precision, target)
        registers, width = target.registers // arithmetic.registers, min(4, arithmetic.lanes)
        if is_one_row:
            return Config(arithmetic, 1, 1 if problem.n == 1 else width)
        return Config(arithmetic, min(4, (registers - 2) // (width + 1)), width)
    arithmetic = Arithmetic.of(problem.epilogue.accumulator, target)
    if arithmetic.registers == 1 and problem.m > 2 * FEW_ROWS and problem.n > 2 * arithmetic.lanes:
        # The fewest loads for each multiply-add.
        return Config(arithmetic, 6, min(target.registers // 8 * arithmetic.lanes, SPAN))
    # Sums take half of the registers, and a single row needs a register for each load too.
    sums = target.registers // arithmetic.registers // 2
    height = 1 if is_one_row else max(min(sums // 2, FEW_ROWS if problem.m <= FEW_ROWS else 8), 2)
    vectors = min(sums // height, 4 // arithmetic.registers)
    return Config(arithmetic, height, min(max(vectors, 2) * arithmetic.lanes, SPAN))


def cycles(problem: Problem, target: Target) -> float:
    found = work(problem, target)
    return found.actual / found.cycle


def work(problem: Problem, target: Target) -> Work:
    config = _configure(problem, target)
    arithmetic, height, lanes = config.arithmetic, config.height, config.arithmetic.operand_lanes
    a, b, is_dots = problem.a, problem.b, takes_dots(problem)
    b_loads = costs.loading_cycles(b.transposed() if is_dots else b, lanes)
    a_loads = costs.loading_cycles(a, lanes) if is_dots else 0.5
    a_loads, b_loads = a_loads + costs.conversion_cycles(a), b_loads + costs.conversion_cycles(b)
    if not is_dots and a.dtype is not arithmetic.operand:
        a_loads += 2  # Each element is converted alone.
    across = config.width if is_dots else config.width // lanes
    step = round(_TENTHS * max(arithmetic.cycles, b_loads / height + a_loads / across))
    writing = round(_TENTHS * (1 + costs.writing_cycles(problem, arithmetic.lanes)))

    m, n, k, cycle = problem.m, problem.n, problem.k, _TENTHS * lanes
    rows, columns = _filled(m, height), _filled(n, across if is_dots else lanes)
    each = (
        _filled(k, lanes) * step + (4 * arithmetic.registers * cycle + writing)
        if is_dots
        else k * step + writing
    )
    # Arrays of any size come from beyond L1, which matters where each number is used only once.
    nbytes = k * (m * a.dtype.itemsize + n * b.dtype.itemsize) + m * n * problem.out.dtype.itemsize
    moving = nbytes * ceil_div(cycle, _BYTES_PER_CYCLE)
    actual = max(rows * columns * each, moving) + 30 * cycle
    least = m * n * k * round(_TENTHS * arithmetic.cycles) + moving
    count = problem.batch_count
    divides = count * rows * _filled(n, SPAN) >= 4 * height * SPAN
    return Work(count * actual, count * least, cycle, divides)


def _filled(size: int, step: int) -> int:
    """`round_up`, without a division."""
    return size + -size % step
