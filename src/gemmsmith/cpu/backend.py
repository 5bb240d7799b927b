"""The CPU as a back end: its families, and their schedules as machine code."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from gemmsmith import forks
from gemmsmith.cpu.codegen import jit
from gemmsmith.cpu.kernels import adding, naive, packed, quant, skinny, small, split_k
from gemmsmith.cpu.kernels.launch import threads_for
from gemmsmith.cpu.runtime import user_kernels
from gemmsmith.cpu.runtime.chain import Chain
from gemmsmith.cpu.runtime.pool import own_scratch
from gemmsmith.cpu.runtime.program import Program, trace
from gemmsmith.cpu.target import Target, host
from gemmsmith.cpu.threads import get_num_threads
from gemmsmith.problem import Problem, Sum
from gemmsmith.schedule import Backend, Choice, Executable, Family, Schedule, UserKernel
from gemmsmith.schedule.choice import choose

FAMILIES = (naive.FAMILY, packed.FAMILY, skinny.FAMILY, small.FAMILY, split_k.FAMILY)
MOST_SHARED_BYTES = 16 << 20
"""Products that together need more workspace than this take more than one launch of the pool."""


class Cpu(Backend):
    name, families = "the CPU", FAMILIES
    unknown_kernel = "the CPU has no kernel {!r} for these operands"

    def __init__(self, target: Target | None = None) -> None:
        self.machine = target or host()

    def families_for(self, problem: Problem) -> Sequence[Family]:
        return quant.FAMILIES if quant.is_needed(problem) else FAMILIES

    def add(self, problem: Sum) -> Schedule:
        return adding.schedule(problem, self.machine)

    def prepare(
        self, problem: Problem, kernel: str | None = None, on_host: bool = True
    ) -> CpuExecutable:
        return CpuExecutable(problem, self, choose(problem, self, kernel))

    def prepare_sum(self, problem: Sum) -> CpuExecutable:
        return CpuExecutable(problem, self, Choice(self.add(problem), {}))

    def launch(self, kernel: UserKernel, values: Sequence[Any], blocks: int) -> None:
        user_kernels.launch(kernel, values, blocks, self.machine)

    def run_all(
        self, calls: Sequence[Any], addresses: Sequence[int], scalars: Sequence[Any]
    ) -> None:
        """They share the threads, which go from one product to the next without meeting."""
        seconds = sum(executable.schedule.seconds for executable, _ in calls)
        threads = threads_for(seconds, get_num_threads())
        pending: list[tuple[Program, Sequence[int]]] = []
        shared_bytes = 0
        # The longest go first, which leaves the short ones to even out the threads at the end.
        for executable, moves in sorted(calls, key=lambda call: -call[0].schedule.seconds):
            fair_share = math.ceil(threads * executable.schedule.seconds / seconds)
            program = executable.program(min(threads, 1 << fair_share.bit_length()))
            if pending and shared_bytes + program.shared_bytes > MOST_SHARED_BYTES:
                Chain(pending, threads).run(addresses, scalars)
                pending, shared_bytes = [], 0
            pending.append((program, moves))
            shared_bytes += program.shared_bytes
        if pending:
            Chain(pending, threads).run(addresses, scalars)


class CpuExecutable(Executable):
    """It is compiled on first use, and divides the work anew when the thread limit changes."""

    def __init__(self, problem: Problem | Sum, backend: Cpu, choice: Choice) -> None:
        super().__init__(problem, backend, choice)
        self._programs: dict[int, Program] = {}
        self._runners: dict[int, Program | Chain] = {}
        self._tiny: Any = None
        """The program, if it is one task under any limit."""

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
        if tiny := self._tiny:  # Each Python call would add a tenth to the smallest products.
            tiny.alone(tiny.pack(0, *scalars, *addresses), None, own_scratch.pointer)
        else:
            limit = get_num_threads()
            (self._runners.get(limit) or self._runner(limit)).run(addresses, scalars)

    def program(self, limit: int) -> Program:
        if limit not in self._programs:
            with forks.postponed():
                program = Program(self.problem, self.schedule, limit, self.backend.machine)
            self._programs[limit] = program
        return self._programs[limit]

    def _runner(self, limit: int) -> Program | Chain:
        program, seconds = self.program(limit), self.schedule.seconds
        if program.alone and threads_for(seconds, 2) == 1:
            self._tiny = program
        runner: Program | Chain = program
        if len(program.parts) > 1:
            runner = Chain([(program, [0] * program.frame.arrays)], threads_for(seconds, limit))
        self._runners[limit] = runner
        return runner
