"""Runs a wave: several whole clusters at once, each instruction on all threads that are at it."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np

from .barriers import ClusterBarrier, NamedBarrier
from .errors import Fault, Hazard, Kind
from .geometry import Threads
from .global_memory import GlobalMemory
from .instruction import Role, Step
from .lanes import Lanes
from .mbarriers import MBarriers
from .ordering import Clocks, Groups, Queue
from .program import Program, Segment
from .registers import Registers, Twinned
from .report import Tally
from .scheduler import Scheduler
from .shared_memory import SharedMemory
from .wgmma_registers import WgmmaRegisters


@dataclass
class Launch:
    """What the waves of a launch share."""

    program: Program
    parameters: np.ndarray
    memory: GlobalMemory
    tally: Tally
    max_steps: int


class Wave:
    step: Step  # the one being run, unless that is a plain formula

    def __init__(self, launch: Launch, threads: Threads) -> None:
        program = self.program = launch.program
        self.launch, self.threads = launch, threads
        self.memory, self.tally = launch.memory, launch.tally
        self.size = len(threads.tid)
        self.registers = Registers(program.slots.initial)
        for name, slot in program.slots.specials.items():
            self.registers.values[slot] = threads.special_register(name)
        self.scheduler = Scheduler(program, threads)
        self.clocks = Clocks(threads, async_proxy=program.needs.async_proxy)
        self.shared = SharedMemory(threads, self.clocks, program.needs.smallest_shared_write)
        new_barrier = partial(NamedBarrier, len(threads.blocks), self.clocks, self.scheduler)
        self.barriers: dict[int, NamedBarrier] = defaultdict(new_barrier)
        self.cluster_barrier = ClusterBarrier(self.clocks, self.scheduler)
        self.mbarriers = MBarriers(self.shared)
        self.groups: dict[Queue, Groups] = defaultdict(lambda: Groups(self.size))
        self.wgmma = WgmmaRegisters(self.size // 32)
        self.register_counts: np.ndarray | None = None  # for each warp, once setmaxnreg has run

    def tick(self) -> int:
        """Start a new moment, for an access that others must be ordered with."""
        return self.clocks.tick(self.step.line)

    def commit(self, queue: Queue, lanes: Lanes) -> None:
        self.groups[queue].commit(lanes, self.clocks.now)

    def run(self) -> None:
        try:
            self._run()
        except Fault as fault:
            block = tuple(self.threads.blocks[self.threads.block[fault.thread]].tolist())
            thread = int(self.threads.tid[fault.thread])
            line = fault.line or self.step.line
            raise Hazard(fault.kind, fault.message, line, thread, block) from None

    def _run(self) -> None:
        steps_left = self.launch.max_steps
        while turn := self.scheduler.next():
            index, lanes = turn
            segment = self.program.segments.get(index)
            if segment is None:
                self.exit(lanes)
                continue
            if segment.meeting and not (lanes := self.scheduler.gather(segment, lanes)):
                continue
            steps_left -= segment.end - segment.start
            if steps_left < 0:
                message = f"the kernel has not ended after max_steps={self.launch.max_steps} steps"
                line = self.program.steps[index].line
                raise Fault(Kind.STEP_LIMIT, message, lanes.threads[0], line)
            self.tally.runs[segment.start, segment.end] += len(lanes.warps)
            if not segment.only_jumps:
                self.scheduler.last_work[lanes.mask] = index
            self._run_segment(segment, lanes)
        if self.scheduler.alive:
            waiting = [wait for barrier in self.barriers.values() for wait in barrier.waiting]
            raise self.scheduler.stuck([(step.index, lanes) for step, lanes in waiting])
        self._check_outlived()

    def _run_segment(self, segment: Segment, lanes: Lanes) -> None:
        values, twins = self.registers.values, self.registers.twins
        unset = self.program.slots.initial
        everyone = lanes.count == self.scheduler.alive.count
        for step in segment.steps:
            if step.plain and not twins:
                value = step.run(*[values[slot] for slot in step.reads])
                slot = step.writes[0]
                if everyone or step.private:
                    values[slot] = value
                else:
                    values[slot] = np.where(lanes.mask, value, values[slot])
            else:
                if active := self._guarded(step, lanes):
                    self._execute(step, active)
                for slot in step.dead:
                    twins.pop(slot, None)
            for slot in step.dead:
                values[slot] = unset[slot]

        if segment.control is None:
            self.scheduler.resume(segment.end, lanes)
            return
        active = self._guarded(segment.control, lanes)
        if active is not lanes:
            self.scheduler.resume(segment.end, lanes.where(~active.mask))
        if active:
            self._execute(segment.control, active)

    def _guarded(self, step: Step, lanes: Lanes) -> Lanes:
        self.step = step
        if step.guard is None:
            return lanes
        if step.guard in self.registers.twins:
            self.registers.require_certain([step.guard], lanes, "a branch or guard")
        predicate = self.registers.values[step.guard]
        return lanes.where(~predicate if step.negated else predicate)

    def _execute(self, step: Step, lanes: Lanes) -> None:
        registers = self.registers
        if step.watched:
            self.wgmma.touch(step, lanes)
        operands = [registers.values[slot] for slot in step.reads]
        twins = registers.twins_of(step.reads)
        if step.role is Role.FORMULA:
            results = Twinned([step.run(*operands)], twins and [step.run(*twins)])
        elif step.role is Role.FUNCTION:
            values = step.run(self, lanes, *operands)
            results = Twinned(values, twins and step.run(self, lanes, *twins))
        else:
            if twins:
                used = step.reads[: len(step.reads) - step.payload]
                registers.require_certain(used, lanes, "an address or a stored value")
            outcome = step.run(self, lanes, *operands)
            if outcome is None:
                return
            results = outcome if isinstance(outcome, Twinned) else Twinned(outcome, None)
        unmasked = step.private or lanes.count == self.scheduler.alive.count
        registers.write(step.writes, results, None if unmasked else lanes.mask)

    def exit(self, lanes: Lanes) -> None:
        self.scheduler.exit(lanes)
        for barrier in self.barriers.values():
            barrier.leave(lanes)

    def _check_outlived(self) -> None:
        """A block's shared memory goes when it exits, so it must know all use of it to be over."""
        visits = self.shared.visits
        known = self.clocks.of_lane.reshape(len(visits), -1, self.clocks.width).max(axis=1)
        for block, agent in np.argwhere(visits > known[:, : self.clocks.agents]):
            message = "the block may exit while this instruction still uses its shared memory"
            thread = block * (self.size // len(visits))
            raise Fault(Kind.EARLY_EXIT, message, thread, self.clocks.lines[visits[block, agent]])
