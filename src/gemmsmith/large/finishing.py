"""Applying an epilogue to a block of sums that is complete: a `Sum` of one part, on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gemmsmith import arrays, backends
from gemmsmith.epilogue import Epilogue
from gemmsmith.planning.preparation import layout_of
from gemmsmith.problem import HOST, Sum
from gemmsmith.schedule import Executable


def finish(
    sums: np.ndarray,
    out: np.ndarray,
    inputs: Sequence[np.ndarray],
    epilogue: Epilogue,
    scalars: Sequence[Any],
) -> None:
    """`out` is a batch of matrices, to which the other arrays broadcast."""
    if not out.size:
        return
    blocks = [np.broadcast_to(x, out.shape) for x in (sums, out, *inputs)]
    if abs(out.strides[-2]) < abs(out.strides[-1]) or out.shape[-1] == 1:
        blocks = [x.swapaxes(-1, -2) for x in blocks]  # Vectors run along rows.
    views = list(map(arrays.NUMPY.view, blocks))
    a, result, *others = (layout_of(i, view, view.strides) for i, view in enumerate(views))
    *batch, m, n = blocks[0].shape
    problem = Sum(tuple(batch), m, n, 1, a, result, tuple(others), epilogue)
    _executable(problem).run([view.address for view in views], scalars)


@lru_cache(maxsize=64)
def _executable(problem: Sum) -> Executable:
    cpu: Any = backends.named(HOST)
    return cpu.prepare_sum(problem)
