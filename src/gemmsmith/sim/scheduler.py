"""Decides which threads run next.

Threads at the same instruction run together, and the earliest instruction goes first. That brings
the two sides of a branch, and the threads that leave a loop early, back together.
"""

import numpy as np

from .errors import Fault, Kind
from .geometry import Threads
from .instruction import Step
from .lanes import Lanes
from .program import Program, Segment

_TIMEOUTS = 8  # how often sleepers may give up a wait, to no effect, before that is a deadlock


def _join(places: dict[int, Lanes], index: int, lanes: Lanes) -> None:
    if lanes:
        places[index] = Lanes(places[index].mask | lanes.mask) if index in places else lanes


class Scheduler:
    def __init__(self, program: Program, threads: Threads) -> None:
        self.program = program
        self.alive = Lanes(threads.tid < threads.geometry.threads)
        self.ready = {0: self.alive}
        self.stalled: dict[int, Lanes] = {}  # until the rest of their warp or warpgroup comes
        self.asleep: dict[int, Lanes] = {}  # until nothing else can run
        self._timed_out: set[int] = set()
        self.polled = False  # the running threads have read memory that others may change
        self._idle_rounds = 0
        self.last_work = np.zeros(len(threads.tid), np.int32)  # a segment that is not a lone jump
        index = np.arange(len(threads.tid))
        self._leaders = {size: index - threads.tid % size for size in (32, 128)}

    def resume(self, index: int, lanes: Lanes) -> None:
        _join(self.ready, index, lanes)

    def sleep(self, index: int, lanes: Lanes) -> None:
        _join(self.asleep, index, lanes)

    def progress(self) -> None:
        """Something has happened that a sleeper may be waiting for."""
        self._idle_rounds = 0
        self._timed_out.clear()

    def gives_up(self, index: int) -> bool:
        """Whether the wait at this instruction has lasted too long. It says so once a round."""
        expired = index in self._timed_out
        self._timed_out.discard(index)
        return expired

    def next(self) -> tuple[int, Lanes] | None:
        if not self.ready and self._idle_rounds < _TIMEOUTS:
            self.ready, self.asleep = self.asleep, {}
            self._timed_out = set(self.ready) if self._idle_rounds else set()
            self._idle_rounds += 1
        if not self.ready:
            return None
        index = min(self.ready)
        return index, self.ready.pop(index)

    def gather(self, segment: Segment, lanes: Lanes) -> Lanes:
        """The lanes whose whole warp or warpgroup is here. The others are left to wait."""
        assert segment.meeting
        if segment.start in self.stalled:
            lanes = Lanes(lanes.mask | self.stalled.pop(segment.start).mask)
        if lanes.count == self.alive.count:
            return lanes
        leaders = self._leaders[segment.meeting.together]
        incomplete = np.zeros(len(leaders), bool)
        incomplete[leaders[self.alive.mask & ~lanes.mask]] = True
        held = incomplete[leaders]
        _join(self.stalled, segment.start, lanes.where(held))
        return lanes.where(~held)

    def gone_round(self, barrier: Step, exiting: Lanes) -> Lanes:
        """Those of the lanes that skipped the barrier, and did not just return early."""
        starts = np.unique(exiting.pick(self.last_work)).tolist()
        past = [start for start in starts if self.program.lies_past(barrier, start)]
        return exiting.where(np.isin(self.last_work, past))

    def exit(self, lanes: Lanes) -> None:
        self.alive = Lanes(self.alive.mask & ~lanes.mask)
        for index, waiting in self.stalled.items():
            step = self.program.segments[index].control
            mates = lanes.where(waiting.warp_mask.repeat(32))
            if step and step.aligned_barrier and (skipped := self.gone_round(step, mates)):
                message = "the thread exits, while others of its warp wait at this barrier"
                raise Fault(Kind.DIVERGENT_BARRIER, message, skipped.threads[0], step.line)
            self.resume(index, waiting)
        self.stalled = {}
        self.progress()

    def stuck(self, at_barriers: list[tuple[int, Lanes]]) -> Fault:
        """Why the threads that are left cannot go on."""
        steps = self.program.steps
        waits = [(steps[index].line, lanes) for index, lanes in self.asleep.items()]
        waits += [(steps[index].line, lanes) for index, lanes in at_barriers]
        for index, lanes in self.stalled.items():
            meeting = self.program.segments[index].meeting
            assert meeting
            team = self._leaders[meeting.together]
            asleep = [sleepers.threads for sleepers in self.asleep.values()]
            if not any(np.isin(team[sleepers], team[lanes.threads]).any() for sleepers in asleep):
                message = f"the rest of its {meeting.together} threads never reach this instruction"
                return Fault(Kind.DIVERGENT_BARRIER, message, lanes.threads[0], meeting.line)
        places = ", ".join(f"{lanes.count} at line {line}" for line, lanes in waits)
        line, lanes = waits[0]
        return Fault(Kind.DEADLOCK, f"threads wait for ever: {places}", lanes.threads[0], line)
