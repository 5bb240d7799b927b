"""The kernel for a tiny `a` times a long `b`. Each lane has a column of `b` and of the result.

Transposed, that is a tall matrix of points times a vector or a tiny matrix. A point's coordinates
lie side by side, so whole vectors of points are read, and their coordinates parted in registers.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from gemmsmith.cpu.kernels import costs
from gemmsmith.cpu.kernels.arithmetic import Arithmetic
from gemmsmith.cpu.kernels.division import runs_of, task_count
from gemmsmith.cpu.kernels.launch import Launch, Tasks
from gemmsmith.cpu.kernels.product import Product
from gemmsmith.cpu.kernels.rounding import EXACT
from gemmsmith.cpu.kernels.task import Task
from gemmsmith.cpu.kernels.vectors import interleaved, parted, shuffles_to_part
from gemmsmith.cpu.target import Target
from gemmsmith.problem import Layout, Problem
from gemmsmith.schedule import Schedule
from gemmsmith.tiles import Matrix, Output
from gemmsmith.tracer import Index, Value, ceil_div, loop, minimum, when


class Weave(NamedTuple):
    """A matrix whose rows are interleaved in memory. Its strides, in elements."""

    row: int
    column: int


@dataclass(frozen=True)
class Config:
    arithmetic: Arithmetic
    m: int
    k: int
    b_weave: Weave | None
    is_out_woven: bool
    """Whether the result's columns follow one another with no gap."""


class Sizes(NamedTuple):
    tasks: Index


def lengthwise(config: Config, sizes: Sizes, batch: Product, task: Task) -> None:
    arithmetic, lanes = config.arithmetic, config.arithmetic.lanes
    # A gap after the last column is no part of the array, so that column is never in a whole load.
    has_gaps = config.b_weave is not None and config.b_weave.column > config.k
    whole = (batch.n - int(has_gaps)) // lanes

    with runs_of(task.index, sizes.tasks, batch.count, ceil_div(batch.n, lanes)) as run:
        product = batch.item(run.line).to(arithmetic.operand)
        a = [[product.a[i, k].splat(lanes) for k in range(config.k)] for i in range(config.m)]

        def multiply(j: Value, count: Value | None) -> None:
            totals = [arithmetic.zero()] * config.m
            for k, b_row in enumerate(_rows_of(config, product.b.at(0, j), count)):
                for i in range(config.m):
                    totals[i] = arithmetic.multiply_add(a[i][k], b_row, totals[i])
            _write(config, product.out.at(0, j), [x.to(batch.accumulator) for x in totals], count)

        with loop(run.start * lanes, minimum(run.stop, whole) * lanes, lanes) as j:
            multiply(j, None)
        with when(run.stop > whole):
            multiply(whole * lanes, batch.n - whole * lanes)


def _rows_of(config: Config, b: Matrix, count: Value | None) -> list[Value]:
    """The first vector of each row."""
    lanes, weave = config.arithmetic.lanes, config.b_weave
    if weave is None:
        return [b.load(k, 0, lanes, count) for k in range(config.k)]
    reach = None if count is None else (count - 1) * weave.column + (config.k - 1) * weave.row + 1
    starts = range(0, weave.column * lanes, lanes)
    rows = parted([_flat(b).load(0, i, lanes, _less(reach, i)) for i in starts])
    return [rows[k * weave.row] for k in range(config.k)]


def _write(config: Config, out: Output, totals: list[Value], count: Value | None) -> None:
    if not config.is_out_woven:
        for i, total in enumerate(totals):
            out.write(i, 0, total, count)
        return
    lanes, reach = config.arithmetic.lanes, None if count is None else count * config.m
    results = [out.finish(x, out.load_inputs(i, 0, lanes, count)) for i, x in enumerate(totals)]
    for i, values in enumerate(interleaved(results)):
        _flat(out.matrix).store(0, i * lanes, values, _less(reach, i * lanes))


def _flat(matrix: Matrix) -> Matrix:
    """Its first row is then all the memory that follows."""
    return replace(matrix, column_stride=matrix.pointer.dtype.itemsize)


def _less(count: Value | None, used: int) -> Value | None:
    return None if count is None else count - used


def schedule(problem: Problem, target: Target) -> Schedule:
    arithmetic = Arithmetic.of(problem.epilogue.accumulator, target)
    b_weave = out_weave = None
    if arithmetic.operand.itemsize >= 4:  # Narrower lanes have no cheap shuffles.
        b_weave, out_weave = _weave(problem.b, problem.k), _weave(problem.out, problem.m)
    is_out_woven = out_weave == Weave(1, problem.m)
    config = Config(arithmetic, problem.m, problem.k, b_weave, is_out_woven)
    seconds = costs.seconds(problem, target, _cycles(problem, config))

    def divide(threads: int) -> Tasks:
        units = problem.batch_count * ceil_div(problem.n, arithmetic.lanes)
        tasks = task_count(units, seconds, threads)
        details = {
            "compiled for": f"{config.m} x any x {config.k}",
            "tile": f"{config.m} x {arithmetic.lanes}",
        }
        return Tasks(Sizes(tasks), tasks, details=details)

    return Launch(problem, lengthwise, config, seconds, divide).scheduled()


def _weave(layout: Layout, rows: int) -> Weave | None:
    size = layout.dtype.itemsize
    row, column = layout.row_stride // size, layout.column_stride // size
    is_whole = layout.row_stride % size == layout.column_stride % size == 0
    is_within = (row > 0 or rows == 1) and 0 <= (rows - 1) * row < column
    return Weave(row, column) if is_whole and is_within and 1 < column <= EXACT else None


def _cycles(problem: Problem, config: Config) -> float:
    m, k, arithmetic, lanes = config.m, config.k, config.arithmetic, config.arithmetic.lanes
    reading = k * costs.vector_cycles(problem.b, lanes)
    if config.b_weave:
        step = config.b_weave.column
        reading = (step + shuffles_to_part(step) / 2) * arithmetic.registers
    writing = m * costs.writing_cycles(problem, lanes)
    if config.is_out_woven:
        writing -= m * costs.vector_cycles(problem.out, lanes)
        writing += (m + shuffles_to_part(m) / 2) * arithmetic.registers
    per_vector = reading + m * k * arithmetic.cycles + writing
    return problem.batch_count * ((ceil_div(problem.n, lanes) + 1) * per_vector + m * k + 30)
