"""The family for operands that fit in cache: the kernels of `direct`, with a tile to suit.

It copies nothing, so it wins where `packed` and `skinny` would spend their time on setting out:
with vectors, with results narrower than a tile, and in batches of modest matrices.
"""

from __future__ import annotations

from gemmsmith.cpu.kernels import costs
from gemmsmith.cpu.kernels.arithmetic import Arithmetic
from gemmsmith.cpu.kernels.direct.kernels import SPAN, Config, by_dots, by_rows, chains_of
from gemmsmith.cpu.kernels.direct.planning import launch
from gemmsmith.cpu.kernels.rounding import crowds_l1
from gemmsmith.cpu.kernels.skinny.cutting import starvation
from gemmsmith.cpu.kernels.task import CACHE_LINE
from gemmsmith.cpu.kernels.weaves import Weave
from gemmsmith.cpu.target import Target
from gemmsmith.problem import Layout, Problem
from gemmsmith.schedule import Family, Schedule
from gemmsmith.schedule.rewrites import Transpose
from gemmsmith.tiles import SUM_BLOCK
from gemmsmith.tracer import ceil_div

TALLEST = 8
"""Each row's address takes a register."""
FITTED_ROWS = 32
"""With more, the rows that the last tile wastes do not matter."""
FOLLOWED_ROWS = 16
"""So many rows that are read side by side are each a stream to the prefetcher."""
ISSUING = 0.2
"""Cycles that a load costs even beside multiply-adds. Unlike a panel's, it is seldom aligned."""
PER_BLOCK = 40
"""Cycles to find a block's rows."""


def schedules(problem: Problem, target: Target) -> list[Schedule]:
    config = min(_row_tiles(problem, target), key=lambda x: _rows_cycles(problem, x, target))
    offers = [(by_rows, config, _rows_cycles(problem, config, target))]
    if not problem.has_fixed_order:
        config = _dots_tile(problem, target)
        offers.append((by_dots, config, _dots_cycles(problem, config, target)))
    return [
        launch(problem, kernel, config, costs.seconds(problem, target, cycles)).scheduled()
        for kernel, config, cycles in offers
    ]


def _fitted(size: int, most: int) -> int:
    """The side of the fewest and smallest tiles that cover it."""
    return ceil_div(size, ceil_div(size, most)) if size <= FITTED_ROWS else most


