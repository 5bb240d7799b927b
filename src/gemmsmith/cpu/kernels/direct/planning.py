"""Which of the two kernels suits a product, and what it costs.

The fast path asks these questions of symbols, so sizes are only compared, added and multiplied.
"""

from __future__ import annotations

import math
from dataclasses import replace

from gemmsmith.cpu.kernels import costs
from gemmsmith.cpu.kernels.arithmetic import Arithmetic
from gemmsmith.cpu.kernels.direct.kernels import SPAN, Config, Sizes, by_dots, by_rows
from gemmsmith.cpu.kernels.division import task_count
from gemmsmith.cpu.kernels.launch import Launch, Tasks
from gemmsmith.cpu.target import Target
from gemmsmith.problem import Layout, Problem, Unsupported
from gemmsmith.schedule import Schedule
from gemmsmith.schedule.rewrites.transpose import may_transpose
from gemmsmith.tiles import Form
from gemmsmith.tracer import ceil_div

BRIEF_CYCLES = (20_000, 40_000, 80_000, 160_000)
"""The bounds of the classes of brief products, which gain too little from copies or special tiles to
repay their planning and compiling. The first class runs on one thread."""
MOST_GROUPED_ROWS = 32
"""Each is multiplied alone, so a group of several reads its matrix again, from L2."""
LONGEST_DOT = 1 << 18
"""A lane adds its products in one chain."""
_TENTHS, _BYTES_PER_CYCLE = 10, 20


def is_brief(problem: Problem, target: Target) -> bool:
    if problem.groups:
        b_bytes = problem.k * problem.n * problem.b.dtype.itemsize
        has_few_rows = problem.m <= min(problem.batch_count, MOST_GROUPED_ROWS)
        return has_few_rows and b_bytes <= target.caches.l2 and not problem.encoding
    return _class_of(problem, target) is not None


def objection(problem: Problem, target: Target) -> str | None:
    return None if is_brief(problem, target) else "the product is long enough to repay a closer fit"


def standing_for(problem: Problem, target: Target) -> Problem | None:
    """The problem that stands for every brief one with its types, forms and class."""
    if (index := _class_of(problem, target)) is None:
        return None
    one = _smallest_like(problem)
    way = _turned(one, target)
    typical = 0.75 * BRIEF_CYCLES[index] if index else 0
    count = math.ceil(typical / _cycles(way, _configure(way, target)))
    return replace(one, batch=(max(count, 1), *one.batch[1:]))


def _class_of(problem: Problem, target: Target) -> int | None:
    if problem.encoding or problem.groups:
        return None
    way = _turned(problem, target)
    config = _configure(way, target)
    work, scale = _work(way, config), _TENTHS * config.arithmetic.operand_lanes
    return next((i for i, cycles in enumerate(BRIEF_CYCLES) if work < cycles * scale), None)


def _turned(problem: Problem, target: Target) -> Problem:
    return problem.transposed() if better_way(problem, target)[0] else problem


def _smallest_like(problem: Problem) -> Problem:
    rank = max(len(problem.batch), 1)

    def side(size: int) -> int:
        return 1 if size == 1 else 2

    def plain(layout: Layout) -> Layout:
        form, other = Form.anywhere(layout), 3 * layout.dtype.itemsize
        row, column = (other if x is None else x for x in (form.row_stride, form.column_stride))
        batch = (other,) * rank
        return replace(layout, batch_strides=batch, row_stride=row, column_stride=column)

    sized = replace(problem, batch=(1,) * rank, m=side(problem.m), n=side(problem.n))
    return replace(sized, k=2).with_layouts([plain(layout) for layout in problem.layouts])


def better_way(problem: Problem, target: Target) -> tuple[bool]:
    """For `Transpose`. Vectors should meet contiguous numbers, and fill with a long side."""
    a, b, out = problem.a, problem.b, problem.out
    if not may_transpose(problem):
        return (False,)
    if problem.n == 1 or problem.m == 1:
        return (problem.m != 1,)
    if b.has_contiguous_rows != (a_runs_down := a.row_stride == a.dtype.itemsize):
        return (a_runs_down,)
    return (out.row_stride == out.dtype.itemsize,)


