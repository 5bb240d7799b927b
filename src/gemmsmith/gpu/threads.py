"""Threads, warps and blocks: who a thread is, and how it meets the others."""

from __future__ import annotations

from gemmsmith.dtypes import DType, bool_, float32, int32, uint32
from gemmsmith.tracer import (
    Complex,
    Index,
    Pointer,
    Type,
    Value,
    constant,
    round_up,
    vector,
)
from gemmsmith.tracer.builder import builder
from gemmsmith.tracer.ir import SHARED, VOID

WARP = 32


def thread_id() -> Value:
    """This thread's number within its block."""
    return Value(builder().pure("thread_id", Type(int32)))


def block_id() -> Value:
    """This block's number within the grid."""
    return Value(builder().pure("block_id", Type(int32)))


def block_count() -> Value:
    return Value(builder().pure("block_count", Type(int32)))


def lane_id() -> Value:
    return thread_id() % WARP


def warp_id() -> Value:
    return thread_id() // WARP


def as_int32(x: Index) -> Value:
    return x.to(int32) if isinstance(x, Value) else constant(x, int32)


def barrier() -> None:
    """Wait for the whole block. Earlier writes are then visible to all of it."""
    builder().emit("barrier", VOID)


def await_previous_kernel() -> None:
    """Let the kernel start before the previous one ends, where a GPU can, and wait for that here.

    It must then precede any use of global memory.
    """
    builder().emit("await_previous", VOID)


def shuffle_xor(x: Value, mask: int) -> Value:
    """The `x` of the lane whose number differs from this one's by `mask`."""
    return _shuffle("xor", x, mask)


def sum_over_lanes(x: Value, count: int = WARP, stride: int = 1) -> Value:
    """The sum of `x` over `count` lanes that are `stride` apart. Each of them gets it."""
    for bit in range(count.bit_length() - 1):
        x += shuffle_xor(x, stride << bit)
    return x


def from_lane(x: Value, lane: Index) -> Value:
    """The `x` of another lane of this warp."""
    return _shuffle("index", x, lane)


def _shuffle(mode: str, x: Value, lane: Index) -> Value:
    if isinstance(x, Complex):
        return Complex(_shuffle(mode, x.real, lane), _shuffle(mode, x.imag, lane))
    if x.dtype is bool_ or x.lanes * x.dtype.itemsize % 4:
        return _shuffle(mode, x.to(float32 if x.dtype.is_float else int32), lane).to(x.dtype)
    words, which = x.view(uint32), as_int32(lane).op
    moved = (builder().emit(f"exchange_{mode}", Type(uint32), word.op, which) for word in words)
    return vector([Value(word) for word in moved]).view(x.dtype)


def shared_memory(dtype: DType, count: int, align: int = 16) -> Pointer:
    """Reserve uninitialised memory that the threads of a block share."""
    attributes = builder().function.attributes
    start = round_up(attributes.get("shared_bytes", 0), align)
    attributes["shared_bytes"] = start + count * dtype.itemsize
    return Pointer(builder().pure("shared", SHARED), dtype, start)
