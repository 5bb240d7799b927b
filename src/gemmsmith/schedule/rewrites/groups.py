"""A grouped product as one ordinary product for each group, where no family takes them all.

The sizes come with each call, so the steps are put together then, from one choice for each size.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from gemmsmith.problem import B, Layout, Problem
from gemmsmith.schedule.protocols import Backend, Choice, Executable


class GroupByGroup(Executable):
    """The arrays are on the host, and the sizes are adjacent int64s that have been checked.

    It describes itself by a group of the average size.
    """

    def __init__(self, problem: Problem, backend: Backend, kernel: str | None) -> None:
        self._steps = [x.row_stride for x in problem.layouts[:-1]]
        self._steps[B], (self._b_stride,) = 0, problem.b.batch_strides
        self._sizes: Any = ctypes.c_int64 * problem.batch_count

        @lru_cache(maxsize=256)
        def for_rows(m: int) -> Executable:
            layouts = [_some_rows(layout, m) for layout in problem.layouts[:-1]]
            layouts[B] = replace(problem.b, batch_strides=())
            group = replace(problem, batch=(), m=m, groups=None).with_layouts(layouts)
            return backend.prepare(group, kernel, on_host=True)

        self._for_rows = for_rows
        self._typical = typical = for_rows(max(problem.m // problem.batch_count, 1))
        super().__init__(problem, backend, Choice(typical.schedule, typical.passed_over))

    @property
    def details(self) -> Mapping[str, str]:
        return self._typical.details

    def source(self) -> str:
        return self._typical.source()

    def run(self, addresses: Sequence[int], scalars: Sequence[Any], stream: int = 0) -> None:
        sizes = np.frombuffer(self._sizes.from_address(addresses[-1]), np.int64)
        (groups,) = sizes.nonzero()
        # A family that refuses one group does so here, before another is written.
        calls, row = [], 0
        for group, size in zip(groups.tolist(), sizes[groups].tolist(), strict=True):
            moves = [row * step for step in self._steps]
            moves[B] = group * self._b_stride
            calls.append((self._for_rows(size), moves))
            row += size
        self.backend.run_all(calls, addresses[:-1], scalars)


def _some_rows(layout: Layout, count: int) -> Layout:
    """The layout of `count` rows, starting at any row."""
    alignment = math.gcd(layout.address_alignment, layout.row_stride)
    row_stride = layout.row_stride if count > 1 else 0
    return replace(layout, batch_strides=(), address_alignment=alignment, row_stride=row_stride)
