"""Which of the two kernels suits a product, and what it costs.

The fast path asks these questions of symbols, so sizes are only compared, added and multiplied.
"""

from __future__ import annotations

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

BRIEF_CYCLES = 40_000
"""A product this short gains little from threads or copies, and would take longer to plan."""
LONGEST_DOT = 1 << 18
"""A lane adds its products in one chain."""
_TENTHS = 10


def is_brief(problem: Problem, target: Target) -> bool:
    if problem.encoding or problem.groups:
        return False
    way = problem.transposed() if better_way(problem, target)[0] else problem
    config = _configure(way, target)
    return _work(way, config) < BRIEF_CYCLES * _TENTHS * config.arithmetic.operand_lanes


def like_all_brief(problem: Problem) -> Problem:
    """The problem that stands for every brief one with its types and forms."""

    def side(size: int) -> int:
        return 1 if size == 1 else 2

    def plain(layout: Layout) -> Layout:
        form, other = Form.anywhere(layout), 3 * layout.dtype.itemsize
        row, column = (other if x is None else x for x in (form.row_stride, form.column_stride))
        batch = (other,) * len(layout.batch_strides)
        return replace(layout, batch_strides=batch, row_stride=row, column_stride=column)

    sized = replace(problem, batch=(2,) * len(problem.batch), m=side(problem.m), n=side(problem.n))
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


def schedules(problem: Problem, target: Target) -> list[Schedule]:
    config, kernel = _configure(problem, target), by_dots if _takes_dots(problem) else by_rows
    if kernel is by_dots and problem.k > LONGEST_DOT:
        raise Unsupported(f"K is more than {LONGEST_DOT}")
    cycles = _work(problem, config) / _TENTHS / config.arithmetic.operand_lanes
    cycles += _rereading_cycles(problem, config, target)
    seconds = costs.seconds(problem, target, cycles)
    units = problem.batch_count * ceil_div(problem.m, config.height) * ceil_div(problem.n, SPAN)

    def divide(threads: int) -> Tasks:
        tasks = task_count(units, seconds, threads)
        return Tasks(Sizes(tasks), tasks, details={"tile": f"{config.height} x {config.width}"})

    return [Launch(problem, kernel, config, seconds, divide).scheduled()]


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
        return Config(arithmetic, 1, min(4 // arithmetic.registers * arithmetic.lanes, SPAN))
    height = {32: 8, 16: 4}.get(target.registers // arithmetic.registers, 2)
    return Config(arithmetic, height, 2 * arithmetic.lanes)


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
    return problem.batch_count * (rows * per_row + 30 * _TENTHS * lanes)


def _rereading_cycles(problem: Problem, config: Config, target: Target) -> float:
    """Each tile reads its columns of `b` anew, which only L1 serves at full speed."""
    span_bytes = problem.k * min(problem.n, SPAN) * problem.b.dtype.itemsize
    if span_bytes <= target.caches.l1:
        return 0
    spans = problem.batch_count * ceil_div(problem.n, SPAN) * ceil_div(problem.m, config.height)
    return spans * span_bytes / (2 * costs.MEMORY_BYTES_PER_CYCLE)
