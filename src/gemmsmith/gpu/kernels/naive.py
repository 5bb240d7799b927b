"""One thread for each element of the result. It serves everything, and checks the others."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gemmsmith.dtypes import DType, int64
from gemmsmith.gpu.arguments import OutputForm, batch_position, declare_matrix
from gemmsmith.gpu.extents import memory_seconds
from gemmsmith.gpu.factors import as_factor
from gemmsmith.gpu.groups import group_of_row, size_type
from gemmsmith.gpu.kernels import rules
from gemmsmith.gpu.launch import MAX_BLOCKS, Gpu, Kernel, Launch
from gemmsmith.gpu.threads import block_count, block_id, thread_id
from gemmsmith.precision import Precision
from gemmsmith.problem import Problem
from gemmsmith.quant import Encoding, Format, Panel, decode
from gemmsmith.quant.decoding import OCTET
from gemmsmith.quant.orientation import format_of, weights_on_the_right
from gemmsmith.schedule import Family, Schedule
from gemmsmith.schedule.rewrites import Transpose
from gemmsmith.tiles import Form, Matrix, ordered_sum
from gemmsmith.tracer import (
    Value,
    ceil_div,
    loop,
    parameter,
    select,
)

THREADS = 256


@dataclass(frozen=True)
class Config:
    a: Form
    b: Form
    output: OutputForm
    precision: Precision
    step: int
    """Elements of K that are loaded at once. It divides K."""
    group_sizes: DType | None
    format: Format | None
    """That of B, if it is quantised."""


def naive(config: Config) -> None:
    m, n, k, count = (parameter(name, int64) for name in ("m", "n", "k", "count"))
    first = block_id().to(int64) * THREADS + thread_id()

    with loop(first, count, block_count().to(int64) * THREADS, name="elements") as index:
        # Neighbouring threads take neighbouring columns, so that B and the result coalesce.
        row, column = index // n % m, index % n
        position, depth = batch_position(index // n // m, config.output.batch_rank), k
        if config.group_sizes:
            position, depth = group_of_row(row, k, config.group_sizes)
        a = declare_matrix("a", config.a, position)
        b = declare_matrix("b", config.b, position)
        total = dot(config, (a, row), (b, column), depth)
        config.output.declare(m, n, position).write(row, column, total)


def dot(config: Config, left: tuple[Matrix, Value], right: tuple[Matrix, Value], k: Value) -> Value:
    """The dot product of a row of one matrix and a column of another."""
    (a, row), (b, column), types, step = left, right, config.precision, config.step
    accumulator = types.acc.register

    def factors(depth: Value) -> tuple[Value, Value]:
        xs = as_factor(a.load(row, depth, step), types.lhs, accumulator)
        if config.format:
            ys = _decoded(Panel.of(config.format, b.pointer, k, column), depth, step)
        else:
            ys = b.T.load(column, depth, step)
        return xs, as_factor(ys, types.rhs, accumulator)

    return ordered_sum(factors, k, accumulator, step, keeps_negative_zero=False)


def _decoded(panel: Panel, depth: Value, step: int) -> Value:
    """Weights are decoded eight at a time. A shorter step picks its own from those."""
    weights = decode(panel, depth // OCTET * OCTET)
    while (half := weights.lanes // 2) >= step:
        weights = select(depth & half != 0, weights[half:], weights[:half])
    return weights


def schedules(problem: Problem, gpu: Gpu) -> list[Schedule]:
    a, b = Form.aligned(problem.a), Form.aligned(problem.b)
    format, k = format_of(problem.b), problem.k
    step = math.gcd(k if format else max(a.run(k), b.T.run(k)), OCTET)
    output = OutputForm.of(problem)
    config = Config(a, b, output, problem.precision, step, size_type(problem), format)
    count = problem.m * problem.n * (1 if problem.groups else problem.batch_count)
    kernel = Kernel(naive, config, gpu.kernel_arch, THREADS)
    blocks = min(ceil_div(count, THREADS), MAX_BLOCKS)
    launch = Launch(problem, kernel, blocks, lambda: {"count": count})
    return [launch.scheduled(_seconds(problem, gpu, count, step), "plain")]


def _seconds(problem: Problem, gpu: Gpu, count: int, step: int) -> float:
    """An SM loads for about 4 products a cycle, and a lone thread waits 400 for each step."""
    throughput = count * (problem.k + 8) / (4 * gpu.sms)
    latency = 2500 + 400 * problem.k / step
    computing = max(throughput, latency) / gpu.clock
    return computing + 1.5 * memory_seconds(problem, gpu)


FAMILY = Family(
    "naive",
    schedules,
    rewrites=(Transpose(weights_on_the_right),),
    accept=rules.keep_one_order,
    objection=rules.too_large,
    encodings=(Encoding,),
    serves_groups=True,
)
