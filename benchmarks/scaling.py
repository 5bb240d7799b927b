"""Simulate how products are divided among many cores: python benchmarks/scaling.py [SHAPE ...]

The schedules, grids and tasks are the real ones. Threads follow the pool's protocol and that of
`packed/sharing.py` on a model machine, so the figures find what cannot scale and predict no speed.
"""

import heapq
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import gemmsmith as gs
from gemmsmith.cpu.backend import Cpu
from gemmsmith.cpu.kernels import adding
from gemmsmith.cpu.kernels.costs import CYCLE, MEMORY_BYTES_PER_CYCLE
from gemmsmith.cpu.kernels.division import share
from gemmsmith.cpu.kernels.launch import threads_for
from gemmsmith.cpu.kernels.packed.buffers import PANELS_PER_CLAIM
from gemmsmith.cpu.kernels.packed.kernel import packed
from gemmsmith.cpu.target import AVX512
from gemmsmith.tracer import ceil_div

CORES = 8, 32, 64, 192
SHAPES = (
    "256x256x256", "512x512x512", "1024x1024x1024", "4096x4096x4096", "128x4096x4096",
    "16384x256x256", "256x256x8192", "384x384x65536", "64x64x1048576", "8x4096x4096",
    "1x16384x4096", "1000000x4x4x4", "512x128x128x64",
)  # fmt: skip

TRANSFER = 50e-9
"""Seconds to take a cache line from another core. Writers of one line queue for it."""
BYTE = CYCLE / MEMORY_BYTES_PER_CYCLE
"""Seconds to bring a byte into a core's L2."""
SLOW_CORE = 2
"""One core takes this many times as long, as if it were shared or an efficiency core."""


class Outcome(NamedTuple):
    family: str
    threads: int
    seconds: float
    speedup: float
    idle: float
    """The share of the threads' time that goes to waiting and to counters."""
    packing: float
    """The share that goes to packing panels of `b`, or fetching those that another core packed."""
    traffic: float
    """Bytes brought into L2 caches, over those that one thread would bring."""


@dataclass
class Machine:
    """A thread is a generator, which yields what it does next and is sent any answer."""

    counts: Counter = field(default_factory=Counter)
    spent: Counter = field(default_factory=Counter)
    traffic: float = 0

    def run(self, threads):
        queue = [(0.0, number, None) for number in range(len(threads))]
        free_at, waiting, now = Counter(), defaultdict(list), 0.0
        while queue:
            now, number, answer = heapq.heappop(queue)
            try:
                action, *details = threads[number].send(answer)
            except StopIteration:
                continue
            answer, then = None, now + TRANSFER
            if action == "add":
                (line,) = details
                answer, self.counts[line] = self.counts[line], self.counts[line] + 1
                then = free_at[line] = max(now, free_at[line]) + TRANSFER
                while waiting[line] and waiting[line][0][0] <= self.counts[line]:
                    heapq.heappush(queue, (then + TRANSFER, heapq.heappop(waiting[line])[1], None))
            elif action == "read":
                answer = self.counts[details[0]]
            elif action == "wait":
                line, count = details
                if self.counts[line] < count:
                    heapq.heappush(waiting[line], (count, number))
                    continue
            else:
                seconds, nbytes = details
                seconds *= SLOW_CORE if number == 1 else 1
                then = now + seconds
                self.spent[action] += seconds
                self.traffic += nbytes
            heapq.heappush(queue, (then, number, answer))
        assert not any(waiting.values()), "threads wait for each other"
        return now


def member(tasks, is_chain):
    """A thread of the pool. Each task comes with the number of those in earlier stages."""
    notes = {}
    yield "add", "gate"
    while (index := (yield "add", "next task")) < len(tasks):
        earlier, task = tasks[index]
        if earlier:
            yield "wait", "finished", earlier
        yield from task(notes)
        if is_chain:
            yield "add", "finished"
    yield "add", "gate"  # Its floating-point flags are in the same line.


def shares_of(launch, tasks):
    """The tasks of a kernel whose units cost the same and wait for nothing."""
    problem, sizes = launch.problem, tasks.sizes
    m, n, k, count = problem.m, problem.n, problem.k, problem.batch_count
    reads = m * k, k * n
    if grid := getattr(sizes, "grid", None):
        units = count * grid.row_blocks * grid.units_per_row
        across = max(ceil_div(grid.units_per_row, grid.units_per_block), 1)
        across = min(max(across, tasks.total / count / grid.row_blocks), grid.units_per_row)
        reads = m * k * across, k * n * grid.row_blocks
    elif launch.kernel is adding.add_parts:
        units, reads = count * m * ceil_div(n, adding.SPAN), (m * n * k,)
    else:
        rows, columns = map(int, tasks.details.get("tile", f"{m} x {n}").split(" x ")[:2])
        units = max(tasks.total, count * ceil_div(m, rows) * ceil_div(n, columns))
    nbytes = count * (sum(reads) + m * n) * problem.a.dtype.itemsize

    def task(index):
        first, stop = share(index, tasks.total, units)
        if getattr(sizes, "are_even", False):
            first, stop = (ceil_div(units * i, tasks.total) for i in (index, index + 1))
        part = (stop - first) / units
        return lambda notes: (x for x in [("multiply", launch.seconds * part, nbytes * part)])

    return list(map(task, range(tasks.total)))


