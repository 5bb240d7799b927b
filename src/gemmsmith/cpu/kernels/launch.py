"""A step of a schedule on the CPU: a kernel, and its division into tasks for the thread pool."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from gemmsmith.cpu.kernels.product import Product
from gemmsmith.cpu.kernels.task import Task
from gemmsmith.problem import Result
from gemmsmith.schedule import Schedule

SECONDS_PER_THREAD = 4e-6
"""The least work that repays a thread's joining."""


def threads_for(seconds: float, limit: int) -> int:
    return max(1, min(limit, int(seconds / SECONDS_PER_THREAD)))


class Words(tuple[int, ...]):
    """Any number of run-time integers, as the last of the sizes. The kernel gets their address."""


class Tasks(NamedTuple):
    """A launch as it is divided among some number of threads."""

    sizes: tuple[Any, ...]
    """A named tuple of run-time integers, or of such tuples. The kernel gets it traced."""
    total: int
    """Ctrl-C is noticed between tasks, so each should take well under a second."""
    scratch_bytes: int = 0
    shared_bytes: int = 0
    counters: int = 0
    details: Mapping[str, str] = {}


class Launch(NamedTuple):
    problem: Result
    kernel: Callable[[Any, Any, Product, Task], None]
    """Traces one task, as `kernel(config, sizes, product, task)`."""
    config: Hashable
    """All that is compiled in besides types and layouts. Its repr is part of the cache key."""
    seconds: float
    """An estimate of the time on one thread."""
    divide: Callable[[int], Tasks]
    """The number of threads may change how the work is divided, but never a bit of the result."""

    def scheduled(self) -> Schedule:
        return Schedule.of(self, self.seconds, self.kernel.__name__)._replace(refit=lambda x: [x])

    def tasks(self, limit: int) -> Tasks:
        """For as many threads as it is worth, within a limit."""
        return self.divide(threads_for(self.seconds, limit))
