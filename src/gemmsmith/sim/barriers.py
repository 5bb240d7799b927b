"""The state of named barriers and cluster barriers."""

from collections.abc import Iterator

import numpy as np

from .errors import Fault, Kind
from .instruction import Step
from .lanes import Lanes
from .ordering import Clocks
from .scheduler import Scheduler

_EVERY_WARP = -1


def _passed_by(barrier: Step, strays: Lanes, deed: str) -> Fault:
    message = f"the thread {deed}, while others of its block wait at this barrier"
    return Fault(Kind.DIVERGENT_BARRIER, message, strays.threads[0], barrier.line)


class NamedBarrier:
    """One of the sixteen barriers, in every block of a wave at once."""

    def __init__(self, blocks: int, clocks: Clocks, scheduler: Scheduler) -> None:
        self.clocks, self.scheduler = clocks, scheduler
        self.arrived = np.zeros((blocks, len(clocks.own) // blocks), bool)
        self.expected = np.zeros(blocks, np.int64)  # warps
        self.clock = np.zeros((blocks, clocks.width), np.int32)
        self.waiting: list[tuple[Step, Lanes]] = []

    def arrive(self, step: Step, lanes: Lanes, warps: int | None, *, wait: bool) -> None:
        """The barrier opens for so many warps, or else for all that have not exited."""
        expected = warps or _EVERY_WARP
        here = lanes.warp_mask.reshape(self.arrived.shape)
        blocks = here.any(axis=1)
        if self.arrived[blocks].any():
            self._check_later_arrival(step, lanes, expected)
        self.arrived |= here
        self.expected[blocks] = expected
        passed_on = self.clocks.release(slice(None)) * lanes.warp_mask[:, None]
        np.maximum(self.clock, passed_on.reshape(*here.shape, -1).max(axis=1), out=self.clock)
        if wait:
            self.waiting.append((step, lanes))
        self.open()

    def _in_blocks_of(self, lanes: Lanes) -> np.ndarray:
        by_block = lanes.mask.reshape(len(self.arrived), -1)
        return by_block.any(axis=1).repeat(by_block.shape[1])

    def _check_later_arrival(self, step: Step, lanes: Lanes, expected: int) -> None:
        if again := lanes.where(self.arrived.repeat(32)):
            message = "the warp arrives twice before the barrier opens"
            raise Fault(Kind.DIVERGENT_BARRIER, message, again.threads[0])
        disagree = self.arrived.any(axis=1) & (self.expected != expected)
        if wrong := lanes.where(disagree.repeat(32 * self.arrived.shape[1])):
            message = "warps meet at one barrier with different thread counts"
            raise Fault(Kind.DIVERGENT_BARRIER, message, wrong.threads[0])
        for other, strays in self._awaited(lanes):
            if other is not step:
                raise _passed_by(other, strays, f"goes to line {step.line}")

    def leave(self, lanes: Lanes) -> None:
        """These lanes have exited, and are waited for no more."""
        for step, awaited in self._awaited(lanes):
            if strays := self.scheduler.gone_round(step, awaited):
                raise _passed_by(step, strays, "exits")
        self.open()

    def _awaited(self, lanes: Lanes) -> Iterator[tuple[Step, Lanes]]:
        """Each barrier that a whole block must run, with the lanes whose block waits there."""
        for step, waiting in self.waiting:
            if step.aligned_barrier and (awaited := lanes.where(self._in_blocks_of(waiting))):
                yield step, awaited

    def open(self) -> None:
        """Let go the blocks where enough warps have arrived."""
        alive = self.scheduler.alive.warp_mask.reshape(self.arrived.shape)
        count = self.arrived.sum(axis=1)
        nobody_missing = ~(alive & ~self.arrived).any(axis=1)
        done = (count > 0) & np.where(self.expected < 0, nobody_missing, count >= self.expected)
        if not done.any():
            return
        warps = self.arrived.shape[1]
        uneven = done & (self.expected > 0) & (count % self.expected != 0)
        if uneven.any():
            message = "more warps arrive at the barrier than its thread count"
            raise Fault(Kind.DIVERGENT_BARRIER, message, uneven.argmax() * warps * 32)
        free = done.repeat(32 * warps)
        waiting, self.waiting = self.waiting, []
        for step, lanes in waiting:
            going = lanes.where(free)
            self.clocks.acquire(going.warps, self.clock[going.warps // warps])
            self.scheduler.resume(step.index + 1, going)
            if going is not lanes:
                self.waiting.append((step, lanes.where(~free)))
        self.arrived[done], self.clock[done] = False, 0


class ClusterBarrier:
    """The barrier of every cluster in a wave. Threads arrive, and wait later."""

    def __init__(self, clocks: Clocks, scheduler: Scheduler) -> None:
        self.clocks, self.scheduler = clocks, scheduler
        self.arrivals = np.zeros(len(scheduler.alive.mask), np.int64)
        self.waits = self.arrivals.copy()
        # By the parity of the phase: no thread can be two phases ahead of another.
        self.clock = np.zeros((2, len(clocks.own) // clocks.span, clocks.width), np.int32)

    def arrive(self, lanes: Lanes) -> None:
        if again := lanes.where(self.arrivals > self.waits):
            message = "the thread arrives at the cluster barrier twice, with no wait between"
            raise Fault(Kind.ILLEGAL, message, again.threads[0])
        self.arrivals += lanes.mask
        np.maximum.at(self.clock, self._phase(lanes), self.clocks.release(lanes.warps))
        self.scheduler.progress()

    def wait(self, lanes: Lanes) -> Lanes:
        """The lanes that may go on."""
        threads = 32 * self.clocks.span
        arrivals = np.where(self.scheduler.alive.mask, self.arrivals, np.iinfo(np.int64).max)
        going = lanes.where(arrivals.reshape(-1, threads).min(axis=1).repeat(threads) > self.waits)
        self.clocks.acquire(going.warps, self.clock[self._phase(going)])
        self.waits += going.mask
        return going

    def _phase(self, lanes: Lanes) -> tuple[np.ndarray, np.ndarray]:
        phase = (self.arrivals * lanes.mask).reshape(-1, 32).max(axis=1)[lanes.warps]
        return phase % 2, lanes.warps // self.clocks.span
