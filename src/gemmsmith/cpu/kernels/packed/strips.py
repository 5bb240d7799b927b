"""Covering a strip with tiles: full ones, and shorter or narrower ones along the edges."""

from __future__ import annotations

from functools import partial

from gemmsmith.cpu.kernels.packed.config import Config
from gemmsmith.cpu.kernels.packed.microkernel import Strip, Tile, multiply_tile
from gemmsmith.cpu.kernels.packed.multipliers import TOP_BITS
from gemmsmith.cpu.kernels.routine import routine
from gemmsmith.dtypes import int32
from gemmsmith.tracer import (
    Index,
    Pointer,
    Value,
    Variable,
    ceil_div,
    constant,
    fold_lanes,
    loop,
    maximum,
    minimum,
    otherwise,
    round_up,
    select,
    stack,
    when,
)

SHORT_TILE = 4
"""Rows of the tile for the bottom edge. Fewer would only wait on each FMA's latency."""


@routine
def multiply_strip(config: Config, strip: Strip) -> None:
    """Run the tile along a strip. The rows of `a` stay in L1, and the panels stream from L2."""
    multiply = partial(multiply_tile, config, strip, starts=_starting_sums(config, strip))
    width, lanes, wide = config.columns, config.lanes, _in_wide_tiles(config, strip.columns)

    # A tile that overhangs an edge repeats its last row or vector, which needs no mask or branch.
    def rows_from(first: Index, count: int) -> list[Index]:
        return [minimum(first + i, strip.rows - 1) for i in range(count)]

    def narrow_vectors(column: Value) -> list[Index]:
        last = (strip.columns - 1) // lanes * lanes - column
        return [0, *(minimum(offset, last) for offset in range(lanes, width - lanes, lanes))]

    with when(strip.rows == config.rows):
        done: Index = 0
        if config.panels_at_once > 1:
            broad = config.panels_at_once * width
            done = minimum(wide, strip.columns) // broad * broad
            with loop(0, done, broad) as j:
                multiply(Tile(range(config.rows), j, range(0, broad, lanes)))
        with loop(done, wide, width) as j:
            multiply(Tile(range(config.rows), j, range(0, width, lanes)))
    with otherwise():
        with loop(0, strip.rows, SHORT_TILE) as i:
            short = rows_from(i, min(SHORT_TILE, config.rows))
            with loop(0, wide, width) as j:
                multiply(Tile(short, j, range(0, width, lanes)))
    if config.vectors > 1:
        with loop(wide, strip.columns, width - lanes) as j:
            multiply(Tile(rows_from(0, config.rows), j, narrow_vectors(j)))


def in_whole_tiles(config: Config, columns: Value) -> Value:
    """How many of a strip's columns lie in tiles that do not overhang its end."""
    vectors = ceil_div(columns, config.lanes)
    in_last_tile = config.vectors - minimum(vectors % config.vectors, 1)
    before_last_tile = maximum(vectors - in_last_tile, 0) * config.lanes
    return select(columns % config.lanes == 0, columns, before_last_tile)


def _in_wide_tiles(config: Config, columns: Value) -> Value:
    """The columns that tiles of full width cover, such that narrow tiles cover the rest exactly.

    A narrow tile has one vector less.
    """
    vectors = ceil_div(columns, config.lanes)
    narrow_tiles = round_up(vectors, config.vectors) - vectors
    return maximum(vectors - narrow_tiles * (config.vectors - 1), 0) * config.lanes


def _starting_sums(config: Config, strip: Strip) -> Pointer | None:
    """What each row's sums start from, if the panels' numbers were moved by 128: see `ByteDot`."""
    multiplier, lanes = config.multiplier, config.lanes
    if not multiplier.flips_rhs:
        return None
    starts, moved_zeros = stack(int32, config.rows), constant(TOP_BITS, int32, lanes)
    with loop(strip.rows) as i:
        excess = Variable(multiplier.zero(lanes))
        with loop(0, strip.words, lanes) as k:
            words = strip.a.load(i, k, lanes, count=strip.words - k)
            excess.value = multiplier.multiply_add(words, moved_zeros, excess.value)
        starts[i] = -fold_lanes(excess.value)
    return starts
