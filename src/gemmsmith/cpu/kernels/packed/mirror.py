"""Symmetric sums. Of their squares, each a vector wide, only the lower triangle is multiplied.

When a group of rows has had its last layer, the squares left of the diagonal are transposed in
registers and go through the epilogue a second time. So neither that nor `out` need be symmetric.
"""

from __future__ import annotations

from gemmsmith.cpu.kernels.packed.config import Config
from gemmsmith.cpu.kernels.packed.sharing import Block
from gemmsmith.cpu.kernels.routine import routine
from gemmsmith.cpu.kernels.vectors import transposed
from gemmsmith.tiles import Matrix, Output
from gemmsmith.tracer import Complex, Value, loop, maximum, minimum, round_up, stack, when


def columns_of(config: Config, block: Block, row: Value) -> Value:
    """How many of a block's columns the strip at `row` multiplies."""
    if not config.mirrors:
        return block.product.n
    return minimum(round_up(block.diagonal + row + config.rows, config.lanes), block.product.n)


def finish(config: Config, block: Block, totals: Matrix, top: Value, bottom: Value) -> None:
    """Write a group of rows, and its image. `totals` start at its first row."""
    rows, columns, diagonal = bottom - top, block.product.n, block.diagonal + top
    _write_rows(config, block.product.out.at(top, 0), totals, rows, columns, diagonal)
    _write_image(config, block.image.at(0, top), totals, rows, columns, diagonal)


@routine
def _write_rows(
    config: Config, out: Output, totals: Matrix, rows: Value, columns: Value, diagonal: Value
) -> None:
    """Up to the end of each square on the diagonal."""
    lanes = config.lanes
    with loop(0, rows, lanes) as top:
        height, corner = minimum(rows - top, lanes), diagonal + top
        if totals.dtype.is_complex:
            with when(corner < columns):
                _even_out(config, totals.at(top, corner), height)
        width = minimum(corner + lanes, columns)
        out.at(top, 0).write_block(totals.at(top, 0), height, width, lanes)


@routine
def _write_image(
    config: Config, image: Output, totals: Matrix, rows: Value, columns: Value, diagonal: Value
) -> None:
    """A column of squares at a time, which gives the image's rows their longest runs."""
    lanes = config.lanes
    staged = Matrix.dense(stack(totals.dtype, lanes * config.group), config.group)
    with loop(0, minimum(diagonal + rows - lanes, columns), lanes) as left:
        first = maximum(left + lanes - diagonal, 0)
        with loop(first, rows, lanes) as top:
            square = [totals.load(top + i, left, lanes) for i in range(lanes)]
            for j, column in enumerate(transposed(square)):
                staged.store(j, top, _image_of(config, column))
        image.at(left, first).write_block(staged.at(0, first), lanes, rows - first, lanes)


def _even_out(config: Config, square: Matrix, side: Value) -> None:
    """A complex product rounds by the order of its factors, so the two halves differ a little."""
    with loop(side) as i:
        with loop(i) as j:
            square.store(j, i, _image_of(config, square[i, j]))


def _image_of(config: Config, sums: Value) -> Value:
    """Subtracting leaves a zero positive, as summing does."""
    if isinstance(sums, Complex) and config.conjugates:
        return Complex(sums.real, 0.0 - sums.imag)
    return sums
