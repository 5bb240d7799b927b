"""The sizes of layers, blocks and buffers, derived from the target's caches."""

from __future__ import annotations

from functools import partial

from gemmsmith.cpu.kernels import costs
from gemmsmith.cpu.kernels.division import padded
from gemmsmith.cpu.kernels.launch import Launch, Tasks
from gemmsmith.cpu.kernels.packed import blocking, estimate
from gemmsmith.cpu.kernels.packed.blocking import Grid
from gemmsmith.cpu.kernels.packed.config import LAYER_WORDS, MOST_WORDS, Config, Places, Sizes
from gemmsmith.cpu.kernels.packed.kernel import packed
from gemmsmith.cpu.kernels.packed.prepacked import STORED_WORDS
from gemmsmith.cpu.kernels.packed.tiling import configure, mirroring
from gemmsmith.cpu.kernels.rounding import crowds_l1
from gemmsmith.cpu.kernels.task import CACHE_LINE
from gemmsmith.cpu.target import Target
from gemmsmith.problem import Problem
from gemmsmith.schedule import Schedule
from gemmsmith.tiles import SUM_BLOCK
from gemmsmith.tracer import ceil_div, round_up

L2_SHARE = 0.6
"""How much of L2 the panels of one layer fill."""
MOST_COLUMNS = 1100
MOST_SHARED_PANEL_BYTES = 16 << 20


def schedules(problem: Problem, target: Target) -> list[Schedule]:
    found = [launch(problem, target).scheduled()]
    if problem.may_mirror:
        mirrored = launch(problem, target, mirrors=True).scheduled()
        details = {"symmetry": "one triangle is computed, and mirrored"}
        found.append(mirrored._replace(label="mirrored", details=details))
    return found


def launch(problem: Problem, target: Target, mirrors: bool = False) -> Launch:
    config = configure(problem, target)
    if mirrors:
        config = mirroring(config, problem)
    return launch_with(config, problem, target)


def launch_with(config: Config, problem: Problem, target: Target) -> Launch:
    depth = _depth(problem, config, target)
    layers = ceil_div(max(problem.k, 1), depth)
    most_columns = _most_columns(config, depth, target)
    seconds = costs.seconds(problem, target, estimate.cycles(problem, config, layers, most_columns))
    divide = partial(_divide, problem, config, depth, most_columns, seconds)
    return Launch(problem, packed, config, seconds, divide)


def _divide(
    problem: Problem, config: Config, depth: int, most_columns: int, seconds: float, threads: int
) -> Tasks:
    layers = ceil_div(max(problem.k, 1), depth)
    grid = blocking.choose_grid(problem, config, most_columns, seconds, threads)
    division = blocking.divide(problem, config, grid, layers, seconds, threads)
    places = _lay_out(problem, config, grid, depth, division.open_blocks)
    panel_sets = problem.batch_count * grid.column_blocks * layers
    shares = blocking.sharing_pays(grid, seconds, threads)
    shares &= 0 < panel_sets * places.block_stride <= MOST_SHARED_PANEL_BYTES
    copies_lhs = crowds_l1(problem.a.row_stride) and grid.columns > 2 * config.columns

    panels = "shared" if shares else "private" if config.packs_rhs else "prepacked"
    return Tasks(
        Sizes(depth, layers, copies_lhs, shares, places, division),
        total=division.owners + (threads if division.open_blocks else 0),
        scratch_bytes=places.totals + places.totals_bytes,
        shared_bytes=places.shared_panels + shares * panel_sets * places.block_stride,
        counters=2 * (division.open_blocks + shares * panel_sets),
        details={
            "tile": f"{config.rows} x {config.columns}, by {config.multiplier.name}",
            "block": f"{grid.rows} x {grid.columns} x {depth}",
            "panels": panels,
        },
    )


def along_out(problem: Problem, target: Target) -> tuple[bool]:
    """The way round, for `Transpose`, in which vectors of sums run as `out` does."""
    runs_down = problem.n == 1 or abs(problem.out.row_stride) < abs(problem.out.column_stride)
    return (problem.m > 1 and runs_down and not problem.encoding,)


def _depth(problem: Problem, config: Config, target: Target) -> int:
    """Layers are equal, so that the last is no sliver. Threads have no say in them."""
    if problem.has_fixed_order:
        return SUM_BLOCK
    numbers, k = config.multiplier.depth, max(problem.k, 1)
    if config.rhs.panels == config.panel_shape:
        return STORED_WORDS * numbers
    most = LAYER_WORDS * numbers
    # `a` is transposed anew for each block of columns, and shallower layers make those wider.
    if not config.lhs.along_k and _most_columns(config, most, target) < min(problem.n, 512):
        most //= 2
    layers = max(1, round(k / most + 0.25))
    return round_up(ceil_div(k, layers), max(32, config.lanes * numbers))


def _most_columns(config: Config, depth: int, target: Target) -> int:
    # The next layer of a packed weight is fetched into L2 beside this one.
    room = int(target.caches.l2 * L2_SHARE) // (1 if config.packs_rhs else 2)
    panels = min(room // _panel_bytes(config, depth), MOST_COLUMNS // config.columns)
    return max(1, panels // config.panels_at_once) * config.panels_at_once * config.columns


def _lay_out(problem: Problem, config: Config, grid: Grid, depth: int, open_blocks: int) -> Places:
    words, word_size = depth // config.multiplier.depth, config.multiplier.word.itemsize
    assert words <= MOST_WORDS
    panel_stride = padded(_panel_bytes(config, depth))
    block_stride = grid.columns // config.columns * panel_stride if config.packs_rhs else 0
    lhs = CACHE_LINE + block_stride
    staging = lhs + config.group * config.lhs_stride
    # If sums are kept in `out`, only a tile that overhangs its edge needs totals.
    columns = config.columns if config.stores_sums else grid.columns
    totals_stride = padded(columns * problem.precision.acc.register.itemsize)
    are_kept = problem.k > depth
    totals_bytes = (grid.rows if are_kept else config.finished_rows) * totals_stride
    return Places(
        lhs=lhs,
        staging=staging,
        totals=staging + padded(config.lanes * max(words, config.group) * word_size),
        shared_panels=are_kept * open_blocks * totals_bytes,
        panel_stride=panel_stride,
        block_stride=block_stride,
        totals_stride=totals_stride,
        totals_bytes=totals_bytes,
    )


def _panel_bytes(config: Config, depth: int) -> int:
    return depth // config.multiplier.depth * config.columns * config.multiplier.word.itemsize
