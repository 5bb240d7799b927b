"""How long the family expects to take on one thread, for comparison with the others."""

from __future__ import annotations

from gemmsmith.cpu.kernels import costs
from gemmsmith.cpu.kernels.packed.blocking import MOST_ROWS
from gemmsmith.cpu.kernels.packed.config import Config
from gemmsmith.cpu.kernels.packed.strips import SHORT_TILE
from gemmsmith.problem import Layout, Problem
from gemmsmith.tracer import ceil_div, round_up

# Cycles of bookkeeping.
PER_LAUNCH, PER_PRODUCT, PER_STRIP = 2000, 200, 50
PER_TRANSPOSED, SCATTERED_BYTES = 6, 5
"""Cycles to transpose a register of sums, and the bytes of their image stored in one cycle."""


def cycles(problem: Problem, config: Config, layers: int, most_columns: int) -> float:
    column_blocks = ceil_div(problem.n, most_columns)
    strips = ceil_div(problem.m, config.rows) * column_blocks * layers
    work = _multiplying(problem, config, layers) + strips * PER_STRIP
    if config.mirrors:
        # The squares on the diagonal are multiplied whole, and by narrow tiles.
        work *= min(1, 0.5 + config.lanes / problem.n)
        work += _mirroring(problem, config)
        column_blocks = ceil_div(column_blocks + 1, 2)
    work += _packing(problem, config, column_blocks) + _writing(problem, config) + PER_PRODUCT
    return problem.batch_count * work + PER_LAUNCH


def _multiplying(problem: Problem, config: Config, layers: int) -> float:
    ragged = problem.m % config.rows
    rows = problem.m - ragged + round_up(ragged, config.rows if config.uses_amx else SHORT_TILE)
    vectors = ceil_div(problem.n, config.lanes)
    narrow_tiles = -vectors % config.vectors
    words = ceil_div(problem.k, config.multiplier.depth)
    return rows * (vectors + narrow_tiles / 3) * (words * config.multiplier.cycles + 2 * layers)


def _mirroring(problem: Problem, config: Config) -> float:
    transposing = PER_TRANSPOSED * config.multiplier.registers / config.lanes
    return problem.m * problem.n / 2 * (transposing + problem.out.dtype.itemsize / SCATTERED_BYTES)


def _packing(problem: Problem, config: Config, column_blocks: int) -> float:
    m, n, k, lanes = problem.m, problem.n, problem.k, config.lanes
    lhs = m * ceil_div(k, lanes) * _per_vector(problem.a, lanes, not config.lhs.along_k)
    rhs = k * ceil_div(n, lanes) * _per_vector(problem.b, lanes, config.rhs.along_k)
    lhs_times = 0 if config.reads_lhs_in_place else column_blocks
    rhs_times = ceil_div(m, MOST_ROWS) if config.packs_rhs else 0
    return lhs * lhs_times + rhs * rhs_times


def _per_vector(layout: Layout, lanes: int, is_transposed: bool) -> float:
    step = min(abs(layout.row_stride), abs(layout.column_stride))
    loading = 1.5 if step <= 2 * layout.dtype.itemsize else 1.2 * lanes
    return loading + 1.5 * is_transposed


def _writing(problem: Problem, config: Config) -> float:
    is_ragged = problem.n % config.lanes > 0
    vectors = is_ragged if config.stores_sums else ceil_div(problem.n, config.lanes)
    per_vector = 1 + costs.writing_cycles(problem, config.lanes)
    return problem.m * (vectors * per_vector + 10 * is_ragged)
