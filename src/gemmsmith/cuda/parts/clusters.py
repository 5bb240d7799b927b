"""Hopper's clusters of blocks."""

from __future__ import annotations

from gemmsmith.dtypes import int32
from gemmsmith.gpu.threads import as_int32
from gemmsmith.tracer import Index, Pointer, Type, Value, native
from gemmsmith.tracer.ir import SHARED


def cluster_rank() -> Value:
    """This block's number within its cluster."""
    return native("mov.u32 $out, %cluster_ctarank", result=Type(int32), pure=True)


def cluster_barrier() -> None:
    """Wait for every thread of the cluster, whose new mbarriers are then ready for use."""
    native("fence.mbarrier_init.release.cluster")
    native("barrier.cluster.arrive.relaxed.aligned")
    native("barrier.cluster.wait.aligned")


def in_block(pointer: Pointer, rank: Index) -> Pointer:
    """The same place in the shared memory of another block of the cluster."""
    template = "mapa.shared::cluster.u32 $out, $0, $1"
    address = native(template, pointer, as_int32(rank), result=SHARED, pure=True)
    return Pointer(address.op, pointer.dtype)
