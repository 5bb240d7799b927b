"""Contracting arrays that are mapped from files, with a bounded part of them in memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gemmsmith import arrays
from gemmsmith.contractions import order, views
from gemmsmith.contractions.blocks import Blocks
from gemmsmith.contractions.calls import Request
from gemmsmith.contractions.subscripts import Equation, Labels
from gemmsmith.large import mappings, out_of_core
from gemmsmith.large.out_of_core import Tiles
from gemmsmith.large.tiling import K_RELUCTANCE
from gemmsmith.planning import handoff
from gemmsmith.tracer import ceil_div

SUMS_AT_ONCE = 5
"""The total, a part, both again side by side, and the new total."""


def is_needed(request: Request, values: Sequence[Any]) -> bool:
    """Whether the files are too large to touch at once."""
    *operands, out = values
    if sum(x.nbytes for x in values if mappings.root(x) is not None) <= out_of_core.DEFAULT_MEMORY:
        return False
    adopted = [arrays.adopt(x) for x in values if x is not None]
    is_numpy = all(type(x) is np.ndarray or np.isscalar(x) for x in adopted)
    if not is_numpy or not (out is None or isinstance(out, np.ndarray)):
        return False
    options = request.options
    is_view = out is None and views.is_view(request.equation(operands), options)
    return not (is_view or handoff.is_needed(options, adopted))


def contract(request: Request, values: Sequence[Any]) -> Any:
    operands, out = [np.asanyarray(x) for x in values[:-1]], values[-1]
    equation = request.equation(operands)
    blocks, sizes = Blocks.of(request, equation, (*operands, out))
    if out is None:
        shape, dtype = [sizes[x] for x in equation.output], blocks.arithmetic.result.numpy
        out = np.empty(shape, dtype, order="F" if request.options.order == "F" else "C")
    elif not out.flags.writeable:
        raise ValueError("out is read-only: map its file with mode 'r+'")
    elif arrays.overlaps_itself(arrays.NUMPY.view(out)):
        raise ValueError("several elements of out share memory: pass an out that is not broadcast")
    must_wait = blocks.arithmetic.epilogue.needs_estimate or out_of_core.is_read(out, operands)
    target = out_of_core.scratch(out) if must_wait and values[-1] is not None else out
    if out.size:
        _contract_tiles(blocks, equation, sizes, operands, target)
    if target is not out:
        mappings.copy(out[None], target[None])
    return out if out.ndim or values[-1] is not None else out[()]


def _contract_tiles(
    blocks: Blocks, equation: Equation, sizes: dict[int, int], operands: list[Any], out: Any
) -> None:
    labels = [*equation.output, *sorted(set(sizes) - set(equation.output))]
    tile = _choose_tile(blocks, equation, sizes, [*operands, out])
    *sources, target = (
        Tiles(x, tuple(map(labels.index, own)))
        for x, own in zip((*operands, out), (*equation.inputs, equation.output), strict=True)
    )

    def windows(own: Sequence[int]) -> Iterator[tuple[slice, ...]]:
        cuts = ([slice(i, i + tile[x]) for i in range(0, sizes[x] or 1, tile[x])] for x in own)
        return itertools.product(*cuts)

    depths = list(windows(labels[out.ndim :]))
    for window in windows(equation.output):
        result, total = target.load(window, needs_values=False), None
        for depth in depths:
            own = [source.load(window + depth) for source in sources]
            if len(depths) == 1:
                blocks.whole(equation, own, result)
            else:
                part = blocks.part(equation, list(map(blocks.narrowed, own)))
                total = part if total is None else blocks.add([total, part])
            del own  # They would still be held while the next tiles are read.
        if total is not None:
            blocks.finish(total, result)
        target.store()
        del result
    for tiles in (*sources, target):
        tiles.drop()


def _choose_tile(
    blocks: Blocks, equation: Equation, sizes: Mapping[int, int], values: Sequence[Any]
) -> dict[int, int]:
    """How much of each index to take at a time, so that all that is resident fits the budget."""
    tile, total = {x: max(size, 1) for x, size in sizes.items()}, blocks.arithmetic.accumulator
    resident: list[tuple[Labels, int]] = [
        (tuple(label for label, size in zip(labels, x.shape, strict=True) if size > 1), x.itemsize)
        for labels, x in zip((*equation.inputs, equation.output), values, strict=True)
        if mappings.root(x) is not None
    ]
    request = blocks.request
    pairs = order.pairs(*equation, sizes, request.optimize, request.reproducible)
    resident += [(x.output, total.itemsize) for x in order.equations(equation, pairs)[:-1]]
    budget = out_of_core.DEFAULT_MEMORY * out_of_core.TILES_SHARE / 2  # A step may copy its tiles.

    def priority(label: int) -> float:
        return tile[label] / (1 if label in equation.output else K_RELUCTANCE)

    while True:
        is_cut = any(tile[x] < sizes[x] for x in sizes if x not in equation.output)
        held = resident + [(equation.output, SUMS_AT_ONCE * total.itemsize)] * is_cut
        nbytes = [itemsize * math.prod(tile[x] for x in labels) for labels, itemsize in held]
        large = (x for (x, _), n in zip(held, nbytes, strict=True) if n > budget / (2 * len(held)))
        free = {x for own in large for x in own if blocks.may_cut_sums or x in equation.output}
        if sum(nbytes) <= budget or not (free := {x for x in free if tile[x] > 1}):
            return tile
        label = max(sorted(free), key=priority)
        tile[label] = ceil_div(sizes[label], ceil_div(sizes[label], tile[label] * 7 // 8))
