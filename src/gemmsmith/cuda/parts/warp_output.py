"""From a warp's sums to the result in global memory, with stores as wide as it allows."""

from __future__ import annotations

from collections.abc import Iterator

from gemmsmith.cuda.parts.fragments import read_fragment, warp_barrier, write_fragment
from gemmsmith.cuda.parts.layouts import FragmentLayout, walk
from gemmsmith.cuda.parts.tiles import BANK_ROW, CHUNK, SharedTile, Swizzle
from gemmsmith.dtypes import DType, bool_
from gemmsmith.gpu.arguments import WIDEST_RUN, OutputForm
from gemmsmith.gpu.threads import lane_id, warp_id
from gemmsmith.tiles import Output
from gemmsmith.tracer import Pointer, Value, vector

STRIP = 32
"""The rows that are finished at a time, which bounds the registers and shared memory needed."""


def scratch_bytes(layout: FragmentLayout, dtype: DType) -> int:
    """The shared memory that each warp needs to store sums as `dtype`. None if they go straight."""
    run = 1 << len(layout.adjacent_bits(WIDEST_RUN))
    if run * dtype.itemsize >= CHUNK or dtype is bool_:
        return 0
    rows, columns = layout.shape
    return min(rows, STRIP) * columns * dtype.itemsize


def write_sums(
    out: Output,
    form: OutputForm,
    corner: tuple[Value, Value],
    layout: FragmentLayout,
    sums: Value,
    scratch: Pointer,
) -> None:
    """Apply the epilogue to a warp's sums, and store those that are in range."""
    dtype, sums = form.out.dtype, sums.to(out.epilogue.accumulator)
    size = scratch_bytes(layout, dtype)
    inner = tuple(step for step in layout.element_steps if step[0] < STRIP)
    strip = FragmentLayout(layout.lane_steps, inner)
    for first in range(0, layout.elements, strip.elements):
        at = (corner[0] + walk(layout.element_steps, first)[0], corner[1])
        held, results = strip, _finished(out, at, strip, sums[first : first + strip.elements])
        if size:
            origin = scratch.shifted(warp_id() * size).cast(dtype)
            held, results = _regrouped(origin, strip, results, form.out.run(form.run))
        for row, column, elements in _runs(held, at):
            out.store(row, column, results[elements])


def _finished(out: Output, at: tuple[Value, Value], layout: FragmentLayout, sums: Value) -> Value:
    results, order = [], []
    for row, column, elements in _runs(layout, at):
        totals = sums[elements]
        results.append(out.finish(totals, out.load_inputs(row, column, totals.lanes)))
        order += elements
    return vector(results)[[order.index(n) for n in range(layout.elements)]]


def _regrouped(
    origin: Pointer, layout: FragmentLayout, results: Value, run: int
) -> tuple[FragmentLayout, Value]:
    """Pass results through shared memory, so that each lane holds runs of a row."""
    itemsize, columns = origin.dtype.itemsize, layout.shape[1]
    swizzle = Swizzle.for_lines(columns * itemsize)
    if itemsize == 4 and columns * itemsize >= BANK_ROW:
        # A pass of 64-bit stores serves 32 bytes of four rows, which may be four rows apart.
        swizzle = Swizzle(count=4, step=2, period=layout.lane_steps[2][0])
    tile = SharedTile(origin, layout.shape, swizzle=swizzle)
    rows = FragmentLayout.along_rows(tile.shape, 32, min(run, CHUNK // itemsize), columns)
    warp_barrier()
    write_fragment(tile, layout, results)
    warp_barrier()
    return rows, read_fragment(tile, rows)


def _runs(
    layout: FragmentLayout, corner: tuple[Value, Value]
) -> Iterator[tuple[Value, Value, list[int]]]:
    """The row, first column and elements of each run that this lane holds."""
    row, column = layout.place(lane_id())
    for (down, across), elements in layout.groups(layout.adjacent_bits(WIDEST_RUN)):
        yield corner[0] + row + down, corner[1] + column + across, elements
