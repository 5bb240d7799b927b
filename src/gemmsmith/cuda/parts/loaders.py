"""Loaders: how a block's threads copy one operand from global memory into a ring's stages."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol

from gemmsmith.cuda.parts.fragments import Packed
from gemmsmith.cuda.parts.layouts import FragmentLayout, Step
from gemmsmith.cuda.parts.tiles import BANK_ROW, CHUNK, SharedTile
from gemmsmith.gpu.threads import from_lane, thread_id
from gemmsmith.tiles import Matrix
from gemmsmith.tracer import (
    Cursor,
    Index,
    Pointer,
    Value,
    ceil_div,
    maximum,
    minimum,
    native,
    select,
)


class Loader(Protocol):
    """Fills a tile with one stage of K after another. A tile's columns run along K."""

    tile: SharedTile
    """Its place in the ring's first slot."""
    lead: int
    """How many stages it reads ahead of the one that it is asked for."""

    def copy(self, slot: Value, share: tuple[int, int], k_left: Value | None) -> None:
        """Do the i-th of n shares of the next stage, into the slot that many bytes on.

        `k_left` is what remains of K from the stage's start, or None if nothing is out of range.
        """

    def advance(self) -> None:
        """Move on to the next stage."""


@dataclass(frozen=True)
class Copying:
    """How a block shares out the copying of a tile."""

    threads: int
    run: int
    """The adjacent elements that one access moves."""
    ragged: bool
    """Whether the matrix may end inside a run."""


class _Runs:
    """The runs of a tile that this thread copies, seen so that they lie along rows."""

    def __init__(
        self, source: Matrix, rows: tuple[Value, Value], tile: SharedTile, copying: Copying
    ) -> None:
        self.tile, self.copying = tile, copying
        first, stop = rows
        self._rows_left, self._depth = stop - first, tile.shape[1]
        k_stride = source.column_stride
        corner = source.address(first, 0)
        if tile.column_major:
            source, tile = source.T, tile.transposed()
        self._target, stride = tile, source.row_stride

        width = BANK_ROW // tile.dtype.itemsize
        layout = FragmentLayout.along_rows(tile.shape, copying.threads, copying.run, width)
        self._steps = sorted(step for step, _ in layout.groups(layout.adjacent_bits(copying.run)))
        self._place = layout.place(thread_id())
        source = replace(source, pointer=corner)
        self._cursor, self._row = Cursor(source.address(*self._place), "source"), 0
        rows_apart = next((row for row, _ in self._steps if row), 0)
        self._pass_stride = _settled(stride * rows_apart)
        last_row = self._steps[-1][0]
        self._stage_stride = _settled(k_stride * self._depth - stride * last_row)

    def advance(self) -> None:
        self._move(self._stage_stride)
        self._row = 0

    def _share(self, index: int, count: int) -> list[Step]:
        """Copies go out in the first half of a step, to have longer to land."""
        size = ceil_div(len(self._steps), ceil_div(count, 2))
        return self._steps[index * size : (index + 1) * size]

    def _source(self, step: Step) -> Pointer:
        """One pointer walks down the rows, which costs fewer instructions than one for each."""
        if step[0] != self._row:
            self._move(self._pass_stride)
            self._row = step[0]
        return self._cursor.pointer + step[1]

    def _move(self, distance: Index) -> None:
        self._cursor.pointer = self._cursor.pointer.shifted(distance)

    def _destination(self, slot: Value, step: Step) -> Pointer:
        return self._target.shifted(slot).at(*self._place, plus=step)

    def _in_range(self, step: Step, k_left: Value) -> tuple[Value, Value]:
        """Whether a run starts inside the matrix, and how much of its row is left from there."""
        left = (self._rows_left, k_left)
        rows, columns = left[::-1] if self.tile.column_major else left
        rows, columns = rows - self._place[0], columns - self._place[1]
        return (rows > step[0]) & (columns > step[1]), columns - step[1]


def _settled(stride: Index) -> Index:
    """The same number, by way of a shuffle: `ptxas` would redo its multiplication at each use."""
    return from_lane(stride, 0) if isinstance(stride, Value) else stride


class AsyncLoader(_Runs):
    """`cp.async`: straight into shared memory, while the thread goes on."""

    lead = 0

    def copy(self, slot: Value, share: tuple[int, int], k_left: Value | None) -> None:
        run, itemsize = self.copying.run, self.tile.dtype.itemsize
        # Only whole chunks can bypass L1, which a tile that is read once would just flush.
        cache = "cg" if run * itemsize == CHUNK else "ca"
        instruction = f"cp.async.{cache}.shared.global [$0], [$1], {run * itemsize}"
        for step in self._share(*share):
            addresses = self._destination(slot, step), self._source(step)
            if k_left is None:
                native(instruction, *addresses)
                continue
            # The hardware reads as many bytes as it is told, and fills the rest with zeros.
            inside, left = self._in_range(step, k_left)
            count = maximum(minimum(left, run), 0) if self.copying.ragged else run
            size = select(inside, count * itemsize, 0)
            native(f"@$3 {instruction}, $2", *addresses, size, k_left > 0)


class RegisterLoader(_Runs):
    """Loads, then stores: for sm_75, and to convert, which `cp.async` cannot.

    Registers hold each run for a whole step between the two, which hides the load's latency.
    """

    lead = 1

    def __init__(
        self,
        source: Matrix,
        rows: tuple[Value, Value],
        tile: SharedTile,
        copying: Copying,
        k: Value,
    ) -> None:
        super().__init__(source, rows, tile, copying)
        self._memory = source.dtype
        self._held = {step: Packed(self._load(step, k), "held") for step in self._steps}
        self.advance()

    def copy(self, slot: Value, share: tuple[int, int], k_left: Value | None) -> None:
        k_ahead = None if k_left is None else k_left - self._depth
        for step in self._share(*share):
            run = self._held[step].value.to(self.tile.dtype)
            self._destination(slot, step).store(run, align=run.lanes * run.dtype.itemsize)
            self._held[step].value = self._load(step, k_ahead)

    def _load(self, step: Step, k_left: Value | None) -> Value:
        mask = None if k_left is None else self._in_range(step, k_left)[0]
        size = self.copying.run * self._memory.itemsize
        return self._source(step).load(self.copying.run, mask=mask, align=size)
