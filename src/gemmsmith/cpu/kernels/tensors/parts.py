"""Splitting K, where a result is too small to share among threads or its sums too long for a chain.

Each part is a range of K's boxes, with totals of its own in a temporary. A last step adds them.
"""

from __future__ import annotations

from dataclasses import replace

from gemmsmith.cpu.kernels.division import LONGEST_TASK
from gemmsmith.cpu.kernels.skinny.cutting import DESIGN_THREADS, SHORTEST_PART, WORKSPACE_BYTES
from gemmsmith.epilogue import Epilogue
from gemmsmith.precision import Levels, Precision
from gemmsmith.problem import Axis, Contraction, Layout, Place, Temporary
from gemmsmith.schedule import axes
from gemmsmith.tracer import ceil_div

LONGEST_CHAIN = 4096
"""Boxes whose sums are added one after another."""
FEWEST_TERMS = 512
"""In a part. Its totals are written and read again, which must be little beside its operands."""


def wanted(problem: Contraction, units: int, boxes: int, seconds: float) -> int:
    """How many parts suit a result of so many units of work, each of so many boxes of K."""
    for_threads = min(DESIGN_THREADS, seconds / SHORTEST_PART) if units < DESIGN_THREADS / 4 else 0
    useful = max(max(for_threads, seconds / LONGEST_TASK / 10) / units, boxes / LONGEST_CHAIN)
    nbytes = problem.batch_count * problem.epilogue.accumulator.itemsize
    most = min(boxes, WORKSPACE_BYTES // nbytes, problem.k // FEWEST_TERMS)
    return 1 << max(int(min(useful, most)), 1).bit_length() - 1


def split(problem: Contraction, parts: int) -> tuple[Contraction, int, Contraction]:
    """The contraction into the first part's totals, the bytes to the next, and their sum."""
    dtype = problem.epilogue.accumulator
    strides: list[int] = []
    nbytes = dtype.itemsize
    for size in reversed(problem.batch):
        strides.insert(0, nbytes)
        nbytes *= size
    step = ceil_div(nbytes, 64) * 64  # Threads then write different lines.
    sums = Layout(Place(Temporary("sums", parts * step)), dtype, tuple(strides), 0, 0)
    total = Levels(dtype, dtype, dtype)
    summing = replace(
        problem, out=sums, epilogue=Epilogue(dtype), precision=replace(problem.precision, acc=total)
    )
    adding = replace(
        axes.copying(sums, problem.out),
        epilogue=problem.epilogue,
        precision=Precision(total, total, problem.precision.acc),
    )
    kept = (
        Axis(x.size, (stride, 0, x.strides[-1]))
        for x, stride in zip(problem.kept, strides, strict=True)
    )
    return summing, step, axes.with_axes(adding, kept, [Axis(parts, (step, 0, 0))])