def _row_tiles(problem: Problem, target: Target) -> list[Config]:
    arithmetic, m = Arithmetic.of(problem.epilogue.accumulator, target), problem.m
    stores_sums = problem.out_can_hold_sums and problem.out.dtype is arithmetic.total
    registers = target.registers // arithmetic.registers - 2
    tiles = []
    for vectors in (2, 4):
        # Besides the sums, a row of `b` is in registers.
        height = min(TALLEST, registers // vectors - 1)
        if height > 0 and vectors * arithmetic.lanes <= SPAN:
            height = _fitted(m, height)
            tiles.append(Config(arithmetic, height, vectors * arithmetic.lanes, stores_sums))
    return tiles


def _rows_cycles(problem: Problem, config: Config, target: Target) -> float:
    m, n, k, a, b = problem.m, problem.n, problem.k, problem.a, problem.b
    arithmetic, height, lanes = config.arithmetic, config.height, config.arithmetic.lanes
    per_load = _per_load(b, lanes) + costs.conversion_cycles(b)
    # Each band of rows reads its span of `b` anew.
    span_bytes = k * min(n, config.width) * b.dtype.itemsize
    if m > height and (span_bytes > target.caches.l1 or (crowds_l1(b.row_stride) and k > 16)):
        per_load += target.vector_bytes * arithmetic.registers / costs.L2_BYTES_PER_CYCLE
    per_element = 0.5 if a.dtype is arithmetic.operand else 2.5
    per_sum = 1 if config.stores_sums else 2 + costs.writing_cycles(problem, lanes)

    def per_tile(vectors: int) -> float:
        loads = height * per_element + vectors * per_load
        step = max(height * vectors * arithmetic.cycles, loads, costs.LATENCY)
        step += ISSUING * (height + vectors) * arithmetic.registers**2
        return k * step + ceil_div(k, SUM_BLOCK) * 10 + height * vectors * per_sum

    wide, rest = divmod(n, config.width)
    if rest > config.widest_rest:
        wide, rest = wide + 1, 0
    per_band = wide * per_tile(config.width // lanes) + ceil_div(rest, lanes) * per_tile(1)
    per_band += PER_BLOCK * ceil_div(n, SPAN)
    cycles = problem.batch_count * ceil_div(m, height) * per_band
    # Tiles go down the columns of `b`. If it is wide and comes from memory, no prefetcher follows.
    b_bytes = problem.batch_count * k * n * b.dtype.itemsize
    is_unfetched = b_bytes > target.caches.l2 and n > 2 * config.width and k > FOLLOWED_ROWS
    return cycles + is_unfetched * b_bytes / 4


def _per_load(layout: Layout, lanes: int) -> float:
    """Two whole vectors load in a cycle, but any other takes shuffles."""
    cycles = costs.loading_cycles(layout, lanes)
    return cycles / 2 if cycles == 1 else cycles


def _dots_tile(problem: Problem, target: Target) -> Config:
    arithmetic, n = Arithmetic.along_k(problem.precision, target), problem.n
    weave = Weave.of(problem.b.transposed(), n, arithmetic)
    registers = target.registers // arithmetic.registers - 2
    if not weave or weave.has_gaps or n > min(arithmetic.lanes, registers // 3):
        weave = None
    widest = min(8 if problem.m == 1 and registers > 12 else 4, arithmetic.lanes)
    width = n if weave or n < min(widest, 4) else min(widest, 1 << (n - 1).bit_length())
    # Besides the sums, a vector of each row of `a` is in registers, and so is all of a weave.
    tallest = (registers - (n if weave else 0)) // (width + 1)
    height, size = _fitted(problem.m, min(tallest, 6)), problem.b.dtype.itemsize
    is_long = arithmetic.operand_lanes * size >= CACHE_LINE and problem.k * size > 16 * CACHE_LINE
    return Config(arithmetic, height, width, weave=weave, prefetches=is_long and not weave)


def _dots_cycles(problem: Problem, config: Config, target: Target) -> float:
    m, n, k, a, b = problem.m, problem.n, problem.k, problem.a, problem.b.transposed()
    arithmetic, height, width = config.arithmetic, config.height, config.width
    lanes, from_l2 = arithmetic.operand_lanes, target.vector_bytes / costs.L2_BYTES_PER_CYCLE
    per_a, per_b = _per_load(a, lanes), _per_load(b, lanes)
    if config.weave:
        per_b = config.weave.cycles(arithmetic) / width
    # Operands that several tiles read come from L2 each time, unless they fit L1.
    if k * (min(n, 16) + height) * b.dtype.itemsize > target.caches.l1:
        per_b += from_l2 * (m > height)
        per_a += from_l2 * (n > width and k * height * a.dtype.itemsize > target.caches.l1 // 2)
    loads = height * (per_a + costs.conversion_cycles(a)) + width * per_b
    if not arithmetic.is_interleaved:
        loads += width * costs.conversion_cycles(b)
    step = max(height * width * arithmetic.cycles * 1.1, loads, costs.LATENCY / chains_of(config))
    folding = height * (4 + 2 * width) * arithmetic.registers
    per_tile = ceil_div(k, lanes) * (step + 0.25) + folding + 20
    # A last vector that is not contiguous is collected element by element.
    for count, layout in ((height, a), (0 if config.weave else width, b)):
        per_tile += 0 if layout.has_contiguous_rows else 2 * count * (k % lanes or lanes)
    writing = ceil_div(n, arithmetic.lanes) * (2 + costs.writing_cycles(problem, min(n, lanes)))
    per_band = ceil_div(n, width) * per_tile + height * (writing + 8)
    return problem.batch_count * ceil_div(m, height) * (per_band + PER_BLOCK * ceil_div(n, SPAN))


def _objection(problem: Problem, target: Target) -> str | None:
    if max(problem.m, problem.n) * problem.k * problem.b.dtype.itemsize > 2 * target.caches.l2:
        return "an operand is too large to stay in cache"
    return starvation(problem, target)


FAMILY = Family(
    "fitted", schedules, (Transpose(lambda problem, target: (False, True)),), objection=_objection
)
