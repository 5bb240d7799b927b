"""The CPU as a back end: its families, and their schedules as machine code."""

from __future__ import annotations

import ctypes
import math
from array import array
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

from gemmsmith import forks
from gemmsmith.cpu.codegen import jit
from gemmsmith.cpu.kernels import (
    adding,
    direct,
    logical,
    naive,
    packed,
    quant,
    skinny,
    small,
    split_k,
)
from gemmsmith.cpu.kernels.direct.planning import is_brief, like_all_brief
from gemmsmith.cpu.kernels.launch import threads_for
from gemmsmith.cpu.kernels.rounding import rounded
from gemmsmith.cpu.runtime import user_kernels
from gemmsmith.cpu.runtime.chain import Chain, Member
from gemmsmith.cpu.runtime.pool import own_scratch
from gemmsmith.cpu.runtime.program import PRODUCTS_WITH_GIL, Frame, Program, head, trace
from gemmsmith.cpu.target import Target, host
from gemmsmith.cpu.threads import get_num_threads
from gemmsmith.problem import Problem, Result, Sum, Unsupported
from gemmsmith.schedule import Backend, Choice, Executable, Family, Schedule, UserKernel, Workspace
from gemmsmith.schedule.choice import choose

FAMILIES = tuple(x.FAMILY for x in (naive, direct, packed, skinny, small, split_k, logical))
MOST_PLANS = 512
MOST_SHARED_BYTES = 16 << 20
"""Products that together need more workspace than this take more than one launch of the pool."""


class Cpu(Backend):
    name, families = "the CPU", FAMILIES
    unknown_kernel = "the CPU has no kernel {!r} for these operands"

    def __init__(self, target: Target | None = None) -> None:
        self.machine = target or host()
        self._planned = lru_cache(maxsize=MOST_PLANS)(self._plan)

    def families_for(self, problem: Problem) -> Sequence[Family]:
        return quant.FAMILIES if quant.is_needed(problem) else FAMILIES

    def add(self, problem: Sum) -> Schedule:
        return adding.schedule(problem, self.machine)

    def prepare(
        self, problem: Problem, kernel: str | None = None, on_host: bool = True
    ) -> CpuExecutable:
        if problem.groups:
            raise Unsupported("the CPU multiplies one group at a time")
        planned = self._planned(self.standing_for(problem, kernel), kernel)
        if not planned.serves_a_range:
            planned = self._plan(problem, kernel, is_rounded=False)
        return CpuExecutable(problem, self, planned, kernel)

    def prepare_sum(self, problem: Sum) -> CpuExecutable:
        planned = Planned(problem, Choice(self.add(problem), {}), self.machine, False)
        return CpuExecutable(problem, self, planned, None)

    def standing_for(self, problem: Problem, kernel: str | None) -> Problem:
        """The problem for which this one's schedule is chosen."""
        if kernel is None and is_brief(problem, self.machine):
            return like_all_brief(problem)
        return rounded(problem)

    def _plan(self, problem: Problem, kernel: str | None, is_rounded: bool = True) -> Planned:
        choice = choose(problem, self, kernel)
        # The places and sizes of several steps follow from the very problem that was cut.
        serves_a_range = is_rounded and len(choice.schedule.launches) == 1
        return Planned(problem, choice, self.machine, serves_a_range)

    def launch(self, kernel: UserKernel, values: Sequence[Any], blocks: int) -> None:
        user_kernels.launch(kernel, values, blocks, self.machine)

    def run_all(
        self, calls: Sequence[Any], addresses: Sequence[int], scalars: Sequence[Any]
    ) -> None:
        """They share the threads, which go from one product to the next without meeting."""
        seconds = sum(executable.schedule.seconds for executable, _ in calls)
        threads = threads_for(seconds, get_num_threads())
        pending: list[list[Member]] = []
        shared_bytes = 0
        # The longest go first, which leaves the short ones to even out the threads at the end.
        for executable, moves in sorted(calls, key=lambda call: -call[0].schedule.seconds):
            fair_share = math.ceil(threads * executable.schedule.seconds / seconds)
            program = executable.planned.program(min(threads, 1 << fair_share.bit_length()))
            shared_bytes += program.shared_bytes
            if not pending or shared_bytes > MOST_SHARED_BYTES:
                pending.append([])
                shared_bytes = program.shared_bytes
            pending[-1].append(Member(program, executable.numbers, moves))
        for members in pending:
            frame = calls[0][0].planned.frame
            Chain(members, frame, threads).run(frame.pack(0, *scalars, *addresses))


