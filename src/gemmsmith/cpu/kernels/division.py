"""Dividing work among tasks, and scratch memory among buffers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from gemmsmith.cpu.kernels.task import CACHE_LINE
from gemmsmith.tracer import Index, Value, Variable, ceil_div, loop_while, minimum, select, when

TASKS_PER_THREAD = 4
SHORTEST_TASK = 2e-6
LONGEST_TASK = 0.02
"""Seconds, on average. Drawing a task costs a cache miss, and Ctrl-C waits for one to end."""
EVEN_SHARE = 50e-6
"""A thread's part of a launch that is shorter than this is likely to fit its L2."""


class Shares(NamedTuple):
    tasks: Any
    are_even: Any


def shares_for(units: int, seconds: float, threads: int) -> Shares:
    """A thread tends to draw the same first task in each call. If that is its only one, a repeated
    product finds each part in the cache that last held it, which gains more than balance would."""
    if seconds < threads * EVEN_SHARE:
        return Shares(min(threads, units), True)
    return Shares(task_count(units, seconds, threads), False)


def task_count(units: int, seconds: float, threads: int) -> int:
    for_balance = min(TASKS_PER_THREAD * threads, int(seconds / SHORTEST_TASK))
    wanted = max(math.ceil(seconds / LONGEST_TASK), threads, for_balance if threads > 1 else 1)
    return min(wanted, units)


def share(task: Value, tasks: Index, units: Index) -> tuple[Value, Value]:
    """The first unit of a task, and that of the next.

    Tasks shrink steadily from twice the average to one unit. Most work is then done in long
    runs, and yet the threads finish together, even if one of them is slow or late.
    """

    def first(index: Value) -> Value:
        later, spare = tasks - index, units - tasks
        return units - later - spare * later // tasks * later // tasks

    return first(task), first(task + 1)


def odd(count: Any) -> Any:
    """Rounded up to an odd number. Lines that many apart fall in different sets of a cache."""
    return count | 1


def share_of(task: Value, tasks: Index, units: Value) -> tuple[Value, Value]:
    """`share`, of tasks that were counted for the largest problem of a range. Some may get none."""
    busy = minimum(tasks, units)
    first, stop = share(minimum(task, busy - 1), busy, units)
    return first, select(task < busy, stop, first)


def own_units(task: Value, shares: Shares, units: Value) -> tuple[Value, Value]:
    """The first unit of a task, and that of the next. A lone task needs no division."""
    first, stop = Variable(0), Variable(units)
    with when(shares.are_even == 0):
        first.value, stop.value = share_of(task, shares.tasks, units)
    with when((shares.are_even != 0) & (shares.tasks > 1)):
        first.value, stop.value = (ceil_div(units * (task + i), shares.tasks) for i in (0, 1))
    return first.value, stop.value


class Run(NamedTuple):
    """Consecutive units of one line."""

    line: Value
    start: Value
    stop: Value


@contextmanager
def runs_of(task: Value, shares: Shares, lines: Value, length: Value) -> Iterator[Run]:
    """Repeat the body for each line, of `length` units, in which a task has a share."""
    first, stop = own_units(task, shares, lines * length)
    line, start, left = Variable(first // length), Variable(first % length), Variable(stop - first)
    with loop_while(lambda: left.value > 0):
        count = minimum(left.value, length - start.value)
        yield Run(line.value, start.value, start.value + count)
        line.value, start.value, left.value = line.value + 1, 0, left.value - count


def padded(size: int) -> int:
    """An `odd` number of cache lines."""
    return odd(ceil_div(size, CACHE_LINE)) * CACHE_LINE
