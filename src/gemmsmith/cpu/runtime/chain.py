"""Any number of launches as one job of the pool, so that threads never return to Python between.

The job's kernel is a dispatcher. Its table has a *link* for each launch, in the order of stages:
the launch's first task, the first task of its stage, and the words that make its own frame. The
first is its table, and the others are added to the call's.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

from gemmsmith import forks
from gemmsmith.cpu.codegen import jit
from gemmsmith.cpu.kernels.product import FIRST_SCALAR
from gemmsmith.cpu.kernels.task import CACHE_LINE, Task
from gemmsmith.cpu.runtime import express
from gemmsmith.cpu.runtime.jobs import Job, run_task
from gemmsmith.cpu.runtime.pool import shared_pool
from gemmsmith.cpu.runtime.program import Frame, Program, apart, head
from gemmsmith.cpu.target import host
from gemmsmith.dtypes import int64, uint8
from gemmsmith.schedule import WORKSPACE
from gemmsmith.tracer import (
    Pointer,
    constant,
    loop,
    loop_while,
    parameter,
    pointer_parameter,
    when,
)

_FIRST_TASK, _STAGE_START, _FRAME = range(3)
_WORD = 8


class Chain:
    """A call's numbers are those of each launch of each program in turn."""

    def __init__(self, programs: Sequence[Program], frame: Frame, threads: int) -> None:
        self._programs, unchanged = programs, [0] * (frame.word_of(WORKSPACE) - FIRST_SCALAR)
        self._counters: list[tuple[int, int]] = []
        stages: dict[int, list[tuple[int, list[int]]]] = {}
        start = scratch = numbers = 0
        for program in programs:
            for stage, _, job, table, offset, count in program.parts:
                shared = start + offset + job.counters * CACHE_LINE
                if job.counters:
                    self._counters.append((start + offset, job.counters * CACHE_LINE))
                words = [table.buffer_info()[0], shared, numbers, *unchanged, start]
                numbers += _WORD * count
                stages.setdefault(stage, []).append((job.tasks, words))
                scratch = max(scratch, job.scratch_stride)
            start += program.shared_bytes

        links: list[int] = []
        tasks = 0
        for _, parts in sorted(stages.items()):
            stage_start = tasks
            for count, words in parts:
                links += tasks, stage_start, *words
                tasks += count
        # A thread's scratch starts with its place among the links, and its launch's frame.
        notes = apart(_WORD * (1 + len(words)))
        threads = min(threads, tasks)
        self._job: Any = Job(_dispatcher().address, tasks, threads, 2, start, notes + scratch)
        entries: list[Any] = [*self._job, len(words), notes, *links, tasks]
        self._table = array("q", entries)
        self.table, nbytes = self._table.buffer_info()[0], self._job.workspace_bytes
        self.fits_express = nbytes <= express.WORKSPACE_BYTES and not self._counters

    def run(self, frame: bytes) -> None:
        pool, job = shared_pool(), self._job
        workspace = pool.borrow(job.workspace_bytes)
        shared = workspace.address + job.counters * CACHE_LINE
        for offset, size in self._counters:
            ctypes.memset(shared + offset, 0, size)
        first = head(self.table, shared)
        pool.run(job, first + frame + first[_WORD:], workspace)


@cache
def _dispatcher() -> jit.Code:
    with forks.postponed():
        return jit.load("dispatcher", _dispatch, host())


def _dispatch() -> None:
    call, index = pointer_parameter("frame", int64), parameter("task", int64)
    notes = pointer_parameter("scratch", int64)
    table = Pointer.at(call[0], int64) + len(Job._fields)
    words, scratch, frame = table[0], notes.cast(uint8) + table[1], notes + 1
    finished = Task(index, scratch, shared=Pointer.at(call[1], uint8))

    def link(number: Any) -> Pointer:
        return table + 2 + number * (_FRAME + words)

    # `notes[0]` counts the links that start at or before this thread's tasks, which only ascend.
    with when(link(notes[0])[_FIRST_TASK] <= index):
        with loop_while(lambda: link(notes[0])[_FIRST_TASK] <= index):
            notes[0] += 1
        own = link(notes[0] - 1)
        with loop(words) as i:
            frame[i] = call[i] + own[_FRAME + i]
        frame[0] = own[_FRAME]
        scratch.store(constant(0, uint8, CACHE_LINE))
        # No task of this stage can finish before the count is reached, so all counted are earlier.
        finished.wait(0, own[_STAGE_START])
    run_task(frame, index - link(notes[0] - 1)[_FIRST_TASK], scratch)
    finished.signal(0)
