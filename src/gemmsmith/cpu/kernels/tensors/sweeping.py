"""Which two axes make the tile of `elementwise`, and in what order the tiles come."""

from __future__ import annotations

from functools import partial
from operator import attrgetter
from typing import NamedTuple

from gemmsmith.cpu.kernels import costs
from gemmsmith.cpu.kernels.arithmetic import Arithmetic
from gemmsmith.cpu.kernels.division import padded, shares_for
from gemmsmith.cpu.kernels.launch import Launch, Tasks, Words
from gemmsmith.cpu.kernels.task import CACHE_LINE
from gemmsmith.cpu.kernels.tensors import boxes, moves, parts, traffic
from gemmsmith.cpu.kernels.tensors.boxes import Cut
from gemmsmith.cpu.kernels.tensors.elementwise import Config, Sizes, elementwise
from gemmsmith.cpu.kernels.tensors.moves import Move
from gemmsmith.cpu.target import Target
from gemmsmith.problem import OUT, A, B, Contraction, Problem, Unsupported
from gemmsmith.schedule import Schedule, axes
from gemmsmith.tracer import ceil_div, round_up

ROW_BYTES, TILE_BYTES = 8 << 10, 32 << 10
TRANSPOSED_ROW_BYTES, TRANSPOSED_BYTES = 1 << 10, 128 << 10
BRIEF = 1 << 13
"""So few terms do not repay a search."""
STREAMS = 8
"""Long rows that are summed side by side."""
PER_TILE, PER_ROW, PER_FOLD = 40, 3, 8
"""Cycles."""


class Tiling(NamedTuple):
    cuts: list[Cut]
    """Of the kept axes and then of the summed ones, each ending with one that stands for none."""
    row: int
    column: int
    """Their places in `cuts`."""
    config: Config
    cycles: float


def schedules(problem: Problem, target: Target) -> list[Schedule]:
    assert isinstance(problem, Contraction)
    if problem.has_fixed_order and problem.k > 1:
        raise Unsupported("its order of summation depends on the layout")
    tiling = min((_tiling(problem, *x, target) for x in _tiles(problem)), key=attrgetter("cycles"))
    rank, seconds = len(problem.batch) + 1, tiling.cycles * costs.CYCLE
    units, depth = boxes.count(tiling.cuts[:rank]), boxes.count(tiling.cuts[rank:])
    if (count := parts.wanted(problem, units, depth, seconds)) == 1:
        return [_scheduled(problem, tiling, 1, 0)]
    summing, step, adding = parts.split(problem, count)
    tiling = _tiling(summing, tiling.row, tiling.column, target)
    return [_scheduled(summing, tiling, count, step).then(*schedules(adding, target))]


def _axes(problem: Contraction) -> list[axes.Axis]:
    return [*problem.kept, axes.UNIT, *problem.summed, axes.UNIT]


def _tiles(problem: Contraction) -> list[tuple[int, int]]:
    """The rows and columns worth estimating: the longest axes, and each array's nearest."""
    every, nones = (
        _axes(problem),
        [len(problem.batch), len(problem.batch) + len(problem.summed) + 1],
    )
    if not problem.k:  # Only a tile's axes can be empty.
        return [(nones[0] + 1, max(nones[0] - 1, 0))]
    longest = sorted(range(len(every)), key=lambda i: -every[i].size)[:2]
    columns, rows = {longest[0]}, {*longest, *nones}
    for array in (A, B, OUT):
        moving = sorted((abs(x.strides[array]), i) for i, x in enumerate(every) if x.strides[array])
        columns.update(i for _, i in moving[:1])
        rows.update(i for _, i in moving[:2])
    if problem.batch_count * problem.k <= BRIEF:
        return [(next(x for x in longest if x != column), column) for column in sorted(columns)]
    return [(row, column) for column in sorted(columns) for row in sorted(rows - {column})]