@lru_cache(maxsize=8)
def cpu_for(target: Target) -> Cpu:
    return Cpu(target)


class Planned:
    """A schedule that is compiled on first use, and divided anew when the thread limit changes."""

    def __init__(
        self, problem: Result, choice: Choice, target: Target, serves_a_range: bool
    ) -> None:
        self.problem, self.choice, self.serves_a_range = problem, choice, serves_a_range
        self.schedule, self.target = choice.schedule, target
        self.frame, self.workspace = Frame(problem), Workspace(self.schedule.stages)
        self._programs: dict[int, Program] = {}
        self._runners: dict[int, Program | Chain] = {}

    def program(self, limit: int) -> Program:
        if limit not in self._programs:
            with forks.postponed():
                self._programs.setdefault(limit, Program(self.schedule, limit, self.target))
        return self._programs[limit]

    @cached_property
    def alone(self) -> Program | None:
        """The program, if it needs nothing of the pool under any limit."""
        is_brief = threads_for(self.schedule.seconds, 2) == 1
        return self.program(1) if is_brief and self.program(1).alone else None

    def numbers(self, problem: Any) -> list[list[int]]:
        """Those of each launch, for a problem that it serves."""
        steps = [launch.problem for launch in self.schedule.launches]
        if self.serves_a_range:
            steps = [problem if steps[0].a.place == problem.a.place else problem.transposed()]
        return [self.frame.numbers_of(step, self.workspace) for step in steps]

    def run(self, frame: bytes) -> None:
        """On the pool, given a call's words from `NUMBERS` on."""
        limit = get_num_threads()
        if limit not in self._runners:
            runner: Program | Chain = (program := self.program(limit))
            if len(program.parts) > 1:
                numbers = [array("q", x) for x in self.numbers(self.problem)]
                member = Member(program, numbers, [0] * self.frame.arrays)
                runner = Chain([member], self.frame, threads_for(self.schedule.seconds, limit))
            self._runners[limit] = runner
        self._runners[limit].run(frame)


class CpuExecutable(Executable):
    backend: Cpu

    def __init__(self, problem: Result, backend: Cpu, planned: Planned, kernel: str | None) -> None:
        super().__init__(problem, backend, planned.choice)
        self.planned, self._kernel = planned, kernel
        self.numbers = [array("q", x) for x in planned.numbers(problem)]
        self._pack = partial(planned.frame.pack, self.numbers[0].buffer_info()[0])

    @property
    def details(self) -> Mapping[str, str]:
        limit = get_num_threads()
        divided = [launch.tasks(limit) for launch in self.schedule.launches]
        tasks = sum(x.total for x in divided)
        threads = min(threads_for(self.schedule.seconds, limit), tasks)
        details = {"instructions": self.backend.machine.name, **divided[0].details}
        return {**details, **self.schedule.details, "tasks": str(tasks), "threads": str(threads)}

    def source(self) -> str:
        bodies = (partial(trace, launch, launch.tasks(1)) for launch in self.schedule.launches)
        return "\n".join(dict.fromkeys(jit.assembly(x, self.backend.machine) for x in bodies))

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int = 0) -> None:
        frame = self._pack(*scalars, *addresses)
        if alone := self.planned.alone:
            self._call_alone(head(alone.table, 0) + frame, None, own_scratch.pointer)
        else:
            self.planned.run(frame)

    def numbers_of(self, symbolic: Problem) -> list[int]:
        """The numbers for the fast path, which thereby learns what else would be planned alike."""
        self.backend.standing_for(symbolic, self._kernel)
        if self.planned.serves_a_range:
            return self.planned.numbers(symbolic)[0]
        return list(map(int, self.planned.frame.numbers_of(symbolic, self.planned.workspace)))

    @cached_property
    def _call_alone(self) -> Any:
        problem, alone = self.problem, self.planned.alone
        assert alone is not None
        is_long = problem.batch_count * problem.m * problem.n * problem.k > PRODUCTS_WITH_GIL
        return (ctypes.CFUNCTYPE if is_long else ctypes.PYFUNCTYPE)(None)(alone.alone)
