"""A ring of stages in shared memory, which a producer fills by TMA and consumers empty."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith.cuda.parts.clusters import cluster_barrier, cluster_rank
from gemmsmith.cuda.parts.mbarrier import Mbarrier
from gemmsmith.cuda.parts.tma import BOX_ALIGNMENT, LINE, Tensor, box_width
from gemmsmith.dtypes import DType, uint8
from gemmsmith.gpu.threads import barrier, lane_id, shared_memory, thread_id
from gemmsmith.gpu.tile_order import Tile
from gemmsmith.tracer import Index, Pointer, Value, Variable, loop, select, when


@dataclass(frozen=True)
class Panel:
    """One operand's part of a stage: `extent` rows of A or columns of B, 128 bytes deep in K.

    If K is contiguous, each of those is one line. Otherwise the panel is cut into slabs of the
    whole depth, whose lines run along M or N.
    """

    dtype: DType
    extent: int
    k_contiguous: bool
    batch_axes: tuple[int, ...]
    sharers: int = 1
    """The blocks of a cluster that need the same panel. Each loads a share for all of them."""

    @property
    def depth(self) -> int:
        return LINE // self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.extent * LINE

    @property
    def line(self) -> int:
        """The elements of a line."""
        return self.depth if self.k_contiguous else box_width(self.extent, self.dtype)

    @property
    def share(self) -> int:
        """The lines that one block loads."""
        return self.extent * self.depth // self.line // self.sharers

    @property
    def box(self) -> tuple[int, int]:
        return self.share if self.k_contiguous else math.gcd(self.share, self.depth), self.line

    def corner(self, line: Index, start: Value, k: Value) -> tuple[Value, Value]:
        """The row and column in memory of a line, for the panel from `start` and `k`."""
        if self.k_contiguous:
            return start + line, k
        return k + line % self.depth, start + line // self.depth * self.line


class Stage(NamedTuple):
    slot: Value
    a: Pointer
    b: Pointer


class TmaRing:
    """Each slot has a barrier that says it is full, and one that says it is empty.

    Every thread keeps its own place in the ring, and the parity of its lap.
    """

    def __init__(self, a: Panel, b: Panel, stages: int, consumer_warps: int) -> None:
        self._panels, self._stages = (a, b), stages
        self._tensors = Tensor.declare("a", a.batch_axes), Tensor.declare("b", b.batch_axes)
        self._cluster = max(a.sharers, b.sharers)
        self._stage_bytes = a.nbytes + b.nbytes
        self._memory = shared_memory(uint8, stages * self._stage_bytes, BOX_ALIGNMENT)
        self._full, self._empty = Mbarrier.array(stages), Mbarrier.array(stages)
        self._slot, self._parity = Variable(0, "slot"), Variable(0, "parity")

        with when(thread_id() < stages, name="set_up"):
            self._full[thread_id()].initialise(1)
            # A block's producer also writes to its neighbours, so it waits for their consumers.
            self._empty[thread_id()].initialise(consumer_warps * self._cluster)
        with when(thread_id() == 0, name="prefetch"):
            for tensor in self._tensors:
                tensor.prefetch()
        cluster_barrier() if self._cluster > 1 else barrier()

    def fill(self, tile: Tile, k: Value) -> None:
        """Wait for the next slot to be empty, and start loading a tile's operands from `k` on."""
        slot, *destinations = self._next(self._empty, lap=-1)
        self._full[slot].arrive_expecting(self._stage_bytes)
        starts = (tile.row, tile.column)
        for panel, tensor, memory, start in zip(
            self._panels, self._tensors, destinations, starts, strict=True
        ):
            first = cluster_rank() * panel.share if panel.sharers > 1 else 0
            for line in (first + i for i in range(0, panel.share, panel.box[0])):
                box = memory.shifted(line, panel.line * panel.dtype.itemsize)
                corner = tensor.corner(tile.position, *panel.corner(line, start, k))
                tensor.load(box, corner, self._full[slot], panel.sharers)

    def drain(self) -> None:
        """Keep the block alive until no neighbour has a barrier of it left to arrive at."""
        if self._cluster > 1:
            with loop(self._stages, name="drain"):
                self._next(self._empty, lap=-1)

    def wait(self) -> Stage:
        """Wait for the next slot to be full."""
        return self._next(self._full, lap=0)

    def release(self, slot: Value, condition: Value | bool = True) -> None:
        """Tell the producers that this warp has finished with a slot."""
        speaks = (lane_id() < self._cluster) & condition
        if self._cluster > 1:
            self._empty[slot].arrive_in_block(lane_id() % self._cluster, speaks)
        else:
            self._empty[slot].arrive(speaks)

    def _next(self, barriers: Mbarrier, lap: int) -> Stage:
        slot, parity = self._slot.value, self._parity.value
        barriers[slot].wait(parity ^ lap & 1)
        wraps = slot == self._stages - 1
        self._slot.value = select(wraps, 0, slot + 1)
        self._parity.value = select(wraps, parity ^ 1, parity)
        a = self._memory + slot * self._stage_bytes
        return Stage(slot, a, a + self._panels[0].nbytes)
