"""Walking through arrays of any rank. A *box* is a range of each axis, and the rank is a run-time
number, so one kernel serves them all."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from gemmsmith.dtypes import int64
from gemmsmith.problem import Axis, Contraction, Problem
from gemmsmith.schedule import axes
from gemmsmith.tracer import (
    Index,
    Pointer,
    Value,
    Variable,
    ceil_div,
    loop,
    loop_while,
    minimum,
    otherwise,
    stack,
    subroutine,
    when,
)

MOST_AXES = 128
"""More than subscripts can name."""
SIZE, SIDE, STRIDES, RECORD = 0, 1, 2, 5
"""The words of an axis in a table: its length, a box's side, and the strides of three arrays."""
_ARRAYS = RECORD - STRIDES


class Cut(NamedTuple):
    """An axis, and the side of a box along it."""

    axis: Axis
    side: int = 1

    @property
    def boxes(self) -> int:
        return max(ceil_div(self.axis.size, self.side), 1)


def count(cuts: Iterable[Cut]) -> int:
    return math.prod(cut.boxes for cut in cuts)


def volume(cuts: Iterable[Cut]) -> int:
    return math.prod(cut.side for cut in cuts)


def evened(size: int, side: int, lanes: int) -> int:
    """A side that cuts as few boxes, of which the last is no sliver."""
    even = ceil_div(size, ceil_div(size, side))
    return min(side, size, even + -even % lanes)


def records(cuts: Iterable[Cut]) -> list[int]:
    return [word for (size, strides), side in cuts for word in (size, side, *strides)]


def launched(problem: Contraction, tiles: Sequence[Sequence[Axis]]) -> Problem:
    """What a kernel is given: each of a, b and out as the matrix along two of its axes."""
    plain = axes.as_product(axes.with_axes(problem, (), ()), axes.UNIT, axes.UNIT)
    layouts = [
        replace(layout, row_stride=down.strides[i], column_stride=across.strides[i])
        for i, (layout, (down, across)) in enumerate(zip(plain.layouts, tiles, strict=True))
    ]
    return replace(plain, shares_address=False, n=problem.batch_count, k=problem.k).with_layouts(
        layouts
    )


class Walk:
    """Visits the boxes of `rank` axes in a table, the last axis moving fastest."""

    def __init__(self, table: Pointer, rank: Index) -> None:
        self.table, self.rank = table, rank
        self._state = stack(int64, _ARRAYS + MOST_AXES)

    @contextmanager
    def over(self, first: Index, stop: Index) -> Iterator[Value]:
        """Repeat the block at each of these boxes."""
        self.seek(first)
        with loop(first, stop) as index:
            yield index
            self.advance()

    def seek(self, index: Index) -> None:
        _seek(self._state, self.table, Variable(self.rank).value, Variable(index).value)

    def advance(self) -> None:
        """After the last box comes the first."""
        axis, offsets, positions = Variable(self.rank - 1), self._state, self._state + _ARRAYS
        with loop_while(lambda: axis.value >= 0):
            i = axis.value
            record, position = self.table + i * RECORD, positions[i]
            step = Variable(record[SIDE])
            with when(position + step.value < record[SIZE]):
                axis.value = -1
            with otherwise():
                axis.value, step.value = i - 1, -position
            positions[i] = position + step.value
            for array in range(_ARRAYS):
                offsets[array] += step.value * record[STRIDES + array]

    def offset(self, array: int) -> Value:
        """The bytes from an array's first element to that of the box."""
        return self._state[array]

    def extent(self, axis: Index) -> Value:
        """The side of the box, which may be cut short by the end of the axis."""
        record = self.table + axis * RECORD
        return minimum(record[SIDE], record[SIZE] - self._state[_ARRAYS + axis])


@subroutine
def _seek(state: Pointer, table: Pointer, rank: Value, index: Value) -> None:
    left = Variable(index)
    for array in range(_ARRAYS):
        state[array] = 0
    with loop(rank) as done:
        axis = rank - 1 - done
        record = table + axis * RECORD
        state[_ARRAYS + axis] = 0
        with when(left.value > 0):
            boxes = ceil_div(record[SIZE], record[SIDE])
            position, left.value = left.value % boxes * record[SIDE], left.value // boxes
            state[_ARRAYS + axis] = position
            for array in range(_ARRAYS):
                state[array] += position * record[STRIDES + array]