class Blocks:
    """The tasks of `packed`."""

    def __init__(self, launch, tasks):
        self.problem, self.config, self.sizes = launch.problem, launch.config, tasks.sizes
        self.division, self.size = tasks.sizes.division, launch.problem.b.dtype.itemsize
        self.tasks = [lambda notes, i=i: self.task(i, notes) for i in range(tasks.total)]

    def task(self, index, notes):
        division, helper = self.division, index - self.division.owners
        if helper < 0:
            for block in range(*share(index, division.owners, division.blocks)):
                yield from self.block(block, notes)
        for visit in range(min(division.open_blocks, division.visits) if helper >= 0 else 0):
            block = division.blocks - 1 - (visit + helper) % division.open_blocks
            if (yield "read", (self, "claims", block)) < division.last_step_to_join:
                yield from self.block(block, notes)

    def block(self, block, notes):
        problem, config, sizes, division = self.problem, self.config, self.sizes, self.division
        panel_set, row_block = divmod(block, division.row_blocks)
        m = _span(row_block, division.row_blocks, problem.m, config.rows)
        across = division.column_blocks
        n = _span(panel_set % across, across, problem.n, config.columns)
        is_open = block >= division.blocks - division.open_blocks
        rows = division.step_rows if is_open else m
        per_layer, step = ceil_div(m, rows), -1
        while True:
            step = (yield "add", (self, "claims", block)) if is_open else step + 1
            layer, top = step // per_layer, step % per_layer * rows
            if layer >= sizes.layers:
                return
            depth, height = min(problem.k - layer * sizes.depth, sizes.depth), min(m - top, rows)
            if notes.get("panels") != (panels := (self, panel_set, layer)):
                notes["panels"] = panels
                yield from self.pack(panels, depth, n)
            if is_open and layer:
                yield "wait", (self, "finished", block), layer * per_layer
            cycles = height * n / config.lanes * depth * config.multiplier.cycles
            nbytes = height * (depth + n) * self.size
            yield "multiply", max(cycles * CYCLE, nbytes * BYTE), nbytes
            if is_open and layer + 1 < sizes.layers:
                yield "add", (self, "finished", block)

    def pack(self, panels, depth, columns):
        nbytes = depth * columns * self.size
        if not self.sizes.shares_rhs:
            yield "pack", nbytes * BYTE, nbytes
            return
        pieces = ceil_div(columns, PANELS_PER_CLAIM * self.config.columns)
        while (yield "add", (panels, "claims")) < pieces:
            yield "pack", nbytes / pieces * BYTE, nbytes / pieces
            yield "add", (panels, "finished")
        yield "wait", (panels, "finished"), pieces
        yield (
            "pack",
            nbytes * BYTE / 2,
            nbytes,
        )  # Half of the fetching hides behind the first strip.


def _span(index, count, length, tile):
    tiles = ceil_div(length, tile)
    start, stop = (min(i * tiles // count * tile, length) for i in (index, index + 1))
    return stop - start


def _run(schedule, cores):
    tasks = []
    for stage in schedule.stages:
        earlier = len(tasks)
        for launch in stage:
            divided = launch.tasks(cores)
            is_packed = launch.kernel is packed
            own = Blocks(launch, divided).tasks if is_packed else shares_of(launch, divided)
            tasks += [(earlier, task) for task in own]
    threads, machine = min(threads_for(schedule.seconds, cores), len(tasks)), Machine()
    is_chain = len(schedule.launches) > 1
    return threads, machine.run([member(tasks, is_chain) for _ in range(threads)]), machine


def simulate(shape, cores, kernel=None):
    """A product of float32 in C order, whose shape is [batch x] M x N x K, for each of `cores`."""
    *batch, m, n, k = map(int, shape.split("x"))
    a, b = np.empty((*batch, m, k), np.float32), np.empty((*batch, k, n), np.float32)
    schedule = Cpu(AVX512).prepare(gs.plan(a, b)._prepared.problem, kernel).planned.schedule
    _, alone, single = _run(schedule, 1)
    for count in cores:
        threads, seconds, machine = _run(schedule, count)
        working, packing = (machine.spent[x] / (threads * seconds) for x in ("multiply", "pack"))
        yield Outcome(
            "+".join(dict.fromkeys(x.kernel.__name__ for x in schedule.launches)),
            threads,
            seconds,
            speedup=alone / seconds,
            idle=1 - working - packing,
            packing=packing,
            traffic=machine.traffic / single.traffic,
        )


if __name__ == "__main__":
    print("| Shape | Kernels | Cores | Threads | Speedup | Idle | Packing | Traffic |")
    print("|---" * 8 + "|")
    for shape in sys.argv[1:] or SHAPES:
        for cores, x in zip(CORES, simulate(shape, CORES), strict=True):
            shown = f"{x.speedup:.1f}× | {x.idle:.0%} | {x.packing:.0%} | {x.traffic:.1f}×"
            print(f"| {shape} | {x.family} | {cores} | {x.threads} | {shown} |", flush=True)
