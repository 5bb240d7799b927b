"""The kernel of a `Sum`: add its parts in order, and apply the epilogue."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith.cpu.kernels import costs
from gemmsmith.cpu.kernels.arithmetic import Arithmetic
from gemmsmith.cpu.kernels.division import share_of, task_count
from gemmsmith.cpu.kernels.launch import Launch, Tasks
from gemmsmith.cpu.kernels.product import Product
from gemmsmith.cpu.kernels.task import Task
from gemmsmith.cpu.target import Target
from gemmsmith.problem import Sum
from gemmsmith.schedule import Schedule
from gemmsmith.tiles.output import for_each_vector
from gemmsmith.tracer import Index, Value, Variable, ceil_div, loop, minimum

SPAN = 256
"""The columns of one row that are a unit of work."""


class Config(NamedTuple):
    lanes: int
    has_several_parts: bool


class Sizes(NamedTuple):
    tasks: Index
    part_stride: Index


def add_parts(config: Config, sizes: Sizes, batch: Product, task: Task) -> None:
    lanes, spans_per_row = config.lanes, ceil_div(batch.n, SPAN)
    with loop(*share_of(task.index, sizes.tasks, batch.count * batch.m * spans_per_row)) as span:
        row, left = span // spans_per_row, span % spans_per_row * SPAN
        result, i = batch.item(row // batch.m), row % batch.m
        first, out = result.a.at(i, left), result.out.at(i, left)

        def add(j: Value, count: Value | None) -> None:
            total = Variable(first.load(0, j, lanes, count))
            if config.has_several_parts:
                with loop(1, batch.k) as part:
                    total.value += first.shifted(part * sizes.part_stride).load(0, j, lanes, count)
            out.write(0, j, total.value, count)

        for_each_vector(minimum(batch.n - left, SPAN), lanes, add)


def schedule(problem: Sum, target: Target) -> Schedule:
    lanes = Arithmetic.of(problem.epilogue.accumulator, target).lanes
    rows = problem.batch_count * problem.m
    reading = problem.k * lanes * problem.a.dtype.itemsize / costs.MEMORY_BYTES_PER_CYCLE
    cycles = rows * ceil_div(problem.n, lanes) * (reading + costs.writing_cycles(problem, lanes))
    spans, seconds = rows * ceil_div(problem.n, SPAN), cycles * costs.CYCLE

    def divide(threads: int) -> Tasks:
        tasks = task_count(spans, seconds, threads)
        return Tasks(Sizes(tasks, problem.part_stride), tasks)

    return Launch(problem, add_parts, Config(lanes, problem.k > 1), seconds, divide).scheduled()