def _tiling(problem: Contraction, row: int, column: int, target: Target) -> Tiling:
    every, rank = _axes(problem), len(problem.batch) + 1
    arithmetic = Arithmetic.of(problem.epilogue.accumulator, target)
    down, across, lanes, size = (
        every[row],
        every[column],
        arithmetic.lanes,
        arithmetic.total.itemsize,
    )
    sums_rows, sums_columns = row >= rank, column >= rank
    operands = problem.operands[: 1 if problem.is_unary else 2]

    def stage(array: int) -> Move | None:
        item, step = operands[array].dtype.itemsize, across.strides[array]
        if down.strides[array] != item or step in (0, item) or down.size < 4:
            return None
        return Move(
            "from columns", moves.lanes_for(target, arithmetic.total, operands[array].dtype)
        )

    stages = tuple(map(stage, range(len(operands))))
    row_bytes, tile_bytes = (
        (TRANSPOSED_ROW_BYTES, TRANSPOSED_BYTES) if any(stages) else (ROW_BYTES, TILE_BYTES)
    )
    columns = boxes.evened(max(across.size, 1), row_bytes // size, lanes)
    most_rows = max(tile_bytes // (round_up(columns, lanes) * size), STREAMS * sums_rows)
    rows = boxes.evened(max(down.size, 1), min(most_rows, 256), lanes if any(stages) else 1)
    cuts = [Cut(axis, {row: rows, column: columns}.get(i, 1)) for i, axis in enumerate(every)]
    keeps_totals = boxes.count(cuts[rank:]) > 1

    def moving(array: int, stride: int) -> float:
        is_whole = stride in (0, problem.layouts[array].dtype.itemsize)
        return 0.7 if is_whole else 1.2 * lanes + 20 * (columns % lanes > 0) / vectors

    vectors = ceil_div(columns, lanes)
    loading = sum(1 if how else moving(i, across.strides[i]) for i, how in enumerate(stages))
    tile = PER_TILE + rows * (PER_ROW + vectors * (loading + arithmetic.cycles))
    tile += sum(how.cycles(rows, columns) for how in stages if how)
    results = (1 if sums_rows else rows) * (PER_FOLD if sums_columns else vectors)
    writing = 1 if sums_columns else moving(OUT, across.strides[OUT])
    cycles = boxes.count(cuts[:rank]) * (
        boxes.count(cuts[rank:]) * (tile + results) + results * writing
    )

    # Lines that one tile leaves in the cache serve the next.
    order = _order(problem, cuts)
    following = next((i for i in reversed(order) if cuts[i].boxes > 1), None)
    near = [Cut(x.axis, x.axis.size) if i == following else x for i, x in enumerate(cuts)]
    cycles += sum(traffic.cycles(problem, x, near, target) for x in (*range(len(operands)), OUT))
    config = Config(arithmetic, sums_rows, sums_columns, stages, keeps_totals)
    return Tiling(cuts, row, column, config, cycles)


def _order(problem: Contraction, cuts: list[Cut]) -> list[int]:
    """The slowest first. An axis is fast if it takes short steps in the larger arrays."""
    rank, weights = len(problem.batch) + 1, [axes.nbytes(problem, (x,)) for x in (A, B, OUT)]
    large = [array for array, weight in enumerate(weights) if 4 * weight >= max(weights)]

    def distance(i: int) -> int:
        return cuts[i].side * min(abs(cuts[i].axis.strides[array]) for array in large)

    # Those that never move come first, which spares each step from passing them.
    kept = sorted(range(rank), key=lambda i: (cuts[i].boxes > 1, -distance(i)))
    return [*kept, *sorted(range(rank, len(cuts)), key=lambda i: cuts[i].boxes > 1)]


def _scheduled(problem: Contraction, tiling: Tiling, count: int, step: int) -> Schedule:
    cuts, row, column, config, cycles = tiling
    rank, order, seconds = len(problem.batch) + 1, _order(problem, cuts), cycles * costs.CYCLE
    arithmetic, units = config.arithmetic, boxes.count(cuts[:rank])
    pitch = padded(round_up(cuts[column].side, arithmetic.lanes) * arithmetic.total.itemsize)
    buffer_bytes = cuts[row].side * pitch
    buffers = max([config.keeps_totals, *(2 + i for i, x in enumerate(config.stages) if x)])
    sizes = partial(
        Sizes,
        units=units,
        parts=count,
        part_stride=step,
        boxes=boxes.count(cuts[rank:]),
        kept_rank=rank,
        summed_rank=len(cuts) - rank,
        row_axis=order.index(row) - rank * config.sums_rows,
        column_axis=order.index(column) - rank * config.sums_columns,
        pitch=pitch,
        buffer_bytes=buffer_bytes,
        table=Words(boxes.records(cuts[i] for i in order)),
    )

    def divide(threads: int) -> Tasks:
        shares = shares_for(count * units, seconds, threads)
        details = {"tile": f"{cuts[row].side} x {cuts[column].side}", "parts": str(count)}
        return Tasks(
            sizes(shares), shares.tasks, CACHE_LINE + buffers * buffer_bytes, details=details
        )

    launched = boxes.launched(problem, [(cuts[row].axis, cuts[column].axis)] * 3)
    return Schedule.of(
        Launch(launched, elementwise, config, seconds, divide), seconds, "elementwise"
    )
