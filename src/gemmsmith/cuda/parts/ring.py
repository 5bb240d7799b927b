"""A ring of stages in shared memory, refilled several steps ahead of the tensor cores."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith.cuda.parts.loaders import Loader
from gemmsmith.cuda.parts.tiles import SharedTile
from gemmsmith.gpu.threads import barrier
from gemmsmith.tracer import Value, Variable, ceil_div, loop, maximum, native, select, target


class Ring:
    """Each slot holds a stage: one tile for each loader, all for the same stretch of K.

    While the block reads one slot, it refills the slot before it.
    """

    def __init__(self, loaders: Sequence[Loader], stages: int, k: Value) -> None:
        self.loaders, self.stages, self.k = loaders, stages, k
        self.depth = loaders[0].tile.shape[1]
        self._slot_bytes = sum(loader.tile.nbytes for loader in loaders)
        self._writing = Variable(0, "writing")
        self._reading = Variable(self._slot_bytes, "reading")
        self._k_left = Variable(k, "k_left")

    def phases(self, whole_tile: Value) -> list[tuple[Value, bool]]:
        """The number of steps whose refills need no bounds checks, then of those that do."""
        ahead = self.stages - 1 + max(loader.lead for loader in self.loaders)
        unchecked = select(whole_tile, maximum(self.k // self.depth - ahead, 0), 0)
        return [(unchecked, False), (ceil_div(self.k, self.depth) - unchecked, True)]

    def prime(self) -> None:
        """Request all stages but one."""
        with loop(self.stages - 1, name="prime"):
            self.request(checked=True)
            self.commit()

    def request(self, share: tuple[int, int] = (0, 1), *, checked: bool) -> None:
        """Start the i-th of n shares of the copies that refill the free slot."""
        for loader in self.loaders:
            loader.copy(self._writing.value, share, self._k_left.value if checked else None)

    def commit(self) -> None:
        """Close a stage's group of copies. Past the end of K it is empty, but keeps the count."""
        _asynchronous("commit_group")
        for loader in self.loaders:
            loader.advance()
        self._k_left.value -= self.depth
        self._writing.value = self._reading.value
        following = self._reading.value + self._slot_bytes
        self._reading.value = select(following == self.stages * self._slot_bytes, 0, following)

    def wait(self) -> None:
        """Wait for the oldest stage.

        Past the barrier, every thread's copies to it have landed, and every warp has left the
        slot that is refilled next.
        """
        _asynchronous(f"wait_group {self.stages - 2}")
        barrier()

    @property
    def stage(self) -> list[SharedTile]:
        """The tiles that were last waited for."""
        return [loader.tile.shifted(self._reading.value) for loader in self.loaders]

    def drain(self) -> None:
        """Wait until the ring's memory is free for another use."""
        _asynchronous("wait_group 0")
        barrier()


def _asynchronous(operation: str) -> None:
    if target().has("cp.async"):
        native(f"cp.async.{operation}")
