"""The kernels for a tiny `a`, held in registers, times a long `b`. A lane finishes a column.

Transposed, that is a tall matrix of points times a vector or a tiny matrix.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith.cpu.kernels import costs
from gemmsmith.cpu.kernels.arithmetic import Arithmetic
from gemmsmith.cpu.kernels.division import Run, runs_of, task_count
from gemmsmith.cpu.kernels.launch import Launch, Tasks
from gemmsmith.cpu.kernels.product import Product
from gemmsmith.cpu.kernels.small.weaves import Weave, has_woven_result, write_rows, writing_cycles
from gemmsmith.cpu.kernels.task import Task
from gemmsmith.cpu.kernels.vectors import fold_each
from gemmsmith.cpu.target import Target
from gemmsmith.problem import Problem
from gemmsmith.schedule import Schedule
from gemmsmith.tiles import Matrix
from gemmsmith.tracer import Index, Value, ceil_div, loop, minimum, when

MOST_FOLDED_ROWS = 8
MOST_FOLDED_VECTORS = 8
"""Along K. Up to so many, all the sizes of a range fill the same number."""


@dataclass(frozen=True)
class Config:
    arithmetic: Arithmetic
    m: int
    steps: int
    """Along K, each of one element or one vector."""
    width: int
    """The columns of a tile."""
    is_out_woven: bool
    b_weave: Weave | None = None


class Sizes(NamedTuple):
    tasks: Index


def lengthwise(config: Config, sizes: Sizes, batch: Product, task: Task) -> None:
    """Each lane sums its own column, in the reproducible order."""
    arithmetic, lanes, depth = config.arithmetic, config.width, range(config.steps)

    with runs_of(task.index, sizes.tasks, batch.count, ceil_div(batch.n, lanes)) as run:
        product = batch.item(run.line).to(arithmetic.operand)
        a = [[product.a[i, k].splat(lanes) for k in depth] for i in range(config.m)]

        def multiply(b: Matrix, count: Value | None) -> list[Value]:
            if config.b_weave:
                b_rows = config.b_weave.load(b, lanes, count)
            else:
                b_rows = [b.load(k, 0, lanes, count) for k in depth]
            return [_dot(arithmetic, a_row, b_rows) for a_row in a]

        _write_tiles(config, product, run, multiply)


def folded(config: Config, sizes: Sizes, batch: Product, task: Task) -> None:
    """Vectors run down the columns, and the lanes of a tile's sums are folded together."""
    arithmetic, lanes = config.arithmetic, config.arithmetic.operand_lanes
    last = (config.steps - 1) * lanes

    def along_k(matrix: Matrix, row: Index) -> list[Value]:
        whole = [matrix.load(row, k, lanes) for k in range(0, last, lanes)]
        return [*whole, matrix.load(row, last, lanes, batch.k - last)]

    with runs_of(task.index, sizes.tasks, batch.count, ceil_div(batch.n, config.width)) as run:
        product = batch.item(run.line).to(arithmetic.operand)
        a = [along_k(product.a, i) for i in range(config.m)]

        def multiply(b: Matrix, count: Value | None) -> list[Value]:
            by_column = []
            for j in range(config.width):
                column = along_k(b.T, j if count is None else minimum(j, count - 1))
                by_column.append([_dot(arithmetic, a_row, column) for a_row in a])
            return [fold_each(row, arithmetic.add) for row in zip(*by_column, strict=True)]

        _write_tiles(config, product, run, multiply)


def _dot(arithmetic: Arithmetic, xs: list[Value], ys: list[Value]) -> Value:
    total = arithmetic.zero()
    for x, y in zip(xs, ys, strict=True):
        total = arithmetic.multiply_add(x, y, total)
    return total


def _write_tiles(
    config: Config,
    product: Product,
    run: Run,
    multiply: Callable[[Matrix, Value | None], list[Value]],
) -> None:
    def write(j: Value, count: Value | None) -> None:
        totals = [x.to(product.accumulator) for x in multiply(product.b.at(0, j), count)]
        write_rows(product.out.at(0, j), totals, count, config.is_out_woven)

    # A gap after the last column is no part of the array, so that column is in no whole tile.
    width, has_gaps = config.width, bool(config.b_weave and config.b_weave.has_gaps)
    whole = (product.n - int(has_gaps)) // width
    with loop(run.start * width, minimum(run.stop, whole) * width, width) as j:
        write(j, None)
    with when(run.stop > whole):
        write(whole * width, product.n - whole * width)


def by_lanes(problem: Problem, target: Target) -> Schedule:
    arithmetic = Arithmetic.of(problem.epilogue.accumulator, target)
    m, k, lanes = problem.m, problem.k, arithmetic.lanes
    weave = Weave.of(problem.b, k, arithmetic)
    config = Config(arithmetic, m, k, lanes, has_woven_result(problem, arithmetic), weave)
    reading = weave.cycles(arithmetic) if weave else k * costs.vector_cycles(problem.b, lanes)
    return _schedule(lengthwise, config, problem, target, reading + m * k * arithmetic.cycles)


def can_fold(problem: Problem, target: Target) -> bool:
    lanes = Arithmetic.along_k(problem.precision, target).operand_lanes
    is_short = problem.m <= MOST_FOLDED_ROWS and 1 < problem.k <= MOST_FOLDED_VECTORS * lanes
    return is_short and problem.b.transposed().has_contiguous_rows and not problem.has_fixed_order


def by_folds(problem: Problem, target: Target) -> Schedule:
    arithmetic, m = Arithmetic.along_k(problem.precision, target), problem.m
    steps = ceil_div(problem.k, arithmetic.operand_lanes)
    widest = 8 if m * arithmetic.registers <= 2 else 4
    width = min(widest, arithmetic.lanes, 1 << (problem.n - 1).bit_length())
    config = Config(arithmetic, m, steps, width, has_woven_result(problem, arithmetic))
    per_column = steps * max(m * arithmetic.cycles, 0.7) + 1.5 * m * arithmetic.registers
    return _schedule(folded, config, problem, target, width * per_column)


def _schedule(
    kernel: Callable[..., None], config: Config, problem: Problem, target: Target, summing: float
) -> Schedule:
    tiles = ceil_div(problem.n, config.width)
    per_tile = summing + writing_cycles(problem, config.arithmetic, config.width)
    per_product = (tiles + 1) * per_tile + problem.m * problem.k + 30
    seconds = costs.seconds(problem, target, problem.batch_count * per_product)

    def divide(threads: int) -> Tasks:
        tasks = task_count(problem.batch_count * tiles, seconds, threads)
        details = {"method": kernel.__name__, "tile": f"{config.m} x {config.width}"}
        return Tasks(Sizes(tasks), tasks, details=details)

    return Launch(problem, kernel, config, seconds, divide).scheduled()
