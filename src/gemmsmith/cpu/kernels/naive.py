"""The reference family: one output at a time, for any problem at all."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith.cpu.kernels import costs
from gemmsmith.cpu.kernels.launch import Launch, Tasks
from gemmsmith.cpu.kernels.product import Product
from gemmsmith.cpu.kernels.task import Task
from gemmsmith.cpu.target import Target
from gemmsmith.problem import Problem
from gemmsmith.schedule import Family, Schedule
from gemmsmith.tiles import ordered_sum
from gemmsmith.tracer import Index, ceil_div, loop, minimum

PRODUCTS_PER_TASK = 1 << 15
CYCLES_PER_PRODUCT = 4
"""Each waits for the one before."""


class Sizes(NamedTuple):
    per_task: Index


def naive(config: None, sizes: Sizes, batch: Product, task: Task) -> None:
    acc, first = batch.accumulator, task.index * sizes.per_task
    with loop(first, minimum(first + sizes.per_task, batch.count * batch.m * batch.n)) as output:
        row, j = output // batch.n, output % batch.n
        product, i = batch.item(row // batch.m), row % batch.m
        a, b = product.to(acc).operands
        total = ordered_sum(lambda k: (a[i, k], b[k, j]), product.k, acc, keeps_negative_zero=True)
        product.out.write(i, j, total)


def schedules(problem: Problem, target: Target) -> list[Schedule]:
    outputs = problem.batch_count * problem.m * problem.n
    per_task = ceil_div(PRODUCTS_PER_TASK, problem.k + 8)
    tasks = Tasks(Sizes(per_task), ceil_div(outputs, per_task))
    seconds = costs.seconds(problem, target, outputs * (problem.k + 8) * CYCLES_PER_PRODUCT)
    return [Launch(problem, naive, None, seconds, lambda threads: tasks).scheduled()]


FAMILY = Family("naive", schedules)
