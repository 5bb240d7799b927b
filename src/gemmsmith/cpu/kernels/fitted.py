"""The family for operands that fit in cache: the row kernel of `direct`, with a tile to suit.

It copies nothing and masks its edges, so it wins where `packed` and `skinny` would spend their
time on setting out: in batches of modest matrices, and with rows narrower than a tile.
"""

from __future__ import annotations

from gemmsmith.cpu.kernels import costs
from gemmsmith.cpu.kernels.arithmetic import Arithmetic
from gemmsmith.cpu.kernels.direct.kernels import SPAN, Config, Sizes, by_rows
from gemmsmith.cpu.kernels.division import task_count
from gemmsmith.cpu.kernels.launch import Launch, Tasks
from gemmsmith.cpu.kernels.rounding import crowds_l1
from gemmsmith.cpu.kernels.skinny.cutting import starvation
from gemmsmith.cpu.target import Target
from gemmsmith.problem import Problem
from gemmsmith.schedule import Family, Schedule
from gemmsmith.schedule.rewrites import Transpose
from gemmsmith.tiles import SUM_BLOCK
from gemmsmith.tracer import ceil_div

TALLEST = 8
"""Each row's address takes a register."""
FITTED_ROWS = 32
"""With more, the rows that the last tile wastes do not matter."""


def schedules(problem: Problem, target: Target) -> list[Schedule]:
    config = min(_tiles(problem, target), key=lambda x: _cycles(problem, x, target))
    seconds = costs.seconds(problem, target, _cycles(problem, config, target))
    units = problem.batch_count * ceil_div(problem.m, config.height) * ceil_div(problem.n, SPAN)

    def divide(threads: int) -> Tasks:
        tasks = task_count(units, seconds, threads)
        return Tasks(Sizes(tasks), tasks, details={"tile": f"{config.height} x {config.width}"})

    return [Launch(problem, by_rows, config, seconds, divide).scheduled()]


def _tiles(problem: Problem, target: Target) -> list[Config]:
    arithmetic, m = Arithmetic.of(problem.epilogue.accumulator, target), problem.m
    stores_sums = problem.out_can_hold_sums and problem.out.dtype is arithmetic.total
    registers = target.registers // arithmetic.registers - 2
    tiles = []
    for vectors in (2, 4):
        # Besides the sums, a row of `b` is in registers.
        height = min(TALLEST, registers // vectors - 1)
        if height > 0 and vectors * arithmetic.lanes <= SPAN:
            height = ceil_div(m, ceil_div(m, height)) if m <= FITTED_ROWS else height
            tiles.append(Config(arithmetic, height, vectors * arithmetic.lanes, stores_sums))
    return tiles


def _cycles(problem: Problem, config: Config, target: Target) -> float:
    m, n, k, a, b = problem.m, problem.n, problem.k, problem.a, problem.b
    arithmetic, height, lanes = config.arithmetic, config.height, config.arithmetic.lanes
    per_load = costs.vector_cycles(b, lanes) / 2 + costs.conversion_cycles(b)
    # Each band of rows reads its span of `b` anew.
    span_bytes = k * min(n, SPAN) * b.dtype.itemsize
    if m > height and (span_bytes > target.caches.l1 or (crowds_l1(b.row_stride) and k > 16)):
        per_load += target.vector_bytes * arithmetic.registers / costs.L2_BYTES_PER_CYCLE
    per_element = 0.5 if a.dtype is arithmetic.operand else 2.5
    per_sum = 1 if config.stores_sums else 2 + costs.writing_cycles(problem, lanes)

    def per_tile(vectors: int) -> float:
        loads = height * per_element + vectors * per_load
        step = max(height * vectors * arithmetic.cycles, loads, costs.LATENCY) + 0.25
        return k * step + ceil_div(k, SUM_BLOCK) * 10 + height * vectors * per_sum

    wide, rest = divmod(n, config.width)
    per_band = wide * per_tile(config.width // lanes) + ceil_div(rest, lanes) * per_tile(1)
    return problem.batch_count * ceil_div(m, height) * (per_band + 30 * ceil_div(n, SPAN))


FAMILY = Family(
    "fitted", schedules, (Transpose(lambda problem, target: (False, True)),), objection=starvation
)
