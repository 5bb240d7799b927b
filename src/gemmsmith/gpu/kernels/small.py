"""A shallow K: batches of tiny matrices, and tall ones times tiny ones. Memory bounds them.

Each thread computes a patch of the result straight from global memory. Patches are numbered through
the whole batch, so no thread idles at a matrix's edge, and a warp's neighbouring patches use up
every cache line that it brings into L1.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from gemmsmith.dtypes import DType, int32, int64
from gemmsmith.gpu.arguments import OutputForm, batch_position, declare_matrix
from gemmsmith.gpu.extents import memory_seconds
from gemmsmith.gpu.factors import as_factor, working_type
from gemmsmith.gpu.kernels import rules
from gemmsmith.gpu.launch import Gpu, Kernel, Launch
from gemmsmith.gpu.patches import gather_patch
from gemmsmith.gpu.threads import await_previous_kernel, block_id, thread_id
from gemmsmith.precision import Precision
from gemmsmith.problem import Problem, Unsupported
from gemmsmith.schedule import Family, Schedule
from gemmsmith.tiles import SUM_BLOCK, Form
from gemmsmith.tracer import Variable, ceil_div, constant, fma, loop, parameter, when

THREADS = 128


@dataclass(frozen=True)
class Config:
    a: Form
    b: Form
    output: OutputForm
    precision: Precision
    patch: tuple[int, int]
    step: int
    """Elements of K that are loaded at once. It divides K."""
    row_run: int
    """Adjacent rows of a patch that are all in range, or none."""
    index: DType


def small(config: Config) -> None:
    m, n, k, count = (parameter(name, config.index) for name in ("m", "n", "k", "count"))
    (height, width), step, types = config.patch, config.step, config.precision
    index, dtype = block_id().to(config.index) * THREADS + thread_id(), working_type(types)
    down, across = ceil_div(m, height), ceil_div(n, width)
    top, left = index // across % down * height, index % across * width
    position = batch_position(index // across // down, config.output.batch_rank)
    a, b = declare_matrix("a", config.a, position), declare_matrix("b", config.b, position)
    await_previous_kernel()

    with when(index < count):
        sums = [Variable(constant(0, dtype, width), "sum") for _ in range(height)]
        with loop(0, k, step, name="depth") as start:
            xs = gather_patch(a, (top, start), (height, step), (m, None), (config.row_run, step))
            ys = gather_patch(b, (start, left), (step, width), (None, n), (step, config.output.run))
            for row, line in zip(sums, xs, strict=True):
                for x, y in zip(as_factor(line, types.lhs, dtype), ys, strict=True):
                    row.value = fma(x, as_factor(y, types.rhs, dtype), row.value)

        output = config.output.declare(m, n, position)
        for i, row in enumerate(sums):
            # Adding the one block to zero gives -0.0 the sign that a longer sum would.
            output.write(top + i, left, (0 + row.value).to(types.acc.register))


def schedules(problem: Problem, gpu: Gpu) -> list[Schedule]:
    if problem.k > SUM_BLOCK:
        raise Unsupported(f"K is more than {SUM_BLOCK}")
    widest = 2 if working_type(problem.precision).itemsize == 16 else 4
    width = min(problem.n, widest)
    # A taller patch saves loads, but spreads a warp's stores over more sectors.
    tallest = min(problem.m, 4 if problem.k >= 16 else 2)
    heights = [height for height in (1, 2, 4) if height <= tallest]
    return [_schedule(problem, (height, width), gpu) for height in heights]


def _schedule(problem: Problem, patch: tuple[int, int], gpu: Gpu) -> Schedule:
    (height, width), dtype = patch, working_type(problem.precision)
    count = problem.batch_count * ceil_div(problem.m, height) * ceil_div(problem.n, width)
    deepest = 32 // dtype.itemsize
    config = Config(
        Form.aligned(problem.a),
        Form.aligned(problem.b),
        OutputForm.of(problem),
        problem.precision,
        patch,
        step=problem.k if 0 < problem.k <= deepest else math.gcd(problem.k, deepest),
        row_run=math.gcd(problem.m, height),
        index=int32 if count <= 2**30 else int64,
    )
    kernel = Kernel(small, config, gpu.kernel_arch, THREADS)
    launch = Launch(problem, kernel, ceil_div(count, THREADS), lambda: {"count": count})
    seconds = _seconds(problem, config, launch.blocks, gpu)
    return launch.scheduled(seconds, f"{height}x{width}", {"thread tile": f"{height} x {width}"})


def _seconds(problem: Problem, config: Config, blocks: int, gpu: Gpu) -> float:
    """The worst of memory's bandwidth, its latency, and the work of the busiest SM."""
    (height, width), dtype = config.patch, working_type(problem.precision)
    # L1 hands registers about 20 values a cycle.
    loads = problem.k * (height + width) * dtype.itemsize / 4 / 20
    products = problem.k * height * width / gpu.products_per_cycle(dtype)
    busy = ceil_div(blocks, gpu.sms) * THREADS * (max(loads, products) + 1) / gpu.clock
    latency = (1500 + 300 * problem.k / config.step) / gpu.clock
    return math.hypot(max(busy, latency), memory_seconds(problem, gpu))


FAMILY = Family("small", schedules, accept=rules.tiled_on_cores, objection=rules.too_large)
