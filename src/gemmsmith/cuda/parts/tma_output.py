"""How a warp's 16 rows of `wgmma` sums leave: through shared memory and TMA, or straight out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gemmsmith.cuda.parts.fragments import warp_barrier, write_fragment
from gemmsmith.cuda.parts.layouts import ACCUMULATOR
from gemmsmith.cuda.parts.tiles import SharedTile, Swizzle
from gemmsmith.cuda.parts.tma import BOX_ALIGNMENT, Tensor, await_stores_read, publish_to_tma
from gemmsmith.dtypes import DType, uint8
from gemmsmith.gpu.threads import lane_id, shared_memory, thread_id
from gemmsmith.gpu.tile_order import Tile
from gemmsmith.tiles import Output
from gemmsmith.tracer import Value, Variable, vector, when

WARP_ROWS = 16
Pairs = Sequence[tuple[tuple[Value, Value], Value]]


@dataclass(frozen=True)
class Boxes:
    """The shared memory in which each warp stages results for TMA."""

    dtype: DType
    width: int
    count: int
    batch_axes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return WARP_ROWS, self.width

    @property
    def nbytes(self) -> int:
        """Of all of one warp's boxes."""
        return self.count * WARP_ROWS * self.width * self.dtype.itemsize


class DirectStore:
    """Each lane stores its own pairs, into a result of any layout."""

    def write(self, output: Output, corner: Tile, sums: Value) -> None:
        for (row, column), pair in _pairs(corner, sums):
            output.write(row, column, pair)

    def finish(self) -> None:
        pass


class StagedStore:
    """Each warp has boxes of its own, so no warp waits for another, and it fills one box while
    TMA is still reading the last."""

    def __init__(self, boxes: Boxes, warps: int, warp: Value) -> None:
        self._tensor, self._boxes = Tensor.declare("out", boxes.batch_axes), boxes.count
        memory = shared_memory(uint8, warps * boxes.nbytes, BOX_ALIGNMENT) + warp * boxes.nbytes
        swizzle = Swizzle.for_lines(boxes.width * boxes.dtype.itemsize)
        self._tile = SharedTile(memory.cast(boxes.dtype), boxes.shape, swizzle=swizzle)
        self._used = Variable(0, "boxes_used")
        with when(thread_id() == 0, name="prefetch"):
            self._tensor.prefetch()

    def write(self, output: Output, corner: Tile, sums: Value) -> None:
        layout, width = ACCUMULATOR.tiled(*self._tile.shape), self._tile.shape[1]
        pairs, per_box = _pairs(corner, sums), layout.elements // 2
        parts = [pairs[first : first + per_box] for first in range(0, len(pairs), per_box)]

        def inputs_of(part: Pairs) -> list[list[Value]]:
            return [output.load_inputs(*place, lanes=2) for place, _ in part]

        used, upcoming = self._used.value, inputs_of(parts[0])
        for index, part in enumerate(parts):
            loaded = zip(part, upcoming, strict=True)
            results = [output.finish(pair, inputs) for (_, pair), inputs in loaded]
            # No load can move up past the fence below, so the next box's start here.
            upcoming = inputs_of(parts[index + 1]) if index + 1 < len(parts) else []
            box = self._tile.shifted((used + index) % self._boxes * self._tile.nbytes)
            await_stores_read(pending=self._boxes - 1)
            warp_barrier()
            write_fragment(box, layout, vector(results))
            publish_to_tma()
            warp_barrier()
            with when(lane_id() == 0, name="store"):
                place = self._tensor.corner(
                    corner.position, corner.row, corner.column + index * width
                )
                self._tensor.store(box.origin, place)
        self._used.value = (used + len(parts)) % self._boxes

    def finish(self) -> None:
        """Shared memory must outlive the stores that read it."""
        await_stores_read(pending=0)


def _pairs(corner: Tile, sums: Value) -> Pairs:
    """Each two adjacent sums of this lane, and their place in the result."""
    row, column = ACCUMULATOR.place(lane_id())
    return [
        (
            (corner.row + row + 8 * (i // 2 % 2), corner.column + column + 8 * (i // 4)),
            sums[i : i + 2],
        )
        for i in range(0, sums.lanes, 2)
    ]
