"""Prefetching the next boxes while this one is multiplied, through tables of their lines."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gemmsmith.cpu.kernels.packed.config import UNROLL
from gemmsmith.cpu.kernels.task import CACHE_LINE
from gemmsmith.cpu.kernels.tensors.boxes import Cut
from gemmsmith.cpu.kernels.vectors import prefetch
from gemmsmith.dtypes import uint8
from gemmsmith.tracer import Pointer, Value, minimum, select

MOST_LINES = 1 << 14


def lines_of(cuts: Iterable[Cut], array: int, itemsize: int) -> list[int]:
    """An offset in each cache line of a box, wherever it starts. There are none if it is sparse."""
    run, starts = itemsize, np.zeros(1, np.int64)
    for stride, side in sorted(
        ((x.axis.strides[array], x.side) for x in cuts), key=lambda x: abs(x[0])
    ):
        if 0 <= stride <= run + CACHE_LINE and len(starts) == 1:
            run += stride * (side - 1)
        elif len(starts) * side > MOST_LINES:
            return []
        else:
            starts = (np.arange(side)[:, None] * stride + starts).ravel()
    within = [*range(0, run, CACHE_LINE), run - 1] if run > itemsize else [0]
    return (
        (starts[:, None] + within).ravel().tolist()
        if len(starts) * len(within) <= MOST_LINES
        else []
    )


class Stream(NamedTuple):
    """A box to fetch."""

    address: Value
    offsets: Pointer
    """They are followed by as many zeros as a tile fetches."""
    tiles: Value
    """How many tiles share in it."""


class Ahead(NamedTuple):
    """For a `Strip`. The streams are dealt out in turn to the tiles of a box."""

    streams: tuple[Stream, ...]
    first_tile: Value
    per_tile: Value
    lines: int
    """How many each turn of a tile's loop fetches."""

    def path(self, tile: Value) -> tuple[Pointer, Pointer]:
        left = self.first_tile + tile
        *earlier, last = self.streams
        choices: list[tuple[Value, Sequence[Value]]] = []
        for stream in earlier:
            choices.append((left < stream.tiles, self._start(stream, left)))
            left -= stream.tiles
        address, offsets = self._start(last, minimum(left, last.tiles))
        for is_due, own in reversed(choices):
            address, offsets = select(is_due, own[0], address), select(is_due, own[1], offsets)
        return Pointer.at(address, uint8), Pointer.at(offsets, last.offsets.dtype)

    def fetch(self, path: tuple[Pointer, Pointer], word: Value) -> None:
        box, offsets = path
        own = offsets.shifted(word, self.lines * offsets.dtype.itemsize // UNROLL)
        for line in range(self.lines):
            prefetch(box.shifted(own[line]), level=2)

    def _start(self, stream: Stream, tile: Value) -> tuple[Value, Value]:
        return stream.address, (stream.offsets + tile * self.per_tile).address
