"""Warpgroups, and their asynchronous multiply: four warps, with operands in shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from gemmsmith.cuda.parts.tma import LINE
from gemmsmith.cuda.parts.tma_ring import Panel, Stage, TmaRing
from gemmsmith.cuda.ptx.scalars import type_name
from gemmsmith.dtypes import bool_, float32, int32, uint32, uint64
from gemmsmith.gpu.threads import WARP, from_lane, warp_id
from gemmsmith.tracer import (
    Index,
    Pointer,
    Type,
    Value,
    Variable,
    constant,
    loop,
    native,
    vector,
)

WARPS = 4
WARPGROUP = WARPS * WARP
ROWS = 64
"""The rows of one `wgmma`. Each warp of the group holds 16."""
_DEPTH = 32
"""The bytes of K in one `wgmma`."""
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}


def uniform_warp_id() -> Value:
    """The warp's number, in a way that shows the assembler that all its lanes agree."""
    return from_lane(warp_id(), 0)


def elected() -> Value:
    """True in one lane of the warp."""
    return native("elect.sync _|$out, 0xffffffff", result=Type(bool_))


def set_registers(count: int, *, held: int) -> None:
    """Give up registers for other warpgroups, or wait to take those that they gave up."""
    if count != held:
        native(f"setmaxnreg.{'inc' if count > held else 'dec'}.sync.aligned.u32 {count}")


class Accumulator:
    """A warpgroup's sums: `strips` of 64 rows from `first_row` of A's panel, by all of B's."""

    def __init__(self, a: Panel, b: Panel, first_row: Index, strips: int) -> None:
        self._a, self._b, self._first_row = a, b, first_row
        self._zero = constant(0, float32 if a.dtype.is_float else int32, b.extent // 2)
        self.strips = [Variable(self._zero, "sum") for _ in range(strips)]

    def multiply(self, ring: TmaRing, steps: Value) -> None:
        """Replace the sums by the product of the ring's next `steps` stages."""
        if self._a.dtype.is_float8:
            return self._multiply_in_blocks(ring, steps)
        in_use = Variable(0, "slot_in_use")
        with loop(steps, name="step") as step:
            stage = ring.wait()
            with _group():
                for index, strip in enumerate(self.strips):
                    self._add_product(strip, stage, index, keep=step > 0)
            # This stage's group stays in flight, so the tensor cores never run dry.
            _await_groups(pending=1)
            ring.release(in_use.value, step > 0)
            in_use.value = stage.slot
        _await_groups(pending=0)
        ring.release(in_use.value)

    def _multiply_in_blocks(self, ring: TmaRing, steps: Value) -> None:
        """Tensor cores keep only 13 bits of a float8 sum, so each stage's is added outside them."""
        block = Variable(self._zero, "block")
        for strip in self.strips:
            strip.value = self._zero
        with loop(steps, name="step"):
            stage = ring.wait()
            for index, strip in enumerate(self.strips):
                with _group():
                    self._add_product(block, stage, index, keep=constant(False, bool_))
                _await_groups(pending=0)
                if strip is self.strips[-1]:
                    ring.release(stage.slot)
                strip.value += block.value

    def _add_product(self, sums: Variable, stage: Stage, strip: int, keep: Value) -> None:
        a, b = self._a, self._b
        shape = f"m{ROWS}n{b.extent}k{_DEPTH // a.dtype.itemsize}"
        types = ".".join(type_name(x.dtype) for x in (sums, a, b))
        template = f"wgmma.mma_async.sync.aligned.{shape}.{types} {{$0}}, $1, $2, $3"
        if a.dtype.is_float:
            template += ", 1, 1"
        if a.dtype.itemsize == 2:
            template += f", {int(not a.k_contiguous)}, {int(not b.k_contiguous)}"
        rows = stage.a.shifted((self._first_row + strip * ROWS) * LINE)
        for k in range(LINE // _DEPTH):
            native(
                template, sums, _descriptor(a, rows, k), _descriptor(b, stage.b, k), keep | (k > 0)
            )


def _descriptor(panel: Panel, start: Pointer, k: int) -> Value:
    """Where the `k`-th slice of a panel lies, in units of 16 bytes."""
    line = panel.line * panel.dtype.itemsize
    next_slice = _DEPTH if panel.k_contiguous else _DEPTH // panel.dtype.itemsize * line
    next_slab = 16 if panel.k_contiguous else panel.depth * line
    # Within a cluster, the upper bits of a shared address hold the block's rank.
    base = Pointer(start.base, start.dtype).address % (1 << 18) // 16
    low = base + (start.offset + k * next_slice) // 16 + (next_slab // 16 << 16)
    high = 8 * line // 16 | _SWIZZLE_CODES[line] << 30
    return vector([low, constant(high, uint32)]).view(uint64)


@contextmanager
def _group() -> Iterator[None]:
    native("wgmma.fence.sync.aligned")
    yield
    native("wgmma.commit_group.sync.aligned")


def _await_groups(pending: int) -> None:
    native(f"wgmma.wait_group.sync.aligned {pending}")
