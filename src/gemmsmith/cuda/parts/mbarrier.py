"""Barriers in shared memory that count both threads and the bytes of asynchronous copies."""

from __future__ import annotations

from dataclasses import dataclass

from gemmsmith.cuda.parts.clusters import in_block
from gemmsmith.dtypes import bool_, uint64
from gemmsmith.gpu.threads import shared_memory
from gemmsmith.tracer import Index, Pointer, Type, Value, loop_while, native


@dataclass(frozen=True, eq=False)
class Mbarrier:
    """A phase ends once all its arrivals and expected bytes are in, and the next one begins."""

    pointer: Pointer

    @staticmethod
    def array(count: int) -> Mbarrier:
        return Mbarrier(shared_memory(uint64, count, align=8))

    def __getitem__(self, index: Index) -> Mbarrier:
        return Mbarrier(self.pointer + index)

    def initialise(self, arrivals: int) -> None:
        native(f"mbarrier.init.shared::cta.b64 [$0], {arrivals}", self.pointer)

    def arrive(self, condition: Value) -> None:
        native("@$1 mbarrier.arrive.shared::cta.b64 _, [$0]", self.pointer, condition)

    def arrive_in_block(self, rank: Index, condition: Value) -> None:
        remote = in_block(self.pointer, rank)
        native("@$1 mbarrier.arrive.shared::cluster.b64 _, [$0]", remote, condition)

    def arrive_expecting(self, count: int) -> None:
        """Arrive, and keep the phase open until `count` bytes have been copied."""
        native(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {count}", self.pointer)

    def wait(self, parity: Value) -> None:
        """Wait for the end of the phase of this parity. A new barrier has ended an odd one."""
        template = "mbarrier.try_wait.parity.shared::cta.b64 $out, [$0], $1"
        with loop_while(
            lambda: ~native(template, self.pointer, parity, result=Type(bool_)), name="wait"
        ):
            pass
