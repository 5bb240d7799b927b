"""Taking several steps a slice of the result at a time, so that intermediates stay in cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gemmsmith.contractions.network import Network, Step, Tensor
from gemmsmith.problem import Temporary
from gemmsmith.tracer import ceil_div

SLICE_BYTES = 4 << 20
"""Of the largest intermediate. An operand that every slice reads whole may be no larger."""
SHORTEST_RUN = 2048
"""The bytes of each array that a slice must have together."""


class Slices(NamedTuple):
    whole: list[Step]
    """The steps that are taken once, first."""
    sliced: list[Step]
    network: Network
    """That of a slice."""
    starts: list[int]
    """Of the slices. They have one size, so the last may overlap the one before."""
    strides: dict[int | Temporary, int]
    """Those of the buffers along the index that is cut."""


def slices(network: Network, steps: Sequence[Step]) -> Slices | None:
    """Along the index of the result that spares the most memory, if any spares much."""
    found = [x for label in steps[-1].out.strides if (x := _along(label, network, steps))]
    return max(found, key=lambda x: (len(x.sliced), len(x.starts)), default=None)


def _along(label: int, network: Network, steps: Sequence[Step]) -> Slices | None:
    def nbytes(x: Tensor) -> int:
        return x.layout.dtype.itemsize * math.prod(network.sizes[own] for own in x.strides)

    sliced: list[Step] = []
    for step in reversed(steps):
        feeds = not sliced or any(step.out is x for later in sliced for x in later.operands)
        shared = sum(nbytes(x) for x in step.operands if label not in x.strides)
        if feeds and label in step.out.strides and shared <= SLICE_BYTES:
            sliced.insert(0, step)
        elif not sliced:
            return None
    largest, size = max((nbytes(x.out) for x in sliced[:-1]), default=0), network.sizes[label]
    if largest <= 2 * SLICE_BYTES:
        return None
    length = ceil_div(size, ceil_div(largest, SLICE_BYTES))
    part = replace(network, sizes={**network.sizes, label: length})
    smaller = {id(x.out): part.dense(x.out.slowest_first) for x in sliced[:-1]}
    moving = [x for step in sliced for x in (*step.operands, step.out) if id(x) not in smaller]
    strides = {x.layout.place.buffer: x.strides[label] for x in moving if label in x.strides}
    if any(0 < abs(stride) * length < SHORTEST_RUN for stride in strides.values()):
        return None

    def cut(x: Tensor) -> Tensor:
        alignment = math.gcd(x.layout.address_alignment, x.strides.get(label, 0))
        return smaller.get(id(x), x._replace(layout=replace(x.layout, address_alignment=alignment)))

    return Slices(
        whole=[step for step in steps if all(step is not x for x in sliced)],
        sliced=[Step(tuple(map(cut, operands)), cut(out)) for operands, out in sliced],
        network=part,
        starts=[min(start, size - length) for start in range(0, size, length)],
        strides=strides,
    )