def schedules(whole: Problem, target: Target) -> list[Schedule]:
    problem = replace(whole, batch=(whole.m,), m=1) if whole.groups else whole
    config, kernel = _configure(problem, target), by_dots if _takes_dots(problem) else by_rows
    if kernel is by_dots and problem.k > LONGEST_DOT:
        raise Unsupported(f"K is more than {LONGEST_DOT}")
    if kernel is by_rows and problem.out.dtype is config.arithmetic.total:
        config = replace(config, stores_sums=problem.out_can_hold_sums)
    seconds = _cycles(problem, config) * costs.CYCLE
    units = problem.batch_count * ceil_div(problem.m, config.height) * ceil_div(problem.n, SPAN)

    def divide(threads: int) -> Tasks:
        tasks = task_count(units, seconds, threads)
        return Tasks(Sizes(tasks), tasks, details={"tile": f"{config.height} x {config.width}"})

    return [Launch(whole, kernel, config, seconds, divide).scheduled()]


def _takes_dots(problem: Problem) -> bool:
    b = problem.b
    is_along_k = b.row_stride == b.dtype.itemsize and not b.has_contiguous_rows
    return not problem.has_fixed_order and (is_along_k or problem.n == 1)


def _configure(problem: Problem, target: Target) -> Config:
    is_one_row = problem.m == 1
    if _takes_dots(problem):
        arithmetic = Arithmetic.along_k(problem.precision, target)
        registers, width = target.registers // arithmetic.registers, min(4, arithmetic.lanes)
        if is_one_row:
            return Config(arithmetic, 1, 1 if problem.n == 1 else width)
        return Config(arithmetic, min(4, (registers - 2) // (width + 1)), width)
    arithmetic = Arithmetic.of(problem.epilogue.accumulator, target)
    if is_one_row:
        width = min(4 // arithmetic.registers * arithmetic.lanes, SPAN)
        return Config(arithmetic, 1, width)
    height = {32: 8, 16: 4}.get(target.registers // arithmetic.registers, 2)
    return Config(arithmetic, height, 2 * arithmetic.lanes)


def _cycles(problem: Problem, config: Config) -> float:
    return _work(problem, config) / _TENTHS / config.arithmetic.operand_lanes


def _work(problem: Problem, config: Config) -> int:
    """Tenths of a cycle, times the lanes of an operand. On average half of an edge's tile idles."""
    arithmetic, height, lanes = config.arithmetic, config.height, config.arithmetic.operand_lanes
    a, b, is_dots = problem.a, problem.b, _takes_dots(problem)
    b_loads = costs.vector_cycles(b.transposed() if is_dots else b, lanes)
    a_loads = costs.vector_cycles(a, lanes) if is_dots else 0.5
    a_loads, b_loads = a_loads + costs.conversion_cycles(a), b_loads + costs.conversion_cycles(b)
    if not is_dots and a.dtype is not arithmetic.operand:
        a_loads += 2  # Each element is converted alone.
    across = config.width if is_dots else config.width // lanes
    step = round(_TENTHS * max(arithmetic.cycles, b_loads / height + a_loads / across))
    writing = round(_TENTHS * (2 + costs.writing_cycles(problem, arithmetic.lanes)))

    rows = problem.m + height // 2
    if is_dots:
        per_row = (problem.n + across // 2) * (problem.k * step + (3 * lanes * _TENTHS + writing))
    else:
        per_row = (problem.n + lanes // 2) * (problem.k * step + writing)
    # Arrays of any size come from beyond L1, which matters where each number is used only once.
    m, n, k = problem.m, problem.n, problem.k
    nbytes = k * (m * a.dtype.itemsize + n * b.dtype.itemsize) + m * n * problem.out.dtype.itemsize
    moving = nbytes * ceil_div(_TENTHS * lanes, _BYTES_PER_CYCLE)
    return problem.batch_count * (rows * per_row + moving + 30 * _TENTHS * lanes)
