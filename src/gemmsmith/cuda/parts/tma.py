"""The tensor memory accelerator: one thread copies a whole box, with edges handled in hardware."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gemmsmith.cuda.parts.mbarrier import Mbarrier
from gemmsmith.cuda.ptx.emitter import TENSOR_MAP
from gemmsmith.cuda.tensor_maps import TensorMap
from gemmsmith.dtypes import DType, uint16, uint64
from gemmsmith.gpu.threads import as_int32
from gemmsmith.problem import Layout, Unsupported
from gemmsmith.tracer import Index, Pointer, Type, Value, constant, native, vector
from gemmsmith.tracer.functions import declare

LINE = 128
"""The bytes in the longest row that a box may have. A box is swizzled at its own width."""
BOX_ALIGNMENT = 8 * LINE
"""The swizzle repeats every eight lines, counted from an address of 0."""
_MAX_BATCH_AXES = 3


def box_width(extent: int, dtype: DType) -> int:
    """The elements in the longest row of a box that divides `extent`."""
    return math.gcd(extent, LINE // dtype.itemsize)


def batch_axes(layout: Layout) -> tuple[int, ...]:
    """The batch axes that its tensor map has. A broadcast one is left out."""
    return tuple(axis for axis, stride in enumerate(layout.batch_strides) if stride)


def check_addressable(name: str, layout: Layout, shape: tuple[int, int]) -> None:
    """Refuse a matrix that a row-major tensor map cannot describe."""
    strides = [layout.batch_strides[axis] for axis in batch_axes(layout)]
    if len(strides) > _MAX_BATCH_AXES:
        raise Unsupported(f"TMA takes {_MAX_BATCH_AXES} batch axes, and {name} has {len(strides)}")
    if not layout.is_plain or (layout.column_stride != layout.dtype.itemsize and shape[1] > 1):
        raise Unsupported(f"TMA needs plain, contiguous rows or columns, which {name} lacks")
    strides += [layout.row_stride] if shape[0] > 1 else []
    if layout.address_alignment % 16 or any(stride % 16 for stride in strides):
        raise Unsupported(f"TMA needs {name}'s address and strides to be multiples of 16 bytes")
    if not all(0 < stride < 2**40 for stride in strides):
        raise Unsupported(f"TMA needs {name}'s strides to be positive and under 2^40 bytes")


def tensor_map(
    layout: Layout, dtype: DType, shape: Sequence[int], box: tuple[int, int]
) -> TensorMap:
    """The map of an addressable batch, whose `shape` ends with the rows and the columns."""
    *batch, rows, columns = shape
    axes = batch_axes(layout)
    return TensorMap(
        layout.place,
        dtype,
        shape=(columns, rows, *(batch[axis] for axis in axes)),
        strides=(layout.row_stride or 16, *(layout.batch_strides[axis] for axis in axes)),
        box=(box[1], box[0], *(1 for _ in axes)),
        swizzle=box[1] * dtype.itemsize,
    )


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor map inside a kernel. Loads give zero outside the tensor, and stores skip it."""

    descriptor: Value
    axes: tuple[int, ...]

    @staticmethod
    def declare(name: str, axes: tuple[int, ...]) -> Tensor:
        parameter = Value(declare(f"{name}_map", TENSOR_MAP))
        address = native("cvta.param.u64 $out, $0", parameter, result=Type(uint64), pure=True)
        return Tensor(address, axes)

    def prefetch(self) -> None:
        native("prefetch.tensormap [$0]", self.descriptor)

    def corner(self, position: Sequence[Value], row: Index, column: Index) -> Value:
        return vector([as_int32(column), as_int32(row), *(position[axis] for axis in self.axes)])

    def load(self, box: Pointer, corner: Value, barrier: Mbarrier, blocks: int = 1) -> None:
        """Start a copy into the same place in each of the cluster's first `blocks` blocks."""
        opcode = f"cp.async.bulk.tensor.{corner.lanes}d.shared::cluster.global"
        opcode += ".mbarrier::complete_tx::bytes"
        operands = (box, self.descriptor, corner, barrier.pointer)
        if blocks == 1:
            native(f"{opcode} [$0], [$1, {{$2}}], [$3]", *operands)
        else:
            receivers = constant((1 << blocks) - 1, uint16)
            native(
                f"{opcode}.multicast::cluster [$0], [$1, {{$2}}], [$3], $4", *operands, receivers
            )

    def store(self, box: Pointer, corner: Value) -> None:
        """Start a copy out of shared memory, as a group of its own."""
        opcode = f"cp.async.bulk.tensor.{corner.lanes}d.global.shared::cta.bulk_group"
        native(f"{opcode} [$0, {{$1}}], [$2]", self.descriptor, corner, box)
        native("cp.async.bulk.commit_group")


def await_stores_read(pending: int) -> None:
    """Wait until all but this thread's latest `pending` stores have left shared memory."""
    native(f"cp.async.bulk.wait_group.read {pending}")


def publish_to_tma() -> None:
    """TMA sees this thread's earlier writes to shared memory only after this fence."""
    native("fence.proxy.async.shared::cta")
