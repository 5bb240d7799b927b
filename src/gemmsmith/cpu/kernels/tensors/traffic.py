"""The cost of visiting an array in boxes. Short runs waste lines, and no prefetcher follows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gemmsmith.cpu.kernels import costs
from gemmsmith.cpu.kernels.task import CACHE_LINE
from gemmsmith.cpu.kernels.tensors.boxes import Cut
from gemmsmith.cpu.target import Target
from gemmsmith.problem import OUT, A, B, Contraction, Problem
from gemmsmith.schedule import axes

PER_RUN = 2 * CACHE_LINE
"""Starting a run costs as much as this many more bytes."""


def run_of(cuts: Iterable[Cut], array: int, itemsize: int) -> tuple[int, Cut | None]:
    """The bytes of a box that are adjacent in an array, and the cut that ends them, if one does."""
    run = itemsize
    moving = (cut for cut in cuts if cut.axis.strides[array])
    for cut in sorted(moving, key=lambda cut: abs(cut.axis.strides[array])):
        stride = abs(cut.axis.strides[array])
        if stride > run + CACHE_LINE:
            break
        run += stride * (cut.side - 1)
        if cut.side < cut.axis.size:
            return run, cut
    return run, None


def cycles(problem: Contraction, array: int, cuts: Sequence[Cut], target: Target) -> float:
    """To read or write each element once."""
    itemsize = problem.layouts[array].dtype.itemsize
    nbytes = axes.elements(problem, array) * itemsize
    if nbytes <= target.caches.l2 // 2:
        return 0
    run, _ = run_of(cuts, array, itemsize)
    return nbytes * (1 + PER_RUN / run) / costs.MEMORY_BYTES_PER_CYCLE


def surcharge(problem: Contraction, plain: Problem, target: Target) -> float:
    """For `Products`: the seconds that are lost to the lines that a batch's matrices share."""
    sides = (*axes.sides(problem), *problem.summed)
    batch = [axis for axis in problem.kept if axis not in sides]
    whole = [Cut(axis, max(axis.size, 1)) for axis in (*sides, *batch)]
    # The lines of a small matrix are still in the cache when the next product wants them.
    lines = max(plain.m * plain.k, plain.k * plain.n, plain.m * plain.n) * CACHE_LINE
    apart = batch[:-1] if lines <= target.caches.l2 // 8 else batch
    cuts = [Cut(cut.axis) if cut.axis in apart else cut for cut in whole]
    lost = (
        cycles(problem, x, cuts, target) - cycles(problem, x, whole, target) for x in (A, B, OUT)
    )
    return sum(lost) * costs.CYCLE
