"""Multiplying arrays that are mapped from files, with a bounded part of them in memory."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gemmsmith import arrays, system
from gemmsmith.large import mappings, tiling
from gemmsmith.large.blocks import Block, Blocked, is_array
from gemmsmith.large.tiling import Resident
from gemmsmith.planning import handoff
from gemmsmith.planning.options import BETA, OUT, A, B, Options
from gemmsmith.tracer import ceil_div

DEFAULT_MEMORY = 512_000_000
TILES_SHARE = 0.85  # The rest is for strips on their way, and the kernels' packing buffers.


def is_needed(options: Options, values: Sequence[Any]) -> bool:
    """Whether the files are too large to touch at once."""
    out = values[OUT]
    if sum(x.nbytes for x in values if mappings.root(x) is not None) <= DEFAULT_MEMORY:
        return False
    adopted = [arrays.adopt(value) for value in values]
    is_numpy = all(
        arrays.library_of(x) is arrays.NUMPY or np.isscalar(x) or x is None for x in adopted
    )
    return is_numpy and (out is None or is_array(out)) and not handoff.is_needed(options, adopted)


def multiply(
    options: Options,
    values: Sequence[Any],
    epilogue: Any,
    memory: int | None = None,
    advance: Callable[[float], None] = lambda fraction: None,
) -> Any:
    """`matmul` within `memory` bytes. `advance` is told of each fraction that has been done."""
    a, b, out, *terms = adopted = [arrays.adopt(value) for value in values]
    product = Blocked(options, adopted, epilogue)
    if out is None:
        shape, dtype = product.geometry.result_shape, product.arithmetic.result.numpy
        out = np.empty(shape, dtype, order="F" if options.order == "F" else "C")
    elif not out.flags.writeable:
        raise ValueError("out is read-only: map its file with mode 'r+'")
    elif arrays.overlaps_itself(arrays.NUMPY.view(out)):
        raise ValueError("several elements of out share memory: pass an out that is not broadcast")

    must_wait = product.arithmetic.may_refuse and values[OUT] is not None
    target = scratch(out) if must_wait or is_read(out, [a, b, *terms]) else out
    if target is not out and adopted[BETA]:
        mappings.copy(product.aligned(target), product.aligned(out))
    if out.size:
        aligned = [*product.operands(a, b), *map(product.aligned, (target, *terms))]
        _multiply_tiles(product, aligned, int((memory or DEFAULT_MEMORY) * TILES_SHARE), advance)
    if target is not out:
        mappings.copy(product.aligned(out), product.aligned(target))
    if values[OUT] is not None:
        return values[OUT]
    return out if out.ndim else out[()]


def _multiply_tiles(
    product: Blocked, values: list[Any], budget: int, advance: Callable[[float], None]
) -> None:
    arithmetic, depth = product.arithmetic, product.geometry.k
    *batch, m, n, k = range(len(product.shape) + 1)
    a, b = Tiles(values[A], (*batch, m, k)), Tiles(values[B], (*batch, k, n))
    out, *terms = (Tiles(value, (*batch, m, n)) for value in values[OUT:])

    sizes = (*product.shape, depth)
    mapped = [x.resident for x in (a, b, out, *terms) if mappings.root(x.array) is not None]
    sums = Resident((*batch, m, n), arithmetic.accumulator.itemsize)
    if arithmetic.is_estimated:  # The estimates are in float64.
        mapped.append(Resident((*batch, m, n), 8))
    if arithmetic.may_combine:
        mapped.append(sums)
    tile = tiling.choose_tile(
        sizes, mapped, None if arithmetic.options.reproducible else sums, budget
    )
    steps = math.prod(ceil_div(max(size, 1), side) for size, side in zip(sizes, tile, strict=True))

    total = None
    for window in tiling.windows(sizes, tile):
        if tile[k] < depth:
            total = arithmetic.accumulate(a.load(window), b.load(window), total, out=total)
        if window[k].stop >= depth:
            result = out.load(window, needs_values=bool(values[BETA]))
            blocks = [term.load(window) for term in terms]
            if total is None:
                arithmetic.multiply(a.load(window), b.load(window), result, blocks)
            elif arithmetic.is_bare:
                result[...] = total[0]
            else:
                arithmetic.finish(total, result, blocks)
            out.store()
            total = None
            del result, blocks  # They would still be held while the next tiles are read.
        advance(1 / steps)
    for tiles in (a, b, out, *terms):
        tiles.drop()


class Tiles:
    """One array's tiles, of which the latest is kept. A number is the same in every tile."""

    def __init__(self, array: Any, axes: tuple[int, ...]) -> None:
        self.array, self.axes = array, axes
        self._place: tuple[slice, ...] = ()
        self._tile: Any = None

    @property
    def resident(self) -> Resident:
        axes = (axis for axis, size in zip(self.axes, self.array.shape, strict=True) if size > 1)
        return Resident(tuple(axes), self.array.itemsize)

    def load(self, window: tuple[slice, ...], needs_values: bool = True) -> Any:
        if not is_array(self.array):
            return self.array
        sides = zip(self.axes, self.array.shape, strict=True)
        place = tuple(window[axis] if size > 1 else slice(None) for axis, size in sides)
        if place != self._place:
            self.drop()
            self._place, self._tile = place, self.array[place]
            if not mappings.is_usable_in_place(self._tile):
                self._tile = mappings.buffer_for(self._tile)
                if needs_values:
                    mappings.copy(self._tile, self.array[place])
        return self._tile

    def store(self) -> None:
        if not mappings.is_usable_in_place(target := self.array[self._place]):
            mappings.copy(target, self._tile)

    def drop(self) -> None:
        if self._tile is not None:
            mappings.release(self._tile)
        self._place, self._tile = (), None


def is_read(out: Block, inputs: list[Any]) -> bool:
    def is_changed(x: Block) -> bool:
        views = arrays.NUMPY.view(out), arrays.NUMPY.view(x)
        lenders = arrays.NUMPY.lender(out), arrays.NUMPY.lender(x)
        are_borrowed = all(lender is not None for lender in lenders)
        return arrays.overlaps(*views) or (are_borrowed and arrays.aliased(*views, lenders))

    return any(is_changed(x) for x in inputs if isinstance(x, np.ndarray))


def scratch(out: Block) -> Block:
    """Room for a result that cannot yet be written: a nameless file, if `out` is a large one."""
    owner = mappings.root(out)
    if owner is None or out.nbytes <= mappings.STRIP_BYTES:
        return np.empty_like(out)
    with system.current.nameless_file(owner.filename and os.path.dirname(owner.filename)) as file:
        system.current.reserve(file, out.nbytes)
        return np.asarray(np.memmap(file, out.dtype, "r+", shape=out.shape))
